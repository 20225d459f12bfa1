"""Windows: a fixed number of frames from one episode, padded past its end."""

from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors, nest, ranges
from relabel.episodes import frames as frames_lib
from relabel.episodes.frames import LAST, Frames

# While a batch is made, an array [4, B] holds for each window: the position of
# its first step; that of its new goal, or -1; the steps from there to the end
# of its episode; and the id of its first step.
START, GOAL, LEFT, ID = range(4)


class SampleInfo(NamedTuple):
  """What comes with a batch of B windows.

  Attributes:
    ids: int64 [B], which stored step each window starts at.
    probabilities: float32 [B], the chance of that step in one draw.
    weights: float32 [B], importance weights; 1 in uniform sampling.
    mask: float32 [B, num_steps - 1], 1 for the pairs of frames that are real
      steps and 0 for padding. It belongs in the loss of each step, not in an
      agent's `weights`.
  """

  ids: Any
  probabilities: Any
  weights: Any
  mask: Any


def check_gamma(gamma: float | None) -> float | None:
  return None if gamma is None else errors.number('gamma', gamma, 1e-6, 1)


def size_of(num_steps: int | None) -> int:
  """Returns the frames to draw. A single step needs its next frame, too."""
  size = 2 if num_steps is None else errors.whole_number('num_steps', num_steps)
  return max(size, 2)


def shorten(windows: Frames, num_steps: int | None) -> Frames:
  """Cuts windows of `size_of` frames to `num_steps`; None drops their axis."""
  if num_steps not in (None, 1):
    return windows
  key = np.s_[:, :1] if num_steps else np.s_[:, 0]
  return nest.map(lambda column: column[key], windows)


def boundary_discount(num_steps: int, gamma: float | None) -> float:
  """Returns the discount of padding, which cancels the agent's own `gamma`.

  TF-Agents' n-step target multiplies by gamma and by the discount once for each
  pair in the window. With 1 / gamma, the padded pairs drop out, and the target
  is that of the shorter episode.

  Args:
    num_steps: The frames in a window.
    gamma: The agent's discount factor.
  """
  errors.whole_number('num_steps', num_steps)
  gamma = check_gamma(gamma)
  if gamma is None and num_steps > 2:
    raise errors.InputError(
      f'Windows of {num_steps} frames need gamma: without it, no padding past '
      "an episode's end gives the right n-step target. Pass the agent's gamma."
    )
  return 1.0 if gamma is None else 1 / gamma


def pad(windows: Frames, steps: np.ndarray, discount: float) -> None:
  """Ends windows in place, after their real steps.

      steps = 2      F  M  L  L      The frame after the last step holds the
                     s0 s1 s2 s2     final observation. It and all later frames
                     r0 r1 0  0      become boundary frames.

  Args:
    windows: [B * n, ...], end to end.
    steps: [B], from 1 to n; n if the last frame begins a real step, too.
    discount: From `boundary_discount`.
  """
  size = len(windows.step_type) // len(steps)
  short = (steps < size).nonzero()[0]
  steps = steps[short]
  padding = short * size + steps
  last = padding - 1
  windows.next_step_type[last] = LAST
  if size > 2:
    padding, last = (
      ranges.spans(padding, size - steps),
      last.repeat(size - steps),
    )
    for column in nest.flatten(windows.observation):
      column[padding] = column[last + 1]
  for column in nest.flatten((windows.action, windows.policy_info)):
    nest.put_rows(column, padding, nest.take_rows(column, last))
  frames_lib.mark_boundaries(windows, padding, discount)
