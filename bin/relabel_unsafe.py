"""Raises the unsafe label of the frames that lead up to a violation.

relabel-unsafe --input=runs.npz --output=out.npz --horizon=5 --mode=linear
"""

import sys
from collections.abc import Sequence

from absl import flags

from relabel.jobs import cli, goal_flags
from relabel.transforms import unsafe


def _define(values: cli.Flags) -> None:
  default = unsafe.UnsafeLabels()
  cli.define_file_flags(values)
  values.add(
    flags.DEFINE_string,
    'key',
    default.key,
    'The key, or the column of a flat observation, that is 1 in unsafe states.',
  )
  values.add(
    flags.DEFINE_integer,
    'horizon',
    default.horizon,
    'How many frames get a weight, the unsafe one included.',
    lower_bound=1,
  )
  values.add(
    flags.DEFINE_enum,
    'mode',
    default.mode,
    unsafe.MODES,
    'How the weights rise towards the unsafe frame.',
  )
  values.add(
    flags.DEFINE_float,
    'decay',
    default.decay,
    "For exp: a frame's weight as a share of the next one's.",
    lower_bound=0,
    upper_bound=1,
  )
  values.add(
    flags.DEFINE_bool,
    'every_violation',
    default.every_violation,
    "Label the frames before every unsafe one, not only before an episode's "
    'last.',
  )


def _work(values: cli.Flags) -> None:
  if values.mode != 'exp':
    values.refuse(['decay'], f'with --mode={values.mode}, only with --mode=exp')
  transform = unsafe.UnsafeLabels(
    goal_flags.label_key(values.key),
    values.horizon,
    values.mode,
    values.decay,
    values.every_violation,
  )
  cli.run_file_job(values, lambda _: transform)


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-unsafe', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
