"""Tests of `GoalEnvReward` on the kinds of functions that environments have."""

import types

import numpy as np
from absl.testing import absltest, parameterized

import relabel


def _steps(achieved):
  achieved = np.array(achieved, np.float32)
  return types.SimpleNamespace(
    achieved_goal=achieved, desired_goal=np.ones_like(achieved)
  )


def _gap(a, d):
  return np.abs(a - d).sum(axis=-1)


def _env(**methods):
  methods.setdefault('compute_reward', lambda a, d, info: -_gap(a, d))
  return types.SimpleNamespace(**methods)


def _in_place(a, d, info):
  a -= d
  return -np.abs(a).sum(axis=-1)


class GoalEnvRewardTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ('batched', lambda a, d, info: -_gap(a, d)),
    ('raises_on_batches', lambda a, d, info: -float(_gap(a, d))),
    ('batches_only', lambda a, d, info: -np.abs(a - d).sum(axis=1)),
    ('one_for_all', lambda a, d, info: -np.abs(a - d).sum()),
    ('wrong_axis', lambda a, d, info: -np.abs(a - d).sum(axis=0)),
    ('repeated', lambda a, d, i: np.full(a.shape[:-1], -np.abs(a - d).sum())),
    ('reads_info', lambda a, d, info: info.get('bonus', 0) - _gap(a, d)),
    ('in_place', _in_place),
  )
  def test_equals_a_loop(self, fn):
    env = _env(compute_reward=fn, _is_success=lambda a, d: _gap(a, d) == 0)
    reward, rng = relabel.GoalEnvReward(env), np.random.default_rng(0)
    for count in (1, 2, 2, 3, 100, 2, 1):
      steps = _steps(rng.integers(4, size=(count, 2)))
      gaps = [abs(x - 1) + abs(y - 1) for x, y in steps.achieved_goal]
      values, success = reward(steps)
      self.assertEqual(list(-values), gaps)
      self.assertEqual(list(success), [gap == 0 for gap in gaps])

  def test_one_flag_for_a_batch_is_not_broadcast(self):
    env = _env(compute_terminated=lambda a, d, i: np.linalg.norm(a - d) < 0.45)
    _, success = relabel.GoalEnvReward(env)(_steps([[1.01], [6]]))
    self.assertEqual(list(success), [True, False])

  def test_a_batched_function_comes_to_be_called_once(self):
    calls = []
    env = _env(compute_reward=lambda a, d, i: calls.append(a) or -_gap(a, d))
    reward = relabel.GoalEnvReward(env, success=lambda a, d: _gap(a, d) < 1)
    reward(_steps([[1], [2], [3]]))
    calls.clear()
    reward(_steps([[1], [2], [3]]))
    self.assertLen(calls, 1)

  @parameterized.parameters({}, {'compute_terminated': lambda a, d, i: False})
  def test_success_is_not_guessed(self, **methods):
    reward = relabel.GoalEnvReward(_env(**methods))
    with self.assertWarnsRegex(relabel.RelabelWarning, 'no step counts'):
      _, success = reward(_steps([[1], [2]]))
    self.assertFalse(success.any())

  def test_the_argument_comes_first(self):
    env = _env(_is_success=lambda a, d: True)
    reward = relabel.GoalEnvReward(env, success=lambda a, d: _gap(a, d) < 1)
    self.assertEqual(list(reward(_steps([[1], [5]]))[1]), [True, False])

  def test_a_wrapper_overrides_what_it_wraps(self):
    inner = _env(_is_success=lambda a, d: _gap(a, d) == 0)
    env = _env(compute_reward=lambda a, d, info: 7, env=inner)
    values, success = relabel.GoalEnvReward(env)(_steps([[1], [5]]))
    self.assertEqual((list(values), list(success)), ([7, 7], [True, False]))

  def test_errors(self):
    with self.assertRaisesRegex(relabel.InputError, 'no compute_reward'):
      relabel.GoalEnvReward(object())
    with self.assertRaisesRegex(relabel.InputError, 'must be a function'):
      relabel.GoalEnvReward(_env(), success=0.05)
    env = _env(compute_reward=lambda a, d, info: info['speed'])
    with self.assertRaisesRegex(relabel.InputError, 'empty info.*speed'):
      relabel.GoalEnvReward(env)(_steps([[1], [2]]))


if __name__ == '__main__':
  absltest.main()
