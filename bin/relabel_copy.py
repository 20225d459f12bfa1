"""Merges files of episodes, and converts them between formats.

relabel-copy --input=monday.pkl,tuesday.npz --output=all.npz
relabel-copy --input='run/*.tfrecord' --output=dataset --format=rlds
"""

import sys
from collections.abc import Sequence

from relabel.jobs import cli


def run(argv: Sequence[str] | None = None) -> int:
  return cli.main(
    'relabel-copy', __doc__ or '', cli.define_file_flags, cli.run_file_job, argv
  )


if __name__ == '__main__':
  sys.exit(run())
