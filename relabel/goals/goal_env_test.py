"""Tests of `GoalEnvReward` on the kinds of functions that environments have."""

import pickle
import types
import warnings

import numpy as np
from absl.testing import absltest, parameterized

import relabel


def _steps(achieved, **infos):
  achieved = np.array(achieved, np.float32)
  return types.SimpleNamespace(
    achieved_goal=achieved,
    desired_goal=np.ones_like(achieved),
    extras=lambda: {'infos': {k: np.array(v) for k, v in infos.items()}},
  )


def _gap(a, d):
  return np.abs(a - d).sum(axis=-1)


def _env(**methods):
  methods.setdefault('compute_reward', lambda a, d, info: -_gap(a, d))
  return types.SimpleNamespace(**methods)


def _in_place(a, d, info):
  a -= d
  return -np.abs(a).sum(axis=-1)


def _but_for_row_9(values):
  if np.ndim(values):
    values[9:10] = 0
  return values


def _hit(a, d):
  return _gap(a, d) == 0


class _Tally:
  def __init__(self):
    self.calls = 0

  def __call__(self):
    self.calls += 1


class _Restless:
  """Its functions change it in many ways, but only on a success."""

  radius = 0

  def __init__(self):
    self.goal, self.log = np.zeros(2), {'hits': [], 'tally': _Tally()}
    self.rng, self.hits = np.random.default_rng(0), 0
    self.draw, self.note = self.rng.uniform, self.log['hits'].append

  def compute_reward(self, a, d, info):
    return -_gap(a, d)

  def compute_terminated(self, a, d, info):
    hit = _gap(a, d) <= self.radius
    if hit.any():
      self.goal[:] = self.rng.random(2)
      self.hits += 1
      self.log['hits'].append(a)
      self.log['tally'].calls += 1
      self.log['tally']()
      self.note(self.draw())
    return hit


class GoalEnvRewardTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings())
    warnings.simplefilter('error', relabel.RelabelWarning)

  @parameterized.named_parameters(
    ('batched', lambda a, d, info: -_gap(a, d)),
    ('raises_on_batches', lambda a, d, info: -float(_gap(a, d))),
    ('batches_only', lambda a, d, info: -np.abs(a - d).sum(axis=1)),
    ('one_for_all', lambda a, d, info: -np.abs(a - d).sum()),
    ('wrong_axis', lambda a, d, info: -np.abs(a - d).sum(axis=0)),
    ('repeated', lambda a, d, i: np.full(a.shape[:-1], -np.abs(a - d).sum())),
    ('one_row', lambda a, d, i: _but_for_row_9(-_gap(a, d))),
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
    with self.assertWarnsRegex(relabel.RelabelWarning, 'No step counts'):
      _, success = reward(_steps([[1], [2]]))
    self.assertFalse(success.any())

  def test_the_argument_comes_first(self):
    env = _env(_is_success=lambda a, d: True)
    reward = relabel.GoalEnvReward(env, success=lambda a, d: _gap(a, d) < 1)
    self.assertEqual(list(reward(_steps([[1], [5]]))[1]), [True, False])

  def test_a_wrapper_overrides_what_it_wraps(self):
    inner = _env(_is_success=lambda a, d: _gap(a, d) == 0)
    env = _env(compute_reward=lambda a, d, info: 7 + _gap(a, d), env=inner)
    values, success = relabel.GoalEnvReward(env)(_steps([[1], [5]]))
    self.assertEqual((list(values), list(success)), ([7, 11], [True, False]))

  def test_the_environment_is_read_live_and_never_changed(self):
    env = _Restless()
    reward, steps = relabel.GoalEnvReward(env), _steps([[1], [2], [5]])
    for env.radius, want in ((0, [1, 0, 0]), (1, [1, 1, 0])):
      before = pickle.dumps(env)
      self.assertEqual(list(reward(steps)[1]), want)
      self.assertEqual(pickle.dumps(env), before)
    self.assertEqual(list(pickle.loads(pickle.dumps(reward))(steps)[1]), want)

  @parameterized.parameters(
    (lambda a, d, i: _hit(a, d) | (a[..., 0] < 0),),
    (lambda a, d, i: bool(_hit(a, d) or i['fell']),),
  )
  def test_a_crash_is_no_success(self, ends):
    env = _env(compute_terminated=ends)
    reward = relabel.GoalEnvReward(env, infos=['fell'])
    for _ in range(3):
      _, success = reward(_steps([[1], [2], [3]], fell=[0, 0, 0]))
      self.assertEqual(list(success), [True, False, False])
    crash = _steps([[1], [2], [-1]], fell=[0, 0, 1])
    with self.assertRaisesRegex(relabel.InputError, r'crash.*success\('):
      reward(crash)
    reward = relabel.GoalEnvReward(env, success=_hit)
    self.assertEqual(list(reward(crash)[1]), [True, False, False])

  @parameterized.parameters(
    (lambda a, d, i: a[..., 0] <= d[..., 0],),
    (lambda a, d, i: np.cos(a - d)[..., 0] > 0.6,),
  )
  def test_bounds_and_angles_are_no_crashes(self, ends):
    reward = relabel.GoalEnvReward(_env(compute_terminated=ends))
    self.assertEqual(list(reward(_steps([[1], [3]]))[1]), [True, False])

  def test_a_batch_bug_that_shows_late_is_reported(self):
    def pay(a, d, info):
      return -_gap(a, d) - (a.max() > 9)

    reward = relabel.GoalEnvReward(_env(compute_reward=pay), success=_hit)
    reward(_steps([[1], [2], [3]]))
    with self.assertWarnsRegex(relabel.RelabelWarning, 'earlier copies'):
      for _ in range(4):
        values, _ = reward(_steps([[1], [2], [11]]))
    self.assertEqual(list(values), [0, -1, -11])

  @parameterized.named_parameters(
    ('columns', lambda a, d, i: -_gap(a, d) - i['effort']),
    ('single', lambda a, d, i: -float(_gap(a, d)) - i.get('effort', 0)),
    ('rows', lambda a, d, i: -_gap(a, d) - [row['effort'] for row in i]),
    ('summed', lambda a, d, i: -_gap(a, d) - np.sum(i['effort'])),
  )
  def test_infos(self, pay):
    env = _env(compute_reward=pay, _is_success=_hit)
    reward = relabel.GoalEnvReward(env, infos=['effort'])
    for effort in ([0, 0, 0], [4, 0, 2], [1, 2, 3]):
      values, _ = reward(_steps([[1], [2], [3]], effort=effort))
      self.assertEqual(list(-values - effort), [0, 1, 2])
    with self.assertRaisesRegex(relabel.InputError, r"only \['x'\].*env="):
      reward(_steps([[1]], x=[1]))

  @parameterized.parameters(
    (lambda a, d, i: i.get('bonus', 0) - _gap(a, d),),
    (lambda a, d, i: (i['bonus'] if 'bonus' in i else 0) - _gap(a, d),),  # noqa: SIM401
  )
  def test_an_info_with_a_default_is_not_missed_in_silence(self, pay):
    env = _env(compute_reward=pay, _is_success=_hit)
    steps, reward = _steps([[1], [2]], bonus=[5, 7]), relabel.GoalEnvReward(env)
    with self.assertWarnsRegex(relabel.RelabelWarning, r"infos=\['bonus'\]"):
      reward(steps)
    self.assertEqual(list(reward(steps)[0]), [0, -1])
    reward = relabel.GoalEnvReward(env, infos=['bonus'])
    self.assertEqual(list(reward(steps)[0]), [5, 6])

  def test_a_change_of_configuration_is_followed(self):
    class Env:
      def compute_reward(self, a, d, info):
        self.config['paid'].append(1)
        return -_gap(a, d)

      def _is_success(self, a, d):
        return _gap(a, d) <= self.config['radius'][0]

    env = Env()
    env.config = {'radius': [0], 'paid': []}
    reward = relabel.GoalEnvReward(env)
    for radius in (0, 0, 1, 1, 2, 0):
      env.config['radius'][0] = radius
      self.assertEqual(reward(_steps([[1], [2], [3]]))[1].sum(), radius + 1)
    self.assertEmpty(env.config['paid'])

  def test_success_is_asked_however_long_it_has_matched_the_reward(self):
    env = _env(
      compute_reward=lambda a, d, info: (_gap(a, d) <= 1) - 1.0,
      _is_success=lambda a, d: (_gap(a, d) <= 1) & (a[..., 0] != 0.5),
    )
    reward = relabel.GoalEnvReward(env)
    for _ in range(100):
      self.assertEqual(list(reward(_steps([[1], [2], [3]]))[1]), [1, 1, 0])
    self.assertEqual(list(reward(_steps([[0.5], [2], [3]]))[1]), [0, 1, 0])

  def test_errors(self):
    with self.assertRaisesRegex(relabel.InputError, 'must list keys'):
      relabel.GoalEnvReward(_env(), infos='effort')
    env = _env(compute_reward=lambda a, d, info: np.zeros(2))
    with self.assertRaisesRegex(relabel.InputError, r'shape \(2,\).*vector'):
      relabel.GoalEnvReward(env)(_steps([[1]]))
    with self.assertRaisesRegex(relabel.InputError, 'no compute_reward'):
      relabel.GoalEnvReward(object())
    with self.assertRaisesRegex(relabel.InputError, 'must be a function'):
      relabel.GoalEnvReward(_env(), success=0.05)
    env = _env(compute_reward=lambda a, d, info: info['speed'])
    with self.assertRaisesRegex(
      relabel.InputError, r"empty info.*infos=\['speed'\]"
    ):
      relabel.GoalEnvReward(env)(_steps([[1], [2]]))


if __name__ == '__main__':
  absltest.main()
