"""The rules of the manual as plain loops over frames, to compare with.

Nothing here shares code with the library. An episode is a list of frames, and a
frame is a dictionary with the fields of a `Trajectory`.
"""

import copy
from collections.abc import Mapping

import numpy as np
import tree

FIRST, MID, LAST = 0, 1, 2
FIELDS = (
  'step_type',
  'observation',
  'action',
  'policy_info',
  'next_step_type',
  'reward',
  'discount',
)


def rows(columns):
  """Returns the frames of anything that has `Trajectory` fields [N, ...]."""
  fields = {name: getattr(columns, name) for name in FIELDS}
  leaves = [np.array(leaf) for leaf in tree.flatten(fields)]
  return [tree.unflatten_as(fields, row) for row in zip(*leaves, strict=True)]


def unpack(episodes):
  """Returns `Episodes` as lists of frames."""
  frames = iter(rows(episodes))
  return [[next(frames) for _ in range(n)] for n in episodes.lengths]


def assert_same(actual, expected):
  """Compares lists of episodes, or of frames, value for value."""
  actual, expected = plain(actual), plain(expected)
  if actual != expected:
    np.testing.assert_equal(actual, expected)  # Says where they differ.
    raise AssertionError(f'{actual} != {expected}')


def plain(value):
  if isinstance(value, np.ndarray | np.generic):
    return value.tolist()
  if isinstance(value, Mapping):
    return {key: plain(item) for key, item in value.items()}
  if isinstance(value, list | tuple):
    return [plain(item) for item in value]
  return value


def boundary_after(step, observation):
  return {
    **copy.deepcopy(step),
    'step_type': LAST,
    'observation': copy.deepcopy(observation),
    'next_step_type': FIRST,
    'reward': 0,
    'discount': 1,
  }


def split(frames, last_step=None):
  """Cuts one row into episodes. Returns them, and whether each has filler."""
  episodes, filler, run = [], [], []

  def close(observation=None):
    is_filler = False
    last = run[-1]
    if last['step_type'] != LAST:
      if observation is None:
        is_filler = last['next_step_type'] == LAST and last['discount'] == 0
        observation = (last if is_filler else run.pop())['observation']
      if run:
        run[-1]['next_step_type'] = LAST
        run.append(boundary_after(run[-1], observation))
    if len(run) > 1:
      run[0]['step_type'] = FIRST
      episodes.append(list(run))
      filler.append(is_filler)
    run.clear()

  for frame in copy.deepcopy(frames):
    kind = frame['step_type']
    if run and (kind == FIRST or kind != run[-1]['next_step_type']):
      close()
    run.append(frame)
    if kind == LAST:
      close()
  if run:
    follows = last_step and last_step[0] == run[-1]['next_step_type'] != FIRST
    close(last_step[1] if follows else None)
  return episodes, filler


class Task:
  """Goals and a reward for single observations. `judge` gives both results."""

  def __init__(self, achieved, desired, with_goal, judge, unsafe=None):
    self.achieved = achieved
    self.desired = desired
    self.with_goal = with_goal
    self.judge = judge
    self.unsafe = unsafe or (lambda observation: False)

  def score(self, episode, t, goal):
    after = episode[t + 1]['observation']
    return self.judge(self.achieved(after), goal)

  def own_success(self, episode, t):
    goal = self.desired(episode[t]['observation'])
    safe = not self.unsafe(episode[t + 1]['observation'])
    return safe and self.score(episode, t, goal)[1]

  def candidates(self, episode, steps, after=0):
    frames = range(after + 1, steps + 1)
    return [j for j in frames if not self.unsafe(episode[j]['observation'])]


def relabeled(
  task, episode, goal, start, stop, terminate=True, keep_other_rewards=False
):
  """Returns one copy of the steps from `start` to `stop` - 1."""
  frames = []
  for t in range(start, stop):
    frame = copy.deepcopy(episode[t])
    reward, success = task.score(episode, t, goal)
    if keep_other_rewards:
      stored_goal = task.desired(frame['observation'])
      reward += frame['reward'] - task.score(episode, t, stored_goal)[0]
    if task.unsafe(episode[t + 1]['observation']):
      reward, success = min(reward, frame['reward']), False
    frame['observation'] = task.with_goal(frame['observation'], goal)
    frame['reward'] = reward
    frames.append(frame)
    if success and terminate:
      frame['discount'] = 0
      break
    terminated = t == len(episode) - 2 and frame['discount'] == 0
    if terminated and task.own_success(episode, t):
      frame['discount'] = episode[t - 1]['discount'] if t else 1
  frames[0]['step_type'] = FIRST
  frames[-1]['next_step_type'] = LAST
  final = task.with_goal(copy.deepcopy(episode[t + 1]['observation']), goal)
  return [*frames, boundary_after(frames[-1], final)]


def hindsight(
  task,
  episodes,
  filler,
  propose,
  *,
  only_failed=False,
  keep_original=True,
  skip_trivial=False,
  **options,
):
  """`propose(number, episode, steps)` gives each (goal, start, stop)."""
  result = []
  for number, episode in enumerate(episodes):
    steps = len(episode) - 1 - int(filler[number])
    if keep_original:
      result.append(episode)
    if not steps or (only_failed and task.own_success(episode, steps - 1)):
      continue
    for goal, start, stop in propose(number, episode, steps):
      here = task.achieved(episode[start]['observation'])
      if not (skip_trivial and task.judge(here, goal)[1]):
        result.append(relabeled(task, episode, goal, start, stop, **options))
  return result


def every_state(task):
  def propose(number, episode, steps):
    return [
      (task.achieved(episode[j]['observation']), 0, j)
      for j in task.candidates(episode, steps)
    ]

  return propose


def final(task):
  def propose(number, episode, steps):
    last = every_state(task)(number, episode, steps)[-1:]
    return [(goal, 0, steps) for goal, _, _ in last]

  return propose


def window(episode, t, size, gamma):
  """Returns the window that starts at step t, and its mask."""
  frames = copy.deepcopy(episode[t:-1][:size])
  mask = [float(k < len(frames)) for k in range(size - 1)]
  while len(frames) < size:
    boundary = boundary_after(episode[-2], episode[-1]['observation'])
    frames.append({**boundary, 'discount': 1 / gamma})
  return frames, mask
