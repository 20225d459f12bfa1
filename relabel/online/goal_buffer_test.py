import os
import pathlib
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import nest
from relabel.testing import walks

_ROOT = pathlib.Path(__file__).absolute().parents[2]


def _hindsight(terminate=False):
  return relabel.Hindsight(
    relabel.DictLayout(),
    relabel.SparseReward(0.1, None, 0, -1),
    relabel.Future(),
    terminate=terminate,
  )


def _walks(**options):
  return walks.make(walks.keyed, **options)


def _full():
  """Returns a buffer that has wrapped round, and uses all that a file holds."""
  buffer = relabel.GoalBuffer(
    100, _hindsight(), seed=0, n_step=2, gamma=0.9, priority_exponent=0.6
  )
  for episode in _walks()[:7]:
    buffer.add_episodes(episode)
  buffer.add_demonstrations(_walks()[7:8])
  buffer.update_priorities(buffer.sample(32).ids, np.arange(32))
  buffer.importance_exponent = 0.7
  return buffer


def _fetch():
  import gymnasium
  import gymnasium_robotics

  gymnasium.register_envs(gymnasium_robotics)
  return gymnasium.make('FetchReach-v4', max_episode_steps=5)


def _play(env, steps=5):
  env.reset(seed=0)
  env.action_space.seed(0)
  for _ in range(steps):
    env.step(env.action_space.sample())


class GoalBufferTest(parameterized.TestCase):
  def path(self):
    return os.path.join(self.create_tempdir().full_path, 'buffer')

  def assert_same_draws(self, a, b):
    np.testing.assert_equal(tuple(a.sample(64)), tuple(b.sample(64)))

  def test_a_file_that_contradicts_the_hindsight_is_refused(self):
    path, wrong = self.path(), _hindsight()
    _full().save(path)
    wrong.reward.failure_reward = -10
    with self.assertRaisesRegex(relabel.InputError, 'failure_reward=-1'):
      relabel.GoalBuffer.load(path, wrong)
    other = relabel.GoalBuffer(100, _hindsight(), n_step=2, gamma=0.5)
    with self.assertWarnsRegex(relabel.RelabelWarning, 'gamma=0.9'):
      other.restore(path)

  def test_each_environment_is_audited_and_recorded_once(self):
    import gymnasium

    buffer = relabel.GoalBuffer(1000)
    env = buffer.record(_fetch())
    self.assertIs(buffer.record(env), env)
    with self.assertRaisesRegex(relabel.InputError, 'stored twice'):
      buffer.record(gymnasium.Wrapper(env))
    for _ in range(40):
      _play(env)
    self.assertEqual(buffer.num_frames(), 240)
    scaled = gymnasium.wrappers.TransformReward(_fetch(), lambda r: 10 * r)
    with self.assertRaisesRegex(relabel.InputError, '10 times'):
      _play(buffer.record(scaled))

  @parameterized.product(
    steps=[(1, None), (1, 0.9), (2, 1.0), (5, 0.9)], stops=[False, True]
  )
  def test_agrees_with_a_loop(self, steps, stops):
    n_step, gamma = steps
    episodes = _walks(stops=stops)
    buffer = relabel.GoalBuffer(1000, _hindsight(stops), seed=0)
    buffer.add_episodes(episodes)
    batch = buffer.sample(500, n_step=n_step, gamma=gamma)
    stored, relabeled = episodes.observation, 0
    for row in nest.rows(batch):
      at, goal = row.ids, row.observation['desired_goal']
      relabeled += (goal != stored['desired_goal'][at]).any()
      np.testing.assert_equal(row.observation['state'], stored['state'][at])
      np.testing.assert_equal(row.action, episodes.action[at])
      total, factor = 0, 1
      for _ in range(n_step):
        at += 1
        won = np.linalg.norm(stored['achieved_goal'][at] - goal) <= 0.1
        total += factor * (won - 1.0)
        factor *= (gamma or 1) * (not (won and stops))
        if not factor or at in episodes.boundaries:
          break
      np.testing.assert_allclose(
        [row.reward, row.discount], [total, factor], rtol=1e-6
      )
      after = {key: column[at] for key, column in stored.items()}
      np.testing.assert_equal(
        row.next_observation, {**after, 'desired_goal': goal}
      )
    self.assertBetween(relabeled, 360, 440)

  @parameterized.parameters(1, 3)
  def test_arrays_suit_other_libraries(self, n_step):
    episodes = _walks()
    more = {'a': np.ones((252, 3), np.uint8), 'b': (np.ones(252),)}
    buffer = relabel.GoalBuffer(300, _hindsight(), n_step=n_step, gamma=0.5)
    buffer.add_episodes(
      episodes.replace(observation={**episodes.observation, 'more': more})
    )
    batch = buffer.sample(7)
    self.assertEqual(
      {batch.reward.dtype, batch.discount.dtype}, {np.dtype('f')}
    )
    for array in nest.flatten(batch):
      self.assertLen(array, 7)
      self.assertTrue(array.flags.writeable and array.flags.aligned)
      for stride in array.strides:
        self.assertTrue(stride > 0 and stride % array.itemsize == 0)

  def test_scores_only_the_steps_that_it_returns(self):
    hindsight, counts = _hindsight(), []
    buffer = relabel.GoalBuffer(300, hindsight, relabel_probability=1)
    buffer.add_episodes(_walks())
    reward = hindsight.reward

    def counted(steps):
      counts.append(len(steps.desired_goal))
      return reward(steps)

    hindsight.reward = counted
    buffer.sample(50)
    self.assertEqual(counts, [50])

  def test_takes_other_widths_and_finds_its_hindsight(self):
    episodes, buffer = _walks(), relabel.GoalBuffer(1000)
    with self.assertRaisesRegex(relabel.InputError, 'empty'):
      buffer.sample(1)
    with self.assertRaises(relabel.InputError):
      buffer.add_demonstrations(episodes, share=2)
    self.assertIsNone(buffer.hindsight)
    buffer.add_episodes(episodes)
    self.assertBetween(0.1, *buffer.hindsight.tolerance_range)
    buffer.add_episodes(
      episodes.replace(
        observation=nest.map(np.float64, episodes.observation),
        reward=np.int64(episodes.reward),
        policy_info={'value': episodes.reward},
      )
    )
    np.testing.assert_equal(
      tuple(buffer.episodes()[12:].frames), tuple(episodes.frames)
    )
    with self.assertRaisesRegex(relabel.InputError, r'action is int32\[2\]'):
      buffer.add_episodes(episodes.replace(action=np.int32(episodes.action)))
    with self.assertRaisesRegex(relabel.InputError, 'needs gamma'):
      buffer.sample(1, n_step=2)

  def test_priorities_and_demonstrations(self):
    def first(episodes):
      return np.arange(episodes.num_frames) == 3

    buffer = relabel.GoalBuffer(300, _hindsight(), seed=0, priority_fn=first)
    buffer.add_episodes(_walks())
    self.assertEqual(set(buffer.sample(20).ids), {3})
    buffer.update_priorities([3, 5], [0, 1])
    self.assertEqual(set(buffer.sample(20).ids), {5})
    buffer.add_demonstrations(_walks(seed=1), 0.5)
    self.assertEqual((buffer.sample(20).ids < 0).sum(), 10)
    buffer.save(path := self.path())
    with self.assertRaisesRegex(relabel.InputError, 'priority_fn=...'):
      relabel.GoalBuffer.load(path, _hindsight())
    self.assert_same_draws(
      buffer, relabel.GoalBuffer.load(path, _hindsight(), priority_fn=first)
    )

  def test_infos_reach_the_reward_and_the_file(self):
    def reward(steps):
      cost = steps.extras()['infos']['cost']
      return -cost, np.zeros(len(cost), bool)

    episodes = _walks()
    episodes = episodes.replace(extras={'infos': {'cost': np.arange(252.0)}})
    hindsight = relabel.Hindsight(
      relabel.DictLayout(), reward, relabel.Future(), audit='off'
    )
    buffer = relabel.GoalBuffer(
      300, hindsight, relabel_probability=1, infos=['cost']
    )
    buffer.add_episodes(episodes)
    buffer.save(path := self.path())
    batch = relabel.GoalBuffer.load(path, hindsight).sample(20)
    np.testing.assert_equal(batch.reward, -batch.ids)

  def test_chooses_goals(self):
    episodes, buffer = (
      _walks()[:1],
      relabel.GoalBuffer(30, _hindsight(), seed=0),
    )
    buffer.add_episodes(episodes)
    rightmost = relabel.Scored(lambda _, goal: goal[:, 0], 500)
    now = nest.take(episodes.observation, np.arange(1))
    self.assertEqual(
      buffer.choose_goals(rightmost, now)[0, 0],
      episodes.observation['achieved_goal'][1:, 0].max(),
    )

  def test_copies_draw_the_same(self):
    buffer, path = _full(), self.path()
    self.assert_same_draws(pickle.loads(pickle.dumps(buffer)), buffer)
    buffer.save(path)
    buffer.save(path)
    with self.assertRaisesRegex(relabel.InputError, 'hindsight=...'):
      relabel.GoalBuffer.load(path)
    self.assert_same_draws(relabel.GoalBuffer.load(path, _hindsight()), buffer)
    with self.assertWarnsRegex(relabel.RelabelWarning, 'dropped 42 frames'):
      relabel.GoalBuffer.load(path, _hindsight(), capacity=50)

  def test_an_unused_buffer_is_saved(self):
    buffer = pickle.loads(pickle.dumps(relabel.GoalBuffer(np.int64(300))))
    buffer.save(path := self.path())
    buffer = relabel.GoalBuffer.load(path)
    buffer.add_episodes(_walks())
    self.assertEqual(buffer.num_frames(), 252)

  def test_version_1_opens(self):
    path = _ROOT / 'testdata/goal_buffer_v1.zip'
    buffer = relabel.GoalBuffer.load(path, _hindsight())
    self.assertEqual(buffer.importance_exponent, 0.7)
    np.testing.assert_equal(buffer.episodes().action, _walks()[3:7].action)
    self.assertEqual((buffer.sample(8).ids < 0).sum(), 2)

  def test_bad_files_cost_nothing(self):
    buffer, path = _full(), pathlib.Path(self.path())
    buffer.save(path)
    data = bytearray(path.read_bytes())
    data[-2000] ^= 1
    for content in (data, data[:-100], b'notes'):
      path.write_bytes(content)
      with self.assertRaisesRegex(relabel.InputError, 'not a whole file'):
        buffer.restore(path)
    with self.assertRaisesRegex(relabel.InputError, 'overwrite=True'):
      buffer.save(path)
    buffer.save(path, overwrite=True)
    self.assert_same_draws(buffer, _full())

  def test_files_take_little_memory(self):
    episodes, path = _walks(), self.path()
    buffer = relabel.GoalBuffer(252, _hindsight())
    buffer.add_episodes(episodes.replace(action=np.ones((252, 20_000))))
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    buffer.save(path)
    buffer.restore(path)
    self.assertLess(tracemalloc.get_traced_memory()[1], 40e6 / 4)

  def test_records_pickles_and_restores_with_an_environment(self):
    buffer, path = relabel.GoalBuffer(100, seed=0), self.path()
    _play(buffer.record(_fetch()))
    self.assert_same_draws(pickle.loads(pickle.dumps(buffer)), buffer)
    buffer.save(path)
    other = relabel.GoalBuffer(100)
    with self.assertRaisesRegex(relabel.InputError, 'record'):
      other.restore(path)
    env = other.record(_fetch())
    other.restore(path)
    self.assert_same_draws(other, buffer)
    _play(env)
    self.assertEqual(other.num_frames(), 12)

  def test_refused_episodes_are_kept(self):
    env = _fetch()
    reward = relabel.GoalEnvReward(env)
    hindsight = relabel.Hindsight(relabel.DictLayout(), reward, relabel.Final())
    buffer = relabel.GoalBuffer(4, hindsight)
    with self.assertRaises(relabel.InputError):
      _play(buffer.record(env))
    for each in (pickle.loads(pickle.dumps(buffer)), buffer):
      self.assertEqual([x.num_frames for x in each.take_unwritten()], [6])
      self.assertEmpty(each.take_unwritten())

  def test_never_loads_tensorflow(self):
    code = (
      'import sys; sys.modules["tensorflow"] = None\n'
      'from relabel.online import goal_buffer_test as test\n'
      f'buffer = test._full(); buffer.save({self.path()!r})\n'
      f'buffer.restore({str(_ROOT / "testdata/goal_buffer_v1.zip")!r})'
    )
    subprocess.run([sys.executable, '-c', code], check=True, cwd=_ROOT)


if __name__ == '__main__':
  absltest.main()
