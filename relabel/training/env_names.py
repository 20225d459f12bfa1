"""Makes the Gymnasium environment that a name on the command line means."""

import hashlib
import importlib
import importlib.util
import os
import sys
from typing import Any

from relabel.episodes import errors
from relabel.setups import env_instances


def is_local(name: str, folder: str) -> bool:
  """Says whether the name's file or module is found through `folder`."""
  where = name.rpartition(':')[0]
  return where.endswith('.py') or _module_file(where, folder) is not None


def make(name: str, folder: str, options: dict[str, Any]) -> Any:
  """Returns a new Gymnasium environment.

  Args:
    name: An id, `module:Name` or `file.py:Name`. `Name` is an id that the code
      registers, or a class or function in the code.
    folder: Where a file or a module is looked for first.
    options: Go to `gymnasium.make`.
  """
  if name.endswith('.py'):
    raise errors.InputError(
      f'Name the class in the file too, as in {name}:MyEnv.'
    )
  where, _, what = name.rpartition(':')
  target: Any = name
  if where:
    module, gymnasium = _import(where, folder), env_instances.import_gymnasium()
    if callable(maker := getattr(module, what, None)):
      target = gymnasium.envs.registration.EnvSpec(f'{what}-v0', maker)
    elif what in gymnasium.registry or not is_local(name, folder):
      target = what
    else:
      raise errors.InputError(
        f'{where} has no class or function {what}, and registers no such id. '
        'Correct the name after the colon.'
      )
  try:
    return env_instances.make(target, **options)
  except TypeError as error:
    reason = str(error).partition(' was raised from the environment')[0]
    raise errors.InputError(
      f"{name} can't be made: {reason.rstrip('. ')}. It must be a "
      'gymnasium.Env whose constructor takes the arguments in '
      f'{errors.option("env_kwargs")}, and render_mode if it is to be filmed.'
    ) from error


def _module_file(module: str, folder: str) -> str | None:
  """Returns the file in `folder` that a module comes from."""
  if not module or not folder:
    return None
  path = os.path.join(folder, *module.split('.'))
  files = (os.path.join(path, '__init__.py'), f'{path}.py')
  return next((file for file in files if os.path.isfile(file)), None)


def _import(where: str, folder: str) -> Any:
  try:
    if where.endswith('.py'):
      path = os.path.join(folder, os.path.expanduser(where))
      return _import_file(os.path.abspath(path))
    if (path := _module_file(where, folder) or '') and folder not in sys.path:
      sys.path.insert(0, folder)
    module = importlib.import_module(where)
  except ImportError as error:
    raise errors.InputError(
      f"{where} can't be imported: {error}. Install what is missing, or give "
      'the path of the file, as in path/to/my_env.py:MyEnv.'
    ) from error
  loaded = getattr(module, '__file__', None) or ''
  if path and os.path.realpath(loaded) != os.path.realpath(path):
    raise errors.InputError(
      f'Another module named {where} is already imported, so {path} is hidden. '
      'Give the path of the file in place of the name of the module.'
    )
  return module


def _import_file(path: str) -> Any:
  """Runs a file once, under a name that no other module has."""
  name = f'relabel_env_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}'
  if name in sys.modules:
    return sys.modules[name]
  if not os.path.isfile(path):
    raise errors.InputError(
      f'{path} does not exist. Correct the path, or put the file back.'
    )
  # The file may import its neighbours, as it can when it is run as a script.
  if os.path.dirname(path) not in sys.path:
    sys.path.insert(0, os.path.dirname(path))
  spec: Any = importlib.util.spec_from_file_location(name, path)
  sys.modules[name] = module = importlib.util.module_from_spec(spec)
  try:
    spec.loader.exec_module(module)
  except BaseException:
    del sys.modules[name]
    raise
  return module
