"""Chooses a classifier's threshold from steps whose outcome is known."""

import math
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import layouts, rewards, success_flags
from relabel.goals import source as source_lib
from relabel.goals import steps as steps_lib

# A reward scores so many steps at a time, since it may gather whole images.
_STEPS = 4096


class Calibration(NamedTuple):
  """A threshold, and how well it does on the steps that it was chosen from.

  Attributes:
    threshold: The least probability that is a success.
    precision: The share of the accepted steps that are true successes.
    recall: The share of the true successes that are accepted.
  """

  threshold: float
  precision: float
  recall: float


def outcomes(
  episodes: Episodes, success: Any = None, layout: layouts.Layout | None = None
) -> tuple[steps_lib.Steps, np.ndarray]:
  """Returns the N steps whose outcome is known, and which [N] succeeded.

  The arguments are those of `GoalClassifier.calibrate`.
  """
  if not isinstance(episodes, Episodes):
    raise errors.InputError(
      f'calibrate takes Episodes, not a {type(episodes).__name__}. For a '
      'replay buffer, pass relabel.read_episodes(buffer).'
    )
  layouts.check(layout)
  source = source_lib.EpisodeSource(episodes, layout)
  frame = source.real_steps()
  if success is None:
    labels, origin = _stored(episodes, frame)
  elif callable(success):
    labels, origin = _scored(success, source, frame), 'the given reward'
  else:
    labels, origin = _given(success, episodes, frame), 'the given labels'
  known = ~np.isnan(labels)
  succeeded = labels[known] == 1
  if succeeded.all() or not succeeded.any():
    raise errors.InputError(
      f'By {origin}, {succeeded.sum():,} of {len(succeeded):,} steps are '
      'successes. Calibrate on episodes that hold both successes and failures.'
    )
  stored = source_lib.EpisodeSource(episodes, None)
  return steps_lib.Steps(stored, frame[known]), succeeded


def choose(
  probability: np.ndarray, succeeded: np.ndarray, precision: float
) -> Calibration:
  """Returns the lowest threshold that reaches a precision.

  The threshold lies midway between the lowest accepted probability and the next
  one below, so that rounding in the network moves no step across it.

  Args:
    probability: float64 [N], what the classifier gives each step.
    succeeded: Booleans [N], of which at least one is true.
    precision: The least share of the accepted steps that must be successes.
  """
  levels, level_of = np.unique(probability, return_inverse=True)
  accepted, right = [
    np.bincount(level_of, weights)[::-1].cumsum()[::-1]
    for weights in (None, succeeded)
  ]
  reached = right / accepted
  if reached.max() < precision:
    best = math.floor(reached.max() * 10_000) / 10_000
    raise errors.InputError(
      f'No threshold reaches a precision of {precision:g} on these '
      f'{len(succeeded):,} steps; the best is {best:g}. Train the classifier '
      f'for longer, or pass {errors.option(f"precision={best:g}")}.'
    )
  level = int(np.argmax(reached >= precision))
  below = levels[level - 1] if level else 0.0
  middle = (below + levels[level]) / 2
  return Calibration(
    float(middle if middle > below else levels[level]),
    float(reached[level]),
    float(right[level] / right[0]),
  )


def _stored(episodes: Episodes, frame: np.ndarray) -> tuple[np.ndarray, str]:
  """Returns the data's own labels [N], NaN where unknown, and their origin."""
  if (flags := success_flags.of(episodes)) is not None:
    columns = success_flags.columns(episodes.extras).values()
    known = np.any([np.isin(x[frame], (0, 1)) for x in columns], axis=0)
    return np.where(known, flags[frame], np.nan), 'the success flags'
  paid = episodes.reward[frame]
  known = ~np.isnan(paid)
  if UNSCORED in episodes.facts:
    # The zeros of an episode that came without rewards are not failures.
    blank = episodes.facts[UNSCORED].astype(bool)
    blank &= ~np.logical_or.reduceat(episodes.reward != 0, episodes.starts)
    known &= ~blank.repeat(episodes.lengths)[frame]
  levels = np.unique(paid[known])
  if len(levels) != 2:
    raise errors.InputError(
      'The episodes do not say which steps succeeded: they have no success '
      f'flags, and the number of distinct rewards is {len(levels):,}, not 2. '
      + errors.option(
        'Pass a reward that knows, or a label for each step, as success=...',
        'Use an --input that has either, or remove --precision.',
      )
    )
  return np.where(known, paid == levels[1], np.nan), 'the stored rewards'


def _scored(
  reward: rewards.Reward, source: source_lib.Source, frame: np.ndarray
) -> np.ndarray:
  """Returns a reward's successes, as labels [N]."""
  errors.instance('success', reward, '__call__')
  if why := getattr(reward, 'unknown_success', ''):
    raise errors.InputError(f"The given reward can't tell a success. {why}")
  labels = np.zeros(len(frame))
  for start in range(0, len(frame), _STEPS):
    rows = slice(start, start + _STEPS)
    steps = steps_lib.Steps(source, frame[rows])
    labels[rows] = rewards.score(reward, steps, np.dtype(float))[1]
  return labels


def _given(success: Any, episodes: Episodes, frame: np.ndarray) -> np.ndarray:
  """Returns a user's labels for each frame, or each step, as labels [N]."""
  labels = np.asarray(success)
  shapes = (episodes.num_frames,), frame.shape
  if labels.dtype.kind not in 'biuf' or labels.shape not in shapes:
    raise errors.InputError(
      f'success is {labels.dtype}{list(labels.shape)}. Pass a reward, or one '
      f'boolean for each of the {episodes.num_frames:,} frames or of the '
      f'{len(frame):,} steps.'
    )
  labels = (labels if len(labels) == len(frame) else labels[frame]) + 0.0
  if (bad := ~np.isin(labels, (0, 1)) & ~np.isnan(labels)).any():
    raise errors.InputError(
      f'success holds {labels[bad][0]:g}. Give 1 for a success, 0 for a '
      'failure, and NaN where the outcome is unknown.'
    )
  return labels
