"""Tests that parts which change between two batches take effect at once."""

import collections
import dataclasses

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.sampling import buffer as buffer_lib
from relabel.testing import data

_ROWS = np.float32([[t, 100 + t, -1] for t in range(5)])
_EPISODE = data.line(range(5)).replace(observation=_ROWS)


def _buffer(layout, reward=data.MATCH, strategy=None, episodes=_EPISODE):
  hindsight = relabel.Hindsight(
    layout, reward, strategy or relabel.Final(), audit='off'
  )
  buffer = buffer_lib.BufferCore(
    episodes[:0].frames, 20, hindsight, 1, None, None, 0
  )
  with data.caught():
    buffer.add([episodes])
  buffer.sample(4, 2)
  return buffer, hindsight


def _goals(buffer):
  return set(buffer.sample(4, 2)[0].observation[..., -1].flat)


class _Own(relabel.ConcatLayout):
  def achieved(self, observation):
    return super().achieved(observation)


class ChangesTest(parameterized.TestCase):
  @parameterized.parameters(relabel.ConcatLayout, _Own)
  def test_layout(self, kind):
    buffer, hindsight = _buffer(kind(1))
    self.assertEqual(_goals(buffer), {4})
    hindsight.layout.achieved_start = 1
    self.assertEqual(_goals(buffer), {104})
    hindsight.layout = kind(1)
    self.assertEqual(_goals(buffer), {4})

  def test_settings_that_hold_arrays(self):
    @dataclasses.dataclass
    class Paid:
      amounts: np.ndarray

      def __call__(self, steps):
        return np.full(len(steps), self.amounts.sum()), steps.time < 0

    buffer, hindsight = _buffer(
      relabel.ConcatLayout(1), relabel.SparseReward(0)
    )
    hindsight.reward.dims = np.array([0])
    self.assertEqual(_goals(buffer), {4})
    for amount in (1, 2):
      hindsight.reward = Paid(np.full(2, amount))
      self.assertEqual(set(buffer.sample(4, 2)[0].reward[:, 0]), {2 * amount})

  def test_parts_go_by_name(self):
    point = collections.namedtuple('Point', 'y x')
    x, y, goal = _ROWS.T[:, :, None]
    episodes = _EPISODE.replace(
      observation={
        'achieved_goal': point(y, x),
        'desired_goal': {'x': goal, 'y': goal},
      }
    )
    buffer, hindsight = _buffer(relabel.DictLayout(), episodes=episodes)
    with data.caught():
      copy = relabel.apply(hindsight, episodes)[1]
    for frames in (copy, buffer.sample(4, 2)[0]):
      goals = frames.observation['desired_goal']
      self.assertEqual(
        (set(goals['x'].flat), set(goals['y'].flat)), ({4}, {104})
      )

  def test_a_window_gets_one_goal(self):
    class Twice(relabel.Final):
      def propose(self, pool):
        episode = pool.episodes.repeat(2)
        return relabel.Copies(episode, pool.at(episode, 1))

    with self.assertRaisesRegex(relabel.InputError, 'several goals'):
      _buffer(relabel.ConcatLayout(1), strategy=Twice())


if __name__ == '__main__':
  absltest.main()
