"""Shows on standard error how far a long job has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import tqdm

# Takes the share of the input that is done, and the frames written.
Report = Callable[[float, int], None]


@contextlib.contextmanager
def meter(delay: float = 1.0, interval: float = 10.0) -> Iterator[Report]:
  """Yields a function that updates a progress bar.

  Args:
    delay: The seconds before anything is shown, so that short jobs are quiet.
    interval: The most seconds between updates when the bar goes to a log.
  """
  with tqdm.tqdm(
    total=1.0,
    delay=delay,
    miniters=0,
    mininterval=0.1 if sys.stderr.isatty() else min(interval, 2 * delay),
    bar_format='{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}',
  ) as bar:

    def draw(done: float, frames: int) -> None:
      bar.set_postfix_str(f'{frames:,} frames out', refresh=False)
      bar.update(done - bar.n)

    yield draw
