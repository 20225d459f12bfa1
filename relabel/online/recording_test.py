"""Compares recorded episodes with the log that each environment keeps."""

import copy
import functools
import itertools

import gymnasium
import numpy as np
from absl.testing import absltest, parameterized
from gymnasium import spaces

import relabel
from relabel.online import recording
from relabel.sampling import unwritten

MODES = ('NextStep', 'SameStep', 'Disabled')


class Walk(gymnasium.Env):
  """Ends at random, and logs each of its moves."""

  observation_space = spaces.Dict(
    at=spaces.Box(-np.inf, np.inf, (2,)),
    more=spaces.Tuple([spaces.Discrete(10**6), spaces.Discrete(99)]),
  )
  action_space = spaces.Box(-1, 1, (2,))

  def __init__(self, name=0, ends=0.15, reuse=False):
    self.name, self.ends, self.reuse = name, ends, reuse
    self.rng = np.random.default_rng(name)
    self.at, self.log = np.zeros(2, np.float32), []

  def observe(self):
    at = self.at if self.reuse else self.at.copy()
    return {'at': at, 'more': (len(self.log), self.name)}

  def reset(self, *, seed=None, options=None):
    self.at[:] = self.rng.normal(size=2)
    self.log.append([])
    return self.observe(), {}

  def step(self, action):
    before, action = self.at.tolist(), np.float32(action)
    self.at += action
    terminated, truncated = (self.rng.random(2) < self.ends).tolist()
    reward, effort = self.rng.integers(1, 9, 2).tolist()
    move = (before, action.tolist(), reward, 1 - terminated, effort)
    self.log[-1].append((*move, self.at.tolist()))
    return self.observe(), reward, terminated, truncated, {'effort': effort}


def vector(mode, kind=gymnasium.vector.SyncVectorEnv, walk=Walk, **options):
  makers = [functools.partial(walk, name) for name in range(3)]
  return kind(makers, autoreset_mode=mode, **options)


def moves(stored, name=0):
  """Returns one environment's episodes, in the form of its log."""
  result = []
  for e in itertools.chain(*stored):
    e.replace()  # Checks the step types.
    if e.observation['more'][1][0] == name:
      at = e.observation['at'].tolist()
      columns = (e.action, e.reward, e.discount, e.extras['infos']['effort'])
      steps = zip(at, *[x.tolist() for x in columns], at[1:], strict=False)
      result.append(list(steps))
  return result


def cut(log, size=10**6):
  return [e[i : i + size] for e in log for i in range(0, len(e), size)]


def record(env, **options):
  stored = []
  return recording.wrap(env, stored.append, infos=['effort'], **options), stored


def run(env, mode, steps=120, by_hand=0.1):
  rng = np.random.default_rng(0)
  env.reset()
  action = np.zeros((3, 2))
  for _ in range(steps):
    action[:] = rng.uniform(-1, 1, (3, 2))
    _, _, terminated, truncated, _ = env.step(action)
    mask = rng.random(3) < by_hand
    if mode == 'Disabled':
      mask |= terminated | truncated
    if mask.any():
      env.reset(options={'reset_mask': mask})
    if rng.random() < by_hand / 3:
      env.reset()


class Double(gymnasium.vector.VectorWrapper):
  def __init__(self, env, finals):
    super().__init__(env)
    self.finals = finals

  def step(self, actions):
    observation, *rest, info = self.env.step(actions)
    for i, x in enumerate(info.get('final_obs', ()) if self.finals else ()):
      info['final_obs'][i] = x and {**x, 'at': x['at'] * 2}
    return {**observation, 'at': observation['at'] * 2}, *rest, info


class VectorTest(parameterized.TestCase):
  def check(self, env, stored, size=10**6):
    logs = env.unwrapped.get_attr('log')
    env.close()
    for name, log in enumerate(logs):
      self.assertNotEmpty(cut(log))
      self.assertEqual(moves(stored, name), cut(log, size))

  @parameterized.product(mode=MODES, size=(None, 1, 3), listed=(False, True))
  def test_sync(self, mode, size, listed):
    env = vector(mode, copy=False)
    vector('NextStep')  # Overwrites the mode in the metadata that they share.
    if listed:
      env = gymnasium.wrappers.vector.DictInfoToList(env)
    env, stored = record(env, max_episode_steps=size)
    run(env, mode)
    self.check(env, stored, size or 10**6)
    joined = relabel.Episodes.concatenate(stored)
    self.assertEqual(joined.facts['id'].tolist(), list(range(len(joined))))
    self.assertEqual(joined.action.dtype, np.float32)

  @parameterized.product(mode=MODES, shared=(False, True))
  def test_async(self, mode, shared):
    kind = gymnasium.vector.AsyncVectorEnv
    env, stored = record(vector(mode, kind, shared_memory=shared, copy=False))
    run(env, mode, 60)
    self.check(env, stored)

  def test_refused_episode_costs_no_other(self):
    stored = []

    def add(episodes):
      if (episodes.observation['more'][1] == 1).any():
        raise KeyError('refused')
      stored.append(episodes)

    store = functools.partial(unwritten.Unwritten().store, add)
    env = recording.wrap(vector('SameStep'), store, infos=['effort'])
    env.reset()
    raised = 0
    for call in [lambda: env.step(np.ones((3, 2)))] * 60 + [env.close]:
      try:
        call()
      except KeyError:
        raised += 1
    logs = env.unwrapped.get_attr('log')
    self.assertLen(cut(logs[1]), raised)
    for name in (0, 2):
      self.assertEqual(moves(stored, name), cut(logs[name]))

  def test_wrapper_that_forgets_final_observations(self):
    env, _ = record(Double(vector('SameStep'), finals=False))
    with self.assertRaisesRegex(relabel.InputError, 'final_obs'):
      run(env, 'SameStep')
    for mode, finals in [('SameStep', True), ('NextStep', False)]:
      env, stored = record(Double(vector(mode), finals))
      run(env, mode, by_hand=0)
      last = env.unwrapped.get_attr('log')[0][0][-1][-1]
      self.assertEqual(moves(stored)[0][-1][-1], [2 * x for x in last])

  def test_overwritten_final_observation_is_not_stored(self):
    walk = functools.partial(Walk, reuse=True)
    env, stored = record(vector('SameStep', walk=walk))
    with self.assertWarnsRegex(UserWarning, 'reuses its arrays'):
      run(env, 'SameStep', by_hand=0)
    log = env.unwrapped.get_attr('log')[0]
    self.assertEqual(moves(stored), cut([e[:-1] for e in log[:-1]]))
    env, stored = record(vector('NextStep', walk=walk))
    run(env, 'NextStep')
    self.check(env, stored)

  def test_unknown_mode(self):
    env = gymnasium.make_vec('CartPole-v1', 2)
    env.metadata = {}
    with self.assertRaisesRegex(relabel.InputError, 'autoreset_mode'):
      recording.wrap(env, print)
    env.metadata['autoreset_mode'] = gymnasium.vector.AutoresetMode.NEXT_STEP
    stored = []
    env = recording.wrap(env, stored.append)
    env.reset(seed=0)
    for _ in range(30):
      env.step(np.ones(2, int))
    self.assertEqual(stored[0].discount[-2], 0)


class Tensor:
  """Like a PyTorch tensor with a gradient, it converts only once detached."""

  def __init__(self, values):
    self.values = values

  def detach(self):
    return self

  def cpu(self):
    return self.values


class SingleTest(parameterized.TestCase):
  @parameterized.product(auto=(False, True), size=(None, 2))
  def test_agrees_with_log(self, auto, size):
    walk, twin = Walk(reuse=True), Walk(reuse=True)
    inner = gymnasium.wrappers.Autoreset if auto else gymnasium.Wrapper
    env, stored = record(inner(walk), max_episode_steps=size)
    twin = inner(twin)
    rng = np.random.default_rng(0)
    np.testing.assert_equal(env.reset(), twin.reset())
    for _ in range(200):
      action = rng.uniform(-1, 1, 2).tolist()
      result = env.step(action)
      np.testing.assert_equal(result, twin.step(action))
      if (any(result[2:4]) and not auto) or rng.random() < 0.1:
        np.testing.assert_equal(env.reset(), twin.reset())
    env.close()
    env.close()
    self.assertEqual(moves(stored), cut(walk.log, size or 10**6))

  def test_tensors(self):
    walk = Walk(ends=0)
    env, stored = record(
      gymnasium.wrappers.TransformAction(walk, Tensor.cpu, None)
    )
    env.reset()
    env.step(Tensor(np.array([0.1, 0.2])))
    env.close()
    self.assertEqual(moves(stored), walk.log)

  def test_endless_episode_is_cut_with_a_warning(self):
    inner = gymnasium.Env()
    inner.observation_space = inner.action_space = spaces.Discrete(2)
    inner.reset = lambda **_: (0, {})
    inner.step = lambda _: (0, 0.0, False, False, {})
    stored = []
    env = recording.wrap(inner, stored.append)
    env.reset()
    with self.assertWarnsRegex(UserWarning, 'max_episode_steps'):
      for _ in range(100_000):
        env.step(1)
    self.assertEqual(stored[0].lengths.tolist(), [100_001])

  def test_step_after_the_end_is_not_stored(self):
    env, stored = record(Walk(ends=1))
    env.reset()
    env.step([0, 0])
    with self.assertWarnsRegex(UserWarning, 'Call reset'):
      env.step([0, 0])
    self.assertLen(stored, 1)

  def test_step_that_raises_leaves_no_false_move(self):
    walk = Walk(ends=0)
    env, stored = record(walk)
    env.reset()
    env.step([1, 1])
    walk.ends = None  # The step now raises after it has moved.
    with self.assertRaises(TypeError):
      env.step([1, 1])
    walk.ends = 0
    env.step([1, 1])
    env.step([1, 1])
    env.close()
    self.assertEqual(moves(stored), [walk.log[0][:1], walk.log[0][2:]])

  def test_spec_and_copies(self):
    env = recording.wrap(gymnasium.make('CartPole-v1'), len)
    for other in (gymnasium.make(env.spec), copy.deepcopy(env)):
      np.testing.assert_equal(other.reset(seed=0), env.reset(seed=0))

  def test_bad_input(self):
    with self.assertRaisesRegex(relabel.InputError, 'gymnasium.make'):
      recording.wrap('CartPole-v1', print)
    env = recording.wrap(Walk(), print, infos=['speed'])
    with self.assertRaisesRegex(relabel.InputError, 'Call reset'):
      env.step([0, 0])
    env.reset()
    with self.assertRaisesRegex(relabel.InputError, 'action has shape'):
      env.step([0])
    with self.assertRaisesRegex(relabel.InputError, "no 'speed'"):
      env.step([0, 0])
    walk = Walk()
    walk.observation_space = spaces.Dict(mission=spaces.Text(9))
    with self.assertRaisesRegex(relabel.InputError, 'observation/mission'):
      recording.wrap(walk, print)


if __name__ == '__main__':
  absltest.main()
