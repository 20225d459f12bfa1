"""How long a new program waits for its first batch."""

import importlib
import os
import pathlib
import subprocess
import sys
import tempfile
import time

from benchmarks.peers import workloads


def seconds() -> dict[str, float]:
  """Times two programs: one that finds Numba's cache empty, and the next."""
  with tempfile.TemporaryDirectory() as cache:
    settings = {'NUMBA_CACHE_DIR': cache, 'TF_CPP_MIN_LOG_LEVEL': '3'}
    return {
      case: float(
        subprocess.check_output(
          [sys.executable, '-m', __name__],
          cwd=pathlib.Path(__file__).resolve().parents[2],
          env={**os.environ, **settings},
        )
      )
      for case in ('compiling', 'cached')
    }


def main() -> None:
  """Prints the seconds to make a small buffer, fill it and sample once.

  Importing Numba is counted, but importing TensorFlow and TF-Agents is not.
  """
  from benchmarks.peers import ours

  importlib.import_module('relabel.replay.hindsight_buffer')
  data = workloads.generate(
    workloads.WORKLOADS['vectors']._replace(episodes=20)
  )
  start = time.perf_counter()
  ours.Relabel(data).sample(256)
  print(time.perf_counter() - start)


if __name__ == '__main__':
  main()
