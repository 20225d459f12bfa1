"""A binary's job from files to files, as a pipeline."""

import argparse
import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NoReturn

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options import pipeline_options
from apache_beam.portability.api import beam_provision_api_pb2
from apache_beam.runners import runner as beam_runner
from apache_beam.runners.direct import direct_runner
from apache_beam.runners.portability import portable_runner
from apache_beam.runners.portability.fn_api_runner import fn_runner

from relabel.beam import applying, reading, storage, writing
from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import alike, base
from relabel.jobs import cli, file_job
from relabel.jobs import head as head_lib
from relabel.transforms import runner as runner_lib

# As many as the audit looks at.
_TRIAL_EPISODES = 32
# Between processes, an exception travels as the text of its traceback.
_INPUT_ERROR = re.compile(r'InputError: (.*?)(?: \[while running .*)?$', re.M)


def run(
  values: cli.Flags,
  make_transform: file_job.MakeTransform,
  seed: int | None,
) -> int:
  """Does `cli.run_file_job` on the runner that `--runner` names."""
  patterns, output = cli.inputs(values), cli.output(values)
  pipeline = _pipeline(values.runner, values.passed_on)
  write = writing.Write(
    output, format=values.format, overwrite=values.overwrite
  )
  paths, options = storage.expand(patterns), cli.read_options(values)
  writing.check_inputs(write, paths)
  with contextlib.closing(_chunks(paths, options)) as chunks:
    head = head_lib.Head(chunks, lambda episodes: episodes)
    first = head.first(options.chunk_bytes)[:_TRIAL_EPISODES]
    transform = make_transform(head)
  step = applying.Apply(transform, seed=seed)
  # Wrong flags should show here and now, and not in a worker's log.
  for _ in runner_lib.stream(transform, first, seed=step.seed):
    pass
  options = dataclasses.replace(options, converting=True)
  read = reading.Shards(paths, options, refuse_nan=True, like=first)
  _ = pipeline | read | step | write
  try:
    with _import_path_for_workers():
      result = pipeline.run()
      state = result.wait_until_finish()
  except Exception as error:  # Each runner has its own.
    writing.discard_drafts(write)
    if found := _INPUT_ERROR.findall(f'{type(error).__name__}: {error}'):
      raise errors.InputError(found[-1]) from error
    raise
  if state != beam_runner.PipelineState.DONE:
    raise errors.InputError(f"The pipeline is {state}. See the runner's log.")
  stem, suffix = writing.split_suffix(values.output)
  print(f'Wrote {stem}-*-of-*{suffix}')
  try:
    print(applying.summary(result))
  except (errors.InputError, NotImplementedError):
    errors.warn('This runner reports no counters, so there is no summary.')
  return step.seed


def _pipeline(name: str, arguments: Sequence[str]) -> Any:
  try:
    runner = beam_runner.create_runner(name)
  except (AttributeError, ImportError, ValueError) as error:
    raise errors.InputError(f"--runner={name} can't be used: {error}") from None
  is_direct = isinstance(runner, direct_runner.SwitchingDirectRunner)

  def refuse(message: str) -> NoReturn:
    raise errors.InputError(f'{message}. See --help.')

  def check(parser: argparse.ArgumentParser) -> None:
    parser.error = refuse  # type: ignore[method-assign]
    if unknown := parser.parse_known_args(arguments)[1]:
      message = f'Neither relabel nor Beam for Python knows {unknown[0]}'
      if is_direct:
        refuse(message)
      errors.warn(f'{message}. It is left to the runner.')

  pipeline_options.PipelineOptions([]).get_all_options(add_extra_args_fn=check)
  options = pipeline_options.PipelineOptions([f'--runner={name}', *arguments])
  FileSystems.set_options(options)
  if is_direct and options.view_as(pipeline_options.WorkerOptions).num_workers:
    refuse('The DirectRunner ignores --num_workers. Use --direct_num_workers')
  if is_direct:
    # Left to choose its engine, a recent DirectRunner downloads Prism.
    encoded = portable_runner.JobServiceHandle.encode_pipeline_options(
      options.get_all_options()
    )
    info = beam_provision_api_pb2.ProvisionInfo(pipeline_options=encoded)
    runner = fn_runner.FnApiRunner(
      provision_info=fn_runner.ExtendedProvisionInfo(info)
    )
  try:
    return beam.Pipeline(runner, options)
  except ValueError as error:
    raise errors.InputError(str(error)) from error


def _chunks(
  paths: list[str], options: base.Options
) -> Generator[Episodes, None, None]:
  """Reads the input here, in order, as the workers will."""
  types = None
  for source in enumerate(paths):
    for chunk in reading.chunks(source, options, len(paths) > 1, True, types):
      types = types or alike.field_types(chunk)
      yield chunk
  if types is None:
    raise errors.InputError('Nothing can be salvaged. Copy the files again.')


@contextlib.contextmanager
def _import_path_for_workers() -> Iterator[None]:
  """Lets workers on this machine import what we can, such as `--reward_fn`."""
  before = os.environ.get('PYTHONPATH')
  os.environ['PYTHONPATH'] = os.pathsep.join(map(os.path.abspath, sys.path))
  try:
    yield
  finally:
    del os.environ['PYTHONPATH']
    if before is not None:
      os.environ['PYTHONPATH'] = before
