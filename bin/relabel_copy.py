"""Merges files of episodes, and converts them to relabel's .npz.

relabel-copy --input=monday.pkl,tuesday.npz --output=all.npz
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
