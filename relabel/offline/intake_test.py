"""Every sampler audits, scores and ends episodes as stored copies do."""

import copy
import os
import tempfile

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import relabel
from relabel import multitask
from relabel.episodes import archive
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import saving
from relabel.testing import data

_LAYOUT = relabel.DictLayout()
_REWARD = relabel.SparseReward(1)
_ROADS = ('buffer', 'demonstrations', 'restored', 'file')


def _fall():
  """Falls at 9, which is within the tolerance of the 8 before it."""
  episode = data.line([0, 4, 8, 9], discount=0)
  alive = episode.replace(reward=np.float32([1, 1, 1, 0]))
  return relabel.apply(relabel.AddGoal(dims=[0]), alive)


def _core(episodes, hindsight, rescore=None):
  like = episodes[:0].frames
  return buffer_lib.BufferCore(like, 99, hindsight, 0.5, None, None, 0, rescore)


class IntakeTest(parameterized.TestCase):
  def _file(self, episodes):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    relabel.save(episodes, path := os.path.join(folder, 'episodes.npz'))
    return path

  def _windows(self, road, episodes, hindsight):
    if road == 'file':
      dataset = relabel.as_dataset(
        self._file(episodes), 512, hindsight=hindsight, seed=0
      )
      return tf.nest.map_structure(np.asarray, next(iter(dataset))[0])
    core = _core(episodes, hindsight)
    if road == 'demonstrations':
      core.add_demonstrations([episodes], 0.5)
    else:
      core.add([episodes])
    if road == 'restored':
      saved = archive.dumps(saving.snapshot(core), 1)
      core = _core(episodes, copy.copy(hindsight))
      saving.restore(core, archive.loads(saved, 1))
    return core.sample(512, 2)[0]

  def _check_fall(self, windows):
    falls = windows.observation['achieved_goal'][:, 1, 0] == 9
    goals = windows.observation['desired_goal'][falls, 0, 0]
    self.assertNotEmpty(goals)
    self.assertFalse(windows.reward[falls, 0].any())
    self.assertFalse(windows.discount[falls, 0].any())

  @parameterized.parameters(*_ROADS)
  def test_episodes_without_rewards_are_scored(self, road):
    episodes = data.line([0, 1, 2]).replace(
      reward=np.zeros(3, np.float32), facts={'unscored': [True]}
    )
    layout = data.LINE
    hindsight = relabel.Hindsight(layout, data.MATCH, relabel.Future())
    windows = self._windows(road, episodes, hindsight)
    kept = windows.observation[:, 0, 1] == 99
    self.assertEqual(set(windows.reward[kept, 0]), {-1})

  @parameterized.product(road=_ROADS, terminate=(None, True))
  def test_a_task_that_goes_on_after_a_success(self, road, terminate):
    episodes = data.lines(*[[0, 1, 2, 3, 4]] * 8, goal=2)
    hindsight = relabel.Hindsight(
      data.LINE,
      data.MATCH,
      relabel.Future(),
      terminate=terminate,
      audit='off' if terminate else 'error',
    )
    windows = self._windows(road, episodes, hindsight)
    self.assertIn(0, windows.reward[:, 0])
    self.assertEqual(0 in windows.discount[:, 0], bool(terminate))

  def test_a_buffer_stops_cutting_once_an_episode_goes_on(self):
    failures = data.lines([5, 6, 7], [3, 4, 5, 6], goal=2)
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Future())
    core = _core(failures, hindsight)
    core.add([failures])
    core.add_demonstrations([failures], 0.5)
    for _ in range(9):  # Batches are then made ahead of time.
      self.assertIn(0, core.sample(64, 2)[0].discount[:, 0])
    core.add([data.lines(*[[0, 1, 2, 3, 4]] * 8, goal=2)])
    self.assertNotIn(0, core.sample(64, 2)[0].discount[:, 0])

  def test_a_buffer_that_rescores_goes_on_too(self):
    episodes, reward = data.line(range(5), goal=2), relabel.SparseReward(0)
    hindsight = relabel.Hindsight(data.LINE, reward, relabel.Future())
    core = _core(episodes, hindsight, relabel.Rescore(reward, layout=data.LINE))
    core.add([episodes])
    self.assertNotIn(0, core.sample(64, 2)[0].discount[:, 0])

  def test_a_goal_sampler_goes_on_too(self):
    episodes = data.lines(*[[0, 1, 2, 3, 4]] * 8, goal=2)
    goals = {'future': relabel.Future()}
    sampler = relabel.GoalSampler(
      episodes, goals, reward=data.MATCH, layout=data.LINE, seed=0
    )
    goal = sampler.sample().goals['future']
    self.assertEqual((set(goal.reward), set(goal.discount)), ({-1, 0}, {1}))

  def test_a_wrong_reward_is_refused_and_nothing_is_stored(self):
    episodes, wrong = data.lines([0, 1, 2], [5, 6]), relabel.SparseReward(0)
    hindsight = relabel.Hindsight(data.LINE, wrong, relabel.Future())
    for road in _ROADS:
      with self.assertRaisesRegex(relabel.InputError, 'audit='):
        self._windows(road, episodes, hindsight)
    with self.assertRaisesRegex(relabel.InputError, 'audit='):
      relabel.GoalSampler(episodes, {}, reward=wrong, layout=data.LINE)
    with self.assertRaisesRegex(relabel.InputError, 'audit='):
      relabel.apply(multitask.PresetTasks(data.LINE, wrong, [[1]]), episodes)

    spec = tf.nest.map_structure(
      lambda x: tf.TensorSpec(x.shape[1:], x.dtype), episodes.to_trajectory()
    )
    buffer = relabel.HindsightReplayBuffer(spec, 1, 99, hindsight=hindsight)
    with self.assertRaisesRegex(relabel.InputError, 'audit='):
      buffer.add_episodes(episodes)
    frames = episodes[0].to_trajectory()
    with self.assertRaisesRegex(relabel.InputError, 'audit='):
      for t in range(3):
        buffer.add_batch(data.cut(frames, slice(t, t + 1)))
    self.assertEqual(int(buffer.num_frames()), 0)
    self.assertLen(buffer.take_unwritten(), 1)

  def test_a_goal_sampler_scores_them_too(self):
    episodes = data.line([0, 1, 2]).replace(
      reward=np.zeros(3, np.float32), facts={'unscored': [True]}
    )
    sampler = relabel.GoalSampler(
      self._file(episodes), {}, reward=data.MATCH, layout=data.LINE
    )
    self.assertEqual(set(sampler.sample().reward), {-1})

  @parameterized.parameters(*_ROADS)
  def test_a_fall_terminates_and_is_not_paid(self, road):
    episodes = relabel.apply(relabel.Rescore(_REWARD, layout=_LAYOUT), _fall())
    goals = relabel.Preset([[8.0], [50.0]])
    hindsight = relabel.Hindsight(_LAYOUT, _REWARD, goals, terminate=False)
    self._check_fall(self._windows(road, episodes, hindsight))

  def test_a_buffer_that_rescores_pays_no_fall(self):
    goals = relabel.Preset([[8.0]])
    hindsight = relabel.Hindsight(_LAYOUT, _REWARD, goals, terminate=False)
    core = _core(_fall(), hindsight, relabel.Rescore(_REWARD, layout=_LAYOUT))
    core.add([_fall()])
    self._check_fall(core.sample(512, 2)[0])

  def test_the_first_fall_may_come_late(self):
    chain = relabel.Chain(
      relabel.AddGoal(dims=[0]), relabel.Rescore(_REWARD, layout=_LAYOUT)
    )
    walk = relabel.apply(chain, data.line([20, 24, 28]))
    fall = relabel.apply(chain, data.line([0, 4, 8, 9], discount=0))
    hindsight = relabel.Hindsight(
      _LAYOUT, _REWARD, relabel.Future(), terminate=False
    )
    core = _core(walk, hindsight)
    core.add([walk])
    before = saving.snapshot(core)
    core.sample(512, 2)
    core.add([fall, walk])
    windows = core.sample(512, 2)[0]
    self._check_fall(windows)
    start = windows.observation['achieved_goal'][:, 0, 0]
    goal = windows.observation['desired_goal'][:, 0, 0]
    self.assertEqual(set(goal[start == 20]), {24, 28})
    self.assertEqual(set(goal[start == 0]), {4, 8, 9})
    self.assertEqual(core.episodes().extras['crash_frame'].sum(), 1)
    saving.restore(core, before)
    self.assertEqual(core.episodes().lengths.tolist(), [3])

  def test_a_goal_sampler_never_takes_a_fall_for_a_goal(self):
    episodes = relabel.apply(relabel.Rescore(_REWARD, layout=_LAYOUT), _fall())
    goals = {'any': relabel.AnyEpisode()}
    batch = relabel.GoalSampler(
      episodes, goals, reward=_REWARD, layout=_LAYOUT, terminate=False, seed=0
    ).sample()
    goal = batch.goals['any']
    self.assertEqual(set(goal.observation['achieved_goal'][:, 0]), {4, 8})
    falls = batch.next_observation['achieved_goal'][:, 0] == 9
    self.assertEqual(set(goal.reward[falls]) | set(goal.discount[falls]), {0})


if __name__ == '__main__':
  absltest.main()
