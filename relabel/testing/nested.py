"""The flat goals of `data.World`, as goals of a float and an integer array."""

import dataclasses

import numpy as np
import tree

import relabel
from relabel.testing import data

FLAT = data.World(0).layout


def goals(flat):
  """Splits goals [..., 2]."""
  return {'arm': flat[..., :1].copy(), 'door': flat[..., 1].astype(np.int8)}


@dataclasses.dataclass(frozen=True)
class Form:
  """A way to keep those goals in an observation."""

  listed: bool = False
  stacked: bool = False

  @property
  def layout(self):
    layout = relabel.DictLayout()
    if self.listed:  # The desired keys sort the other way round.
      layout = relabel.DictLayout(['door', 'arm'], ['goal_1', 'goal_2'])
    return relabel.StackedLayout(layout) if self.stacked else layout

  def observation(self, flat):
    """Converts observations [..., 5]."""
    achieved, desired = goals(flat[..., 1:3]), goals(flat[..., 3:])
    fields = {'achieved_goal': achieved, 'desired_goal': desired}
    if self.listed:
      fields = {**achieved, 'goal_1': desired['door'], 'goal_2': desired['arm']}
    fields['label'] = flat[..., 0].copy()
    if not self.stacked:
      return fields
    return tree.map_structure(lambda x: np.stack([x, x], flat.ndim - 1), fields)

  def episodes(self, flat):
    return flat.replace(observation=self.observation(flat.observation))


FORMS = (Form(), Form(True), Form(False, True), Form(True, True))


def sound():
  """Returns flat episodes that pay 1 at their goal, and go on after it."""
  rng = np.random.default_rng(0)
  episodes = data.lines(*[range(n) for n in range(5, 25)])
  observation = np.zeros((episodes.num_frames, 5), np.float32)
  observation[:, 1:3] = rng.integers(3, size=(episodes.num_frames, 2))
  observation[:, 3:] = rng.integers(3, size=(20, 2)).repeat(episodes.lengths, 0)
  met = (observation[:, 1:3] == observation[:, 3:]).all(axis=1)
  reward = np.roll(met, -1).astype(np.float32)
  reward[episodes.boundaries] = 0
  return episodes.replace(observation=observation, reward=reward)
