"""`UnsafeLabels`: marks the frames that lead up to an unsafe state."""

from collections.abc import Iterator

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, nest, ranges
from relabel.episodes.episodes import Episodes
from relabel.goals import labels
from relabel.transforms import run as run_lib

MODES = ('constant', 'exp', 'linear')


class UnsafeLabels:
  """Raises the label of the last frames before a violation.

  A violation is a boundary frame whose raw label is 1. Its window is that frame
  and those before it: h = min(`horizon`, frames so far) in all, numbered 1 to h
  towards the violation. Each gets the higher of its raw label and its weight,
  as in SQRL (Srinivasan et al. 2020, "Learning to be Safe: Deep RL with a
  Safety Critic").

  The raw labels are kept in `extras`, where a second pass and
  `Hindsight(unsafe_key=...)` read them. A filler boundary shows no state of its
  own, so it is never a violation. In a chain, put this before `Hindsight`.

  Args:
    key: The key, or a flat observation's column, that is 1 in unsafe states.
    horizon: The most frames in a window, the violation included.
    mode: The weight of frame i: 1 for 'constant', `decay`^(h - i) for 'exp',
      and i / h for 'linear'. The last two need a floating-point label.
    decay: From 0 to 1, for 'exp'.
    every_violation: Counts every frame whose raw label is 1 as a violation, for
      tasks that go on after one.
  """

  def __init__(
    self,
    key: labels.Key = 'task_agn_rew',
    horizon: int = 2,
    mode: str = 'constant',
    decay: float = 0.99,
    every_violation: bool = False,
  ) -> None:
    if not isinstance(mode, str) or mode not in MODES:
      raise errors.InputError(
        f'mode must be one of {", ".join(MODES)}; got {mode!r}.'
      )
    self.key = labels.check_key('key', key)
    self.horizon = errors.whole_number('horizon', horizon)
    self.mode = mode
    self.decay = errors.number('decay', decay, 0, 1)
    if mode != 'exp' and self.decay != 0.99:
      errors.warn(f"decay has no effect with mode {mode!r}. Pass mode='exp'.")
    self.every_violation = bool(every_violation)

  def __call__(
    self, episodes: Episodes, run: run_lib.Run
  ) -> Iterator[Episodes]:
    raw = self._raw(episodes)
    _warn_of_blind_spots(episodes, run)
    frame, weight = self._weights(episodes, raw)

    observation = _with_own_labels(episodes.observation, self.key)
    result = labels.view(observation, self.key)
    result[:] = raw
    result[frame] = np.maximum(raw[frame], weight)
    name = labels.raw_name(observation, self.key)
    yield episodes_lib.unchecked(
      episodes.frames._replace(observation=observation),
      episodes.lengths,
      {**episodes.extras, name: nest.contiguous(raw)},
      episodes.facts,
      episodes.fragments,
    )

  def _raw(self, episodes: Episodes) -> np.ndarray:
    """Returns the checked raw labels [N]."""
    dtype = labels.view(episodes.observation, self.key).dtype
    if dtype.kind not in 'biuf':
      raise errors.InputError(
        f'The unsafe label {self.key!r} is {nest.type_name(dtype, ())}. Name a '
        'field that holds numbers or booleans.'
      )
    if self.mode != 'constant' and dtype.kind != 'f':
      raise errors.InputError(
        f'The mode {self.mode} gives weights between 0 and 1, which the '
        f"{dtype} label {self.key!r} can't hold. Store it as float32, or use "
        'the mode constant.'
      )
    raw = labels.raw(episodes.observation, episodes.extras, self.key)
    labels.check_values(raw, self.key)
    return raw

  def _weights(
    self, episodes: Episodes, raw: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames [K] in any window, each once, and weights [K]."""
    ends, filler = episodes.boundaries, episodes.facts['filler']
    if self.every_violation:
      unsafe = raw == 1
      unsafe[ends[filler]] = False
      violation = unsafe.nonzero()[0]
    else:
      violation = ends[(raw[ends] == 1) & ~filler]
    so_far = violation - episodes.starts[ends.searchsorted(violation)] + 1
    size = np.minimum(so_far, min(self.horizon, len(raw)))
    # In every mode the nearest violation gives a frame its highest weight. So a
    # window can stop at the violation before it, and none overlaps another.
    own = np.minimum(size, np.diff(violation, prepend=-1))
    distance = ranges.spans(0, own)
    frame = violation.repeat(own) - distance
    if self.mode == 'exp':
      return frame, self.decay**distance
    if self.mode == 'linear':
      size = size.repeat(own)
      return frame, (size - distance) / size
    return frame, np.ones(len(frame), raw.dtype)


def _with_own_labels(observation: nest.Nest, key: labels.Key) -> nest.Nest:
  """Copies the array that holds the labels, and shares all others."""
  if not isinstance(key, str):
    return observation.copy()
  leaves = nest.named(observation)
  leaves[key] = leaves[key].copy()
  return nest.pack(observation, list(leaves.values()))


def _warn_of_blind_spots(episodes: Episodes, run: run_lib.Run) -> None:
  """Warns, once a run for each, of episodes whose real end is out of sight."""
  facts = episodes.facts
  if not run.counts['seen_copies']:
    run.counts['seen_copies'] = int((facts['id'] != facts['source_id']).sum())
    if run.counts['seen_copies']:
      errors.warn(
        'Unsafe labels are being set on relabeled copies. A copy that stops '
        'before a violation gets none of its weights. Label first and relabel '
        'afterwards, as in Chain(UnsafeLabels(...), Hindsight(...)).'
      )
  if not run.counts['seen_filler']:
    run.counts['seen_filler'] = int(facts['filler'].sum())
    if run.counts['seen_filler']:
      errors.warn(
        f'The episode with id {facts["id"][facts["filler"]][0]} terminated, '
        'but its final observation is missing, so a violation there goes '
        'unlabeled. Store the boundary frames, or read the buffer with '
        'last_step.'
      )
