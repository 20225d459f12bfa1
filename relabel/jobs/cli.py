"""What every binary does: flags, help, short errors and one-line warnings."""

import contextlib
import os
import re
import signal
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from absl import flags

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import base, files
from relabel.jobs import file_job


class Flags:
  """The flags of one run of a binary. absl's global flags are left alone.

  Attributes:
    names: The flags, in the order of their definition.
    passed_on: With `--runner`, the arguments that are left for Beam.
  """

  def __init__(self) -> None:
    self._values = flags.FlagValues()
    self._values.set_gnu_getopt()
    self.names: list[str] = []
    self.passed_on: list[str] = []

  def add(
    self, define: Callable[..., Any], name: str, *args: Any, **options: Any
  ) -> None:
    """Defines a flag, as in `add(flags.DEFINE_bool, name, default, help)`."""
    define(name, *args, flag_values=self._values, **options)
    self.names.append(name)

  def __getattr__(self, name: str) -> Any:
    return getattr(self._values, name)

  def given(self, *names: str) -> list[str]:
    """Returns those of the flags that were on the command line."""
    return [name for name in names if self._values[name].present]

  def numbers(self, name: str, kind: Callable[[str], Any]) -> list[Any] | None:
    """Returns a list flag's items as `int` or `float`; None if it has none."""
    items = getattr(self, name)
    try:
      return [kind(item) for item in items] if items else None
    except ValueError:
      what = 'whole numbers' if kind is int else 'numbers'
      raise errors.InputError(
        f'--{name} takes {what} separated by commas, as in 0,1,2; got '
        f'{",".join(items)}.'
      ) from None

  def refuse(self, names: Sequence[str], reason: str) -> None:
    """Raises if any of these flags was given, since it would have no effect."""
    if given := self.given(*names):
      raise errors.InputError(f'--{given[0]} has no use {reason}. Remove it.')

  def refuse_others(self, own: Mapping[str, Sequence[str]], flag: str) -> None:
    """Refuses the flags that `own` lists only for other values of `flag`."""
    value = getattr(self, flag)
    others = [x for names in own.values() for x in names if x not in own[value]]
    self.refuse(others, f'with --{flag}={value}')

  def parse(self, argv: Sequence[str]) -> None:
    try:
      rest = self._values(list(argv), known_only=True)[1:]
      if 'runner' in self.names and self.runner is not None:
        self.passed_on, rest = rest, []
      rest = self._values([argv[0], *rest])[1:]  # Refuses unknown flags.
    except flags.Error as error:
      text, asks, near = str(error).partition('. Did you mean: ')
      near = ', '.join(f'--{name}' for name in near.rstrip(' ?').split(', '))
      text = f'{text}{asks}{near}?' if asks else f'{text.rstrip(".")}.'
      raise errors.InputError(f'{text} See --help.') from None
    if rest:
      raise errors.InputError(
        f'{rest[0]!r} belongs to no flag. Write --name=value, and lists with '
        'commas and no spaces.'
      )

  def usage(self) -> str:
    lines = []
    for name in self.names:
      flag = self._values[name]
      value = flag.default
      if flag.boolean:
        value = 'on' if value else 'off'
      default = '' if value is None else f' Default: {value}.'
      lines.append(f'  --[no]{name}' if flag.boolean else f'  --{name}')
      about = flag.help.partition(';\n')[0]  # absl adds a line about repeats.
      lines.append(textwrap.indent(textwrap.fill(about + default), ' ' * 6))
    return '\n'.join(lines)


def main(
  name: str,
  about: str,
  define: Callable[[Flags], None],
  work: Callable[[Flags], object],
  argv: Sequence[str] | None = None,
) -> int:
  """Runs a binary and returns its exit status.

  Args:
    name: What the binary is called.
    about: What `--help` says before the flags.
    define: Adds the flags.
    work: Does the job, once they are parsed.
    argv: The arguments after the program's name; by default the process's.
  """
  argv = sys.argv[1:] if argv is None else argv
  values = Flags()
  define(values)
  if {'-h', '-help', '--help', '--helpfull', '--helpshort'} & set(argv):
    print(f'{about.strip()}\n\nFlags:\n{values.usage()}')
    return 0

  def say(kind: str, message: object) -> None:
    # On one line, brackets keep the listed sets of flags apart.
    text = re.sub(r'\n  (--.*)', r' [\1]', str(message))
    # The message may quote from a file.
    line = errors.plain(' '.join(text.splitlines()))
    print(f'{name}: {kind}: {line}', file=sys.stderr)

  # TensorFlow's notices about hardware would bury the binary's own lines.
  os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')
  # So would the notice that Gym prints, if it can, when TF-Agents imports it.
  sys.modules.setdefault('gym_notices', None)  # type: ignore[arg-type]
  with (
    warnings.catch_warnings(),
    _interrupt_on_sigterm(),
    errors.in_binary(values.names),
  ):
    warnings.simplefilter('ignore', DeprecationWarning)  # Other libraries'.
    warnings.filterwarnings('ignore', '"is( not)?" with', SyntaxWarning)
    warnings.simplefilter('default', errors.RelabelWarning)
    warnings.showwarning = lambda message, *_, **__: say('warning', message)
    try:
      values.parse([name, *argv])
      work(values)
    except errors.InputError as error:
      say('error', error)
      return 1
    except ModuleNotFoundError as error:
      if error.name != 'tf_agents':  # Its message says how to install it.
        raise
      say('error', error)
      return 1
    except OSError as error:
      say('error', error)
      return 1
    except MemoryError:
      say('error', 'Out of memory. Split the input, or save it as an .npz.')
      return 1
    except KeyboardInterrupt:
      say('error', 'Interrupted.')
      return 130
  return 0


@contextlib.contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
  """Lets a job that is told to stop remove its unfinished output."""
  with contextlib.ExitStack() as stack:
    if threading.current_thread() is threading.main_thread():
      before = signal.signal(signal.SIGTERM, signal.default_int_handler)
      stack.callback(signal.signal, signal.SIGTERM, before)
    yield


def resolve(path: str) -> str:
  """Finds a path from where the user stands, which `bazel run` has left."""
  if re.match(r'[a-zA-Z][\w+.-]*://', path):  # One of Beam's file systems.
    return path
  folder = os.environ.get('BUILD_WORKING_DIRECTORY', '')
  return os.path.join(folder, os.path.expanduser(path))


def define_input_flags(values: Flags) -> None:
  """Adds the flags that `inputs` and `read_options` read."""
  add = values.add
  add(
    flags.DEFINE_multi_string,
    'input',
    None,
    'The files, folders or globs to read, separated by commas. Their format is '
    'told from their content. Required.',
  )
  add(
    flags.DEFINE_list,
    'columns',
    None,
    'For names that the format expects, those that the input uses, as in '
    'observations=states,terminals=dones.',
  )
  add(
    flags.DEFINE_bool,
    'salvage',
    False,
    'Keep the whole episodes before any damage in an input.',
  )
  add(
    flags.DEFINE_bool,
    'boundary_terminates',
    False,
    'Read discount 0 on a boundary frame as a termination of the step before.',
  )
  add(
    flags.DEFINE_string,
    'split',
    None,
    'The split to read, such as train, in a format that has splits.',
  )
  add(
    flags.DEFINE_bool,
    'videos',
    False,
    "Decode a LeRobot dataset's videos into the observations.",
  )
  add(
    flags.DEFINE_string,
    'autoreset',
    None,
    "How a log's environment was reset: next_step, same_step or disabled. With "
    'it, arrays may be [time, environments, ...].',
  )
  add(
    flags.DEFINE_integer,
    'episode_rows',
    None,
    "A time limit that the input doesn't mark, in rows.",
  )
  add(
    flags.DEFINE_bool,
    'previous_actions',
    None,
    'Read each row of plain arrays as holding the action and the reward that '
    'led into its observation.',
  )


def define_file_flags(values: Flags) -> None:
  """Adds the flags that `run_file_job` reads."""
  add = values.add
  define_input_flags(values)
  add(
    flags.DEFINE_string,
    'output',
    None,
    'The file or folder to write. Required.',
  )
  add(
    flags.DEFINE_enum,
    'format',
    None,
    list(files.WRITABLE),
    "The output's format, where the ending of its name doesn't tell.",
  )
  add(flags.DEFINE_bool, 'overwrite', False, 'Replace an existing output.')


def paths_in(value: str) -> list[str]:
  """Splits a flag's value at commas, unless a file has that whole name."""
  names = [value] if os.path.exists(resolve(value)) else value.split(',')
  return [resolve(name.strip()) for name in names if name.strip()]


def inputs(values: Flags) -> list[str]:
  """Returns the paths and globs in `--input`, for `files.expand`."""
  result = [path for value in values.input or () for path in paths_in(value)]
  if not result:
    raise errors.InputError('Pass --input=FILE. See --help.')
  return result


def output(values: Flags) -> str:
  """Returns the path in `--output`."""
  if not values.output:
    raise errors.InputError('Pass --output=FILE. See --help.')
  return resolve(values.output)


def read_options(values: Flags) -> base.Options:
  """Returns how the flags say to read."""
  names: dict[str, str] = {}
  for pair in values.columns or ():
    ours, _, theirs = pair.partition('=')
    if not ours or not theirs or ours in names:
      raise errors.InputError(
        '--columns takes pairs EXPECTED=YOURS, each name once, as in '
        f'observations=states; got {pair!r}.'
      )
    names[ours] = theirs
  return base.Options(
    values.boundary_terminates,
    columns=names,
    salvage=values.salvage,
    split=values.split,
    videos=values.videos,
    autoreset=values.autoreset,
    episode_rows=values.episode_rows,
    previous_actions=values.previous_actions,
  )


def load(values: Flags, paths: Sequence[str]) -> Episodes:
  """Reads files whole, as the flags say."""
  chunks = files.read_all(files.expand(paths), read_options(values))
  return Episodes.concatenate(chunk.episodes for chunk in chunks)


def run_file_job(
  values: Flags,
  make_transform: file_job.MakeTransform | None = None,
  seed: int | None = None,
) -> int:
  """Runs `file_job` by the flags, prints its summary and returns its seed."""
  summary, seed = file_job.run(
    inputs(values),
    output(values),
    make_transform,
    options=read_options(values),
    format=values.format,
    overwrite=values.overwrite,
    seed=seed,
  )
  print(f'Wrote {values.output}\n{summary}')
  return seed
