"""Shows on standard error how far a long job has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

# Takes the share of the input that is done, and the frames written.
Report = Callable[[float, int], None]


@contextlib.contextmanager
def meter(delay: float = 1.0, interval: float = 10.0) -> Iterator[Report]:
  """Yields a function that draws a bar with tqdm, or else prints a plain line.

  Args:
    delay: The seconds before anything is shown, so that short jobs are quiet.
    interval: The seconds between updates of anything but a bar on a terminal.
  """
  try:
    import tqdm
  except ImportError:
    yield lines(delay, interval)
    return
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


def lines(delay: float, interval: float) -> Report:
  """Returns a function that prints a line now and then."""
  due = time.monotonic() + delay

  def report(done: float, frames: int) -> None:
    nonlocal due
    if time.monotonic() >= due:
      due = time.monotonic() + interval
      print(f'{done:.0%} done, {frames:,} frames out', file=sys.stderr)

  return report
