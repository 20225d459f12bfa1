"""Small episodes for tests: written out, or random in every respect."""

import collections
import contextlib
import warnings

import hypothesis
import numpy as np
import tree

import relabel
from relabel.episodes.frames import Frames
from relabel.testing import reference
from relabel.testing.reference import FIRST, LAST, MID

Info = collections.namedtuple('Info', ['log_probability', 'nothing'])

LINE = relabel.ConcatLayout(goal_size=1)
MATCH = relabel.SparseReward(0, success_reward=0, failure_reward=-1)


def examples(count):
  """Settings for a property test that is quick and the same in every run."""
  return hypothesis.settings(
    max_examples=count,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
  )


@contextlib.contextmanager
def caught():
  """Yields a list that, after the block, holds relabel's warnings."""
  texts = []
  with warnings.catch_warnings(record=True) as records:
    warnings.simplefilter('always')
    yield texts
  texts += [
    str(r.message) for r in records if r.category is relabel.RelabelWarning
  ]


def line(states, goal=99, discount=1.0):
  """One episode with observations [state, goal], scored by `MATCH`."""
  steps = len(states) - 1
  frames = Frames(
    np.array([FIRST] + [MID] * (steps - 1) + [LAST], np.int32),
    np.array([[state, goal] for state in states], np.float32),
    np.array([*range(steps), steps - 1], np.int32),
    (),
    np.array([MID] * (steps - 1) + [LAST, FIRST], np.int32),
    np.array([0 if s == goal else -1 for s in states[1:]] + [0], np.float32),
    np.array([1] * (steps - 1) + [discount, 1], np.float32),
  )
  return relabel.Episodes(frames, [steps + 1])


def lines(*episodes, **kwargs):
  """Several of `line`, with ids from 0."""
  parts = [line(states, **kwargs) for states in episodes]
  return relabel.Episodes.concatenate(parts).renumbered()


def cut(frames, key):
  return tree.map_structure(lambda column: column[key], frames)


def stack(frames):
  """Turns a list of the reference's frames into columns."""
  return Frames(**tree.map_structure(lambda *xs: np.stack(xs), *frames))


class World:
  """A random walk on a small grid, in which goals are often met by chance.

  Attributes:
    layout: For the library.
    reward: For the library.
    unsafe_key: For the library.
    task: The same three for the reference loop.
  """

  KINDS = ('flat', 'dict', 'image')

  def __init__(self, seed, kind='flat', dtype=np.float32, unsafe=False):
    self.rng = np.random.default_rng(seed)
    self.kind, self.dtype = kind, dtype
    self.shape = (2, 1, 2) if kind == 'image' else (2,)
    unsafe = unsafe and kind != 'image'
    tolerance = float(self.rng.integers(2))
    high, low = [(1, 0), (0, -1), (-2, 3)][self.rng.integers(3)]
    self.reward = relabel.SparseReward(tolerance, None, high, low)
    if kind == 'dict':
      self.layout, key = relabel.DictLayout(), 'task_agn_rew'
      achieved, desired = 'achieved_goal', 'desired_goal'
    else:
      self.layout, key = relabel.ConcatLayout(2, achieved_start=1), 0
      achieved, desired = np.s_[..., 1:3], np.s_[..., 3:]
    self.label_key = key
    self.unsafe_key = key if unsafe else None

    def with_goal(observation, goal):
      observation[desired][...] = goal
      return observation

    def judge(a, b):
      gap = np.ravel(a).astype(float) - np.ravel(b).astype(float)
      success = sum(x * x for x in gap) ** 0.5 <= tolerance
      return (high if success else low), success

    self.task = reference.Task(
      lambda observation: observation[achieved],
      lambda observation: observation[desired],
      with_goal,
      judge,
      (lambda observation: observation[key] == 1) if unsafe else None,
    )

  def goal(self):
    high = 2 if self.kind == 'image' else 3
    return self.rng.integers(high, size=self.shape).astype(self.dtype)

  def observation(self, goal):
    label = np.array(self.rng.random() < 0.25, self.dtype)
    if self.kind == 'dict':
      return {
        'achieved_goal': self.goal(),
        'desired_goal': goal.copy(),
        'task_agn_rew': label,
        'other': (self.rng.random((2, 2)), {'flag': self.rng.random(1) < 0.5}),
      }
    label = np.broadcast_to(label, (*self.shape[:-1], 1))
    return np.concatenate([label, self.goal(), goal], axis=-1)

  def episode(self, steps):
    """Returns frames with penalties, discounts below 1, and a changing goal."""
    rng, goal, frames = self.rng, self.goal(), []
    kinds = [FIRST] + [MID] * (steps - 1) + [LAST, FIRST]
    for t in range(steps + 1):
      goal = self.goal() if rng.random() < 0.1 else goal
      frames.append(
        {
          'step_type': np.int32(kinds[t]),
          'observation': self.observation(goal),
          'action': {'move': rng.random(2).astype(np.float32)},
          'policy_info': Info(np.float32(rng.random()), ()),
          'next_step_type': np.int32(kinds[t + 1]),
          'reward': np.float32(0),
          'discount': np.float32(1 if t == steps else rng.choice([1, 0.75])),
        }
      )
    for t, frame in enumerate(frames[:-1]):
      goal = self.task.desired(frame['observation'])
      reward = self.task.score(frames, t, goal)[0] - rng.choice([0, 0, 0.5, 8])
      frame['reward'] = np.float32(reward)
    if rng.random() < 0.6:
      frames[-2]['discount'] = np.float32(0)
    return frames

  def stream(self, lengths, damage=0.0):
    """Returns a row of frames, in which some episodes are fragments."""
    frames = []
    for steps in lengths:
      episode = self.episode(steps)
      if self.rng.random() < damage:
        first, size = self.rng.integers(2), self.rng.integers(1, 3)
        episode = episode[first:][: -size or None] or episode[-1:]
      frames += episode
    return frames

  def episodes(self, lengths, damage=0.0):
    frames = stack(self.stream(lengths, damage))
    return relabel.Episodes.from_trajectory(frames)
