"""Tests that a printed reward or strategy builds the same object again."""

import numpy as np
from absl.testing import absltest, parameterized

import relabel


def near(obs, goals=None):
  return obs


def _state(value):
  if isinstance(value, dict):
    return [(_state(key), _state(item)) for key, item in value.items()]
  if isinstance(value, np.ndarray):
    return value.tolist()
  if hasattr(value, '__dict__') and value is not near:
    return type(value), _state(vars(value))
  return value


class ReprsTest(parameterized.TestCase):
  @parameterized.parameters(
    'SparseReward(tolerance=0.05, success_reward=0.0, failure_reward=-1.0)',
    "SparseReward(tolerance={'arm': 0.5, 'door': float('inf')})",
    'DistanceReward()',
    'DistanceReward(dims=[0, 2], tolerance=0.1)',
    'ObservationReward(fn=near, success=near, vectorized=True)',
    'Final()',
    'Current()',
    'EveryState()',
    'Visited(num_goals=2)',
    'SameEpisode()',
    'Future()',
    'Future(num_goals=1, gamma=0.9, max_distance=7)',
    'AnyEpisode(capacity=5)',
    'AnyDesired(num_goals=3)',
    'Preset(goals=[[1.0, 2.0], [3.0, 0.1]], num_goals=1)',
    "Preset(goals={'a': [[1], [2]], 'b': [[True], [False]]})",
    'Mixture(weights={relabel.Final(): 1, relabel.Future(gamma=0.5): 0.25})',
    'Scored(score=near, temperature=2.0)',
  )
  def test_the_code_is_printed_back(self, code):
    self.assertEqual(repr(eval(f'relabel.{code}')), f'relabel.{code}')

  def test_numpy_arguments_survive(self):
    for built in (
      relabel.SparseReward(np.float32(0.05), dims=np.arange(2)),
      relabel.Preset(np.float32([[0.1, 0.2]] * 2000)),
      relabel.Mixture({relabel.Future(np.int64(2)): np.float32(0.3)}),
    ):
      self.assertEqual(_state(eval(repr(built))), _state(built))


if __name__ == '__main__':
  absltest.main()
