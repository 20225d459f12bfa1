"""Calls an environment's function of two goals on batches, and safely."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.goals import rewards, stand_ins

# Achieved goals, desired goals and infos by name, all [N, ...].
Batch = tuple[nest.Nest, nest.Nest, dict[str, nest.Nest]]

# How a batch's infos are passed: as an array of dictionaries, like
# Stable-Baselines3, or as a dictionary of arrays, like vector environments.
_ROWS, _COLUMNS = 'rows', 'columns'
_TRIAL_ROWS = 257
_SHUFFLES = 128
_RECHECKED_ROWS = 16
_MOST_CALLS_UNCHECKED = 1024
# These infos describe the goal that a step was collected under.
STALE = frozenset({'is_success', 'success'})
USE_THE_ARGUMENTS = (
  'Make it compare its arguments achieved_goal and desired_goal, not read '
  "self.goal or info['is_success']; or state the reward with SparseReward."
)


class Info(dict[str, Any]):
  """An info that notes which absent keys were asked for."""

  asked: set[Any]

  def __missing__(self, key: Any) -> Any:
    self.asked.add(key)
    raise KeyError(key)

  def __contains__(self, key: Any) -> bool:
    if not (found := super().__contains__(key)):
      self.asked.add(key)
    return found

  def get(self, key: Any, default: Any = None) -> Any:
    return self[key] if key in self else default  # noqa: SIM401


class GoalFunction:
  """Calls a function on batches, once it has proved to take them.

  The right shape is no proof: a function for one goal may sum over the wrong
  axis, repeat one flag for all rows, or index rows where it means entries. So
  it must match single calls on a real batch and on one made of hits, near
  misses and misses, in many orders. Later checks are ever rarer.

  Args:
    fn: The function. If it is a method, it runs on a stand-in for its object.
    name: What messages call it.
    infos: The names of the infos that it gets, or None if it takes no info.
    settings: Attributes that the stand-in has in place of the object's.
  """

  def __init__(
    self,
    fn: Callable[..., Any],
    name: str,
    infos: tuple[str, ...] | None,
    settings: Mapping[str, Any] | None = None,
  ) -> None:
    self._fn, self._settings = fn, tuple((settings or {}).items())
    self._name = name
    self._infos = infos
    # The ways to pass a batch that haven't failed, the quickest first.
    self._forms = [_COLUMNS, _ROWS] if infos else [_ROWS, _COLUMNS]
    self._trusted = False
    self._calls, self._next_check = 0, 0
    self._asked: set[Any] = set()
    self._reported = 0
    self._blank = self._info({})
    self._blanks = np.empty(0, object)

  def __call__(self, batch: Batch, count: int) -> np.ndarray:
    """Returns values [count]."""
    made: stand_ins.Made = {}
    fn = self._stand_in(made)
    self._calls += 1
    values = None
    if self._calls >= self._next_check and self._forms and count > 1:
      values = self._checked(fn, batch, count)
    elif self._trusted:
      try:
        values = self._all(fn, batch, count, self._forms[0])
      except Exception:  # If single calls fail too, they say why.
        values = None
    if values is None:
      values = self._each(fn, batch, count)
    made.clear()  # This ends its cycles, so large copies are freed at once.
    if len(self._asked) > self._reported:
      self._reported = len(self._asked)
      if self._asked - STALE:
        errors.warn(self._unnamed(', and may be wrong without'))
      if stale := self._asked & STALE:
        errors.warn(
          f'The {self._name} function looks for info[{min(stale)!r}], which '
          f'copies lack, so it may judge them wrongly. {USE_THE_ARGUMENTS}'
        )
    return values

  def once(self, batch: Batch) -> Any:
    """Returns the value for a batch of one step, by a single call."""
    made: stand_ins.Made = {}
    try:
      return self._each(self._stand_in(made), batch, 1)[0]
    finally:
      made.clear()

  def _stand_in(self, made: stand_ins.Made) -> Any:
    fn = stand_ins.of(self._fn, made)
    for name, value in self._settings:
      setattr(fn.__self__, name, stand_ins.of(value, made))
    return fn

  def _checked(self, fn: Any, batch: Batch, count: int) -> np.ndarray | None:
    """Returns the batched values, if single calls bear them out."""
    wait = min(3 * self._calls, _MOST_CALLS_UNCHECKED)
    self._next_check = self._calls + (wait if self._trusted else wait // 3)
    rng = np.random.default_rng(self._calls)
    for form in list(self._forms):
      values = self._matching(fn, batch, count, form, rng)
      if values is not None and self._trusted:
        return values
      if values is not None:
        try:
          tried = self._tried(fn, _trial(batch, count, rng), form, rng)
        except errors.InputError:  # It takes no made-up goals.
          square = any(count in x.shape[1:] for x in nest.flatten(batch))
          tried = None if square else values
        if tried is not None:
          if tried.min() == tried.max():
            return None  # These goals can prove nothing.
          self._trusted, self._next_check = True, self._calls + wait
          return values
      if self._trusted:
        errors.warn(
          f'The {self._name} function answers otherwise for a batch than for '
          'its rows, which earlier checks missed. It is now called for each '
          'step, but earlier copies may be wrong. Correct it for batches.'
        )
      self._trusted = False
      self._forms = [other for other in self._forms if other != form]
    return None

  def _matching(
    self, fn: Any, batch: Batch, count: int, form: str, rng: Any
  ) -> np.ndarray | None:
    """Compares some rows, of low values and high, with single calls."""
    size = _RECHECKED_ROWS if self._trusted else _TRIAL_ROWS
    try:
      values = self._all(fn, batch, count, form)
    except Exception:
      if self._trusted or count <= size:
        self._each(fn, batch, count)  # Raises if batching was not the cause.
      return None
    rows = np.arange(count)
    if count > size:
      order, part = values.argsort(), size // 4
      drawn = rng.integers(count, size=part)
      rows = np.r_[rows[:part], order[:part], order[-part:], drawn]
    single = self._each(fn, nest.take(batch, rows), len(rows))
    return values if _same(values[rows], single) else None

  def _tried(self, fn: Any, trial: Batch, form: str, rng: Any) -> Any:
    """Does `_matching`; no value may depend on its place or its neighbours."""
    with np.errstate(all='ignore'):
      if (values := self._matching(fn, trial, _TRIAL_ROWS, form, rng)) is None:
        return None
      with contextlib.suppress(Exception):
        for size in rng.integers(2, 17, _SHUFFLES):
          rows = rng.integers(len(values), size=size)
          shuffled = self._all(fn, nest.take(trial, rows), len(rows), form)
          if not _same(shuffled, values[rows]):
            return None
        return values

  def _all(self, fn: Any, batch: Batch, count: int, form: str) -> np.ndarray:
    # Copies, since the function may work in place.
    achieved, desired = _copy(batch[0]), _copy(batch[1])
    if self._infos is None:
      values = fn(achieved, desired)
    else:
      values = fn(achieved, desired, self._batch_info(batch[2], count, form))
    if (
      self._trusted and type(values) is np.ndarray and values.shape == (count,)
    ):
      return values
    return rewards.one_for_each(values, count, self._name)

  def _batch_info(self, infos: dict[str, Any], count: int, form: str) -> Any:
    if form == _COLUMNS:
      return self._info(_copy(infos))
    if infos:
      rows = nest.rows(_copy(infos))
      return np.fromiter(map(self._info, rows), object, count)
    blanks = self._blanks
    if len(blanks) < count:
      blanks = self._blanks = np.full(count, self._blank, object)
    self._blank.clear()
    return blanks[:count]

  def _each(self, fn: Any, batch: Batch, count: int) -> np.ndarray:
    achieved, desired, infos = _copy(batch)
    values = []
    args: tuple[Any, ...]
    for row, args in enumerate(
      zip(_rows(achieved), _rows(desired), strict=True)
    ):
      if self._infos is not None:
        info = nest.map(operator.itemgetter(row), infos) if infos else {}
        args += (self._info(info),)
      try:
        value = np.asarray(fn(*args))
        if value.size != 1:
          raise ValueError(f'it returned shape {value.shape}')
        values.append(value.item())
      except Exception as error:
        values.append(self._alone(fn, nest.take(batch, np.r_[row]), error))
    return rewards.one_for_each(values, count, self._name)

  def _alone(self, fn: Any, batch: Batch, problem: Exception) -> Any:
    """Scores a batch of one, for a function that may take only batches."""
    problems = [problem]
    for form in (_ROWS, _COLUMNS):
      try:
        return self._all(fn, batch, 1, form)[0]
      except Exception as error:
        problems.append(error)
    if self._asked and any(isinstance(p, KeyError) for p in problems):
      if self._asked <= STALE:
        raise stale_info(self._name, min(self._asked)) from None
      raise errors.InputError(self._unnamed(', and fails without')) from None
    raise errors.InputError(
      f'The {self._name} function gave no number for one pair of goals: '
      f'{problem!r}. If it needs more than goals and infos, or pays a vector, '
      'write a reward that reads relabel.Steps.'
    ) from problem

  def _info(self, items: Mapping[str, Any]) -> Info:
    info = Info(items)
    info.asked = self._asked
    return info

  def _unnamed(self, outcome: str) -> str:
    given = list(self._infos or ())
    keys = sorted(key for key in self._asked - STALE if isinstance(key, str))
    return (
      f'The {self._name} function gets '
      + (f'only the infos {given}' if given else 'an empty info')
      + f'{outcome} {", ".join(f"info[{key!r}]" for key in keys)}, which it '
      f'reads. Pass infos={given + keys} to GoalEnvReward. '
      + how_to_store(given + keys)
    )


def info_names(infos: Iterable[str]) -> tuple[str, ...]:
  listed = isinstance(infos, Iterable) and not isinstance(infos, str)
  names = tuple(infos) if listed else ()
  if not listed or not all(isinstance(name, str) for name in names):
    raise errors.InputError(
      f"infos must list keys of the info, as in ['effort']; got {infos!r:.80}."
    )
  return names


def stale_info(function: str, key: str) -> errors.InputError:
  return errors.InputError(
    f'The {function} function reads info[{key!r}], which says whether the old '
    f'goal was reached. {USE_THE_ARGUMENTS}'
  )


def how_to_store(infos: list[str]) -> str:
  return (
    f'To store them, pass infos={infos} and env=, the environment that is '
    'driven, to RelabelObserver or HindsightReplayBuffer; a GoalBuffer needs '
    "only the infos. Episodes hold them in extras['infos']."
  )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
  return (a == b).all() or np.allclose(a, b, 1e-5, 1e-6, equal_nan=True)


def _copy(value: nest.Nest) -> nest.Nest:
  return (
    value.copy() if type(value) is np.ndarray else nest.map(np.array, value)
  )


def _rows(goals: nest.Nest) -> Any:
  return goals if isinstance(goals, np.ndarray) else nest.rows(goals)


def _trial(batch: Batch, count: int, rng: np.random.Generator) -> Batch:
  """Makes up a batch whose goals agree in all, some or no entries."""
  achieved, _, infos = nest.take(batch, rng.integers(count, size=_TRIAL_ROWS))
  others = nest.take(batch[1], rng.integers(count, size=_TRIAL_ROWS))
  share = rng.uniform(-0.2, 1.2, _TRIAL_ROWS)

  def mix(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((share > rng.random(a.shape).T).T, a, b)

  def vary(column: np.ndarray) -> np.ndarray:
    """An info such as a collision may be the same in all real rows so far."""
    if column.dtype.kind not in 'biuf':
      return column
    return mix(column, (column == 0).astype(column.dtype))

  desired = map(mix, nest.flatten(achieved), nest.flatten(others))
  return achieved, nest.pack(others, list(desired)), nest.map(vary, infos)
