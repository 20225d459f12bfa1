"""Presses Ctrl-C at each line in turn."""

import dis
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_T = TypeVar('_T')
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def at_each_line(
  make: Callable[[], _T],
  act: Callable[[_T], Any],
  within: tuple[str, ...] = (_PACKAGE,),
  visits: int = 2,
) -> Iterator[tuple[str, _T]]:
  """Yields 'file:line' and a fresh `make()`, whose `act` was interrupted there.

  Args:
    make: Returns the same state at each call.
    act: What is interrupted. It must let the `KeyboardInterrupt` through.
    within: Parts of the paths of the files that count. Tests never do.
    visits: How many of the visits to any one line count.
  """
  for count in itertools.count():
    subject = make()
    tracer = _Tracer(count, within, visits)
    former = sys.gettrace()
    sys.settrace(tracer.call)
    try:
      act(subject)
    except KeyboardInterrupt:
      if not tracer.place:
        raise
    else:
      assert not tracer.place, f'The interrupt at {tracer.place} was swallowed.'
      assert count, 'No line was reached.'
      return
    finally:
      sys.settrace(former)
    yield tracer.place, subject


class _Tracer:
  """Raises after `count` lines."""

  def __init__(self, count: int, within: tuple[str, ...], visits: int) -> None:
    self._left, self._within, self._visits = count, within, visits
    self._seen: dict[tuple[str, int], int] = {}
    self.place = ''

  def call(self, frame: Any, *_: Any) -> Any:
    path = frame.f_code.co_filename
    if path.endswith('_test.py') or not any(x in path for x in self._within):
      return None
    return self._line

  def _line(self, frame: Any, event: str, _: Any) -> Any:
    if event == 'line' and not _leaves_with(frame):
      key = frame.f_code.co_filename, frame.f_lineno
      self._seen[key] = self._seen.get(key, 0) + 1
      self._left -= self._seen[key] <= self._visits
      if self._left < 0:
        self.place = f'{os.path.basename(key[0])}:{key[1]}'
        raise KeyboardInterrupt
    return self._line


def _leaves_with(frame: Any) -> bool:
  """Whether `__exit__` comes next, where Python never delivers a signal."""
  line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
  if not line.lstrip().startswith('with '):
    return False
  code = dis.get_instructions(frame.f_code)
  ahead = (each.opname for each in code if each.offset >= frame.f_lasti)
  marks = ('SETUP_WITH', 'BEFORE_WITH', 'WITH_EXCEPT_START', 'POP_TOP')
  return next((name for name in ahead if name in marks), '') not in marks[:2]
