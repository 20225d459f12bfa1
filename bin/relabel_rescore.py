"""Replaces the rewards in files by those of a model from relabel-fit.

relabel-rescore --input=runs.npz --model_dir=model --output=scored.npz

The rewards that the episodes came with are kept, as the extra true_reward.
"""

import sys
from collections.abc import Sequence

from absl import flags

from relabel.episodes import errors
from relabel.jobs import cli
from relabel.transforms import rescore


def _define(values: cli.Flags) -> None:
  cli.define_file_flags(values)
  values.add(
    flags.DEFINE_string,
    'model_dir',
    None,
    'The folder that the model was saved in. Required.',
  )


def _work(values: cli.Flags) -> None:
  if not values.model_dir:
    raise errors.InputError('Pass --model_dir=FOLDER. See --help.')

  def make_transform(_: object) -> rescore.Rescore:
    from relabel import learned  # Loads TensorFlow.

    model = learned.load(cli.resolve(values.model_dir))
    if not callable(model):
      raise errors.InputError(
        f'{values.model_dir} holds a {model.kind} model, which gives no '
        'rewards. Name that of a goal classifier or a discriminator.'
      )
    return rescore.Rescore(model)

  cli.run_file_job(values, make_transform)


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main('relabel-rescore', __doc__ or '', _define, _work, argv)


if __name__ == '__main__':
  sys.exit(run())
