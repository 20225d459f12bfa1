"""Tests `GoalSampler` on LeRobot videos, and on mixed sources."""

import collections
import json
import multiprocessing
import pathlib
import pickle

import av
import numpy as np
import pyarrow as pa
from absl.testing import absltest, parameterized
from pyarrow import parquet
from scipy import stats

import relabel
from relabel.episodes import episodes as episodes_lib
from relabel.episodes import nest
from relabel.formats import base, in_place
from relabel.testing import data, films

_GOALS = {'near': relabel.Future(), 'far': relabel.AnyEpisode()}


def _lerobot(path, sizes=(9, 5, 12), side=32, cameras=('top', 'wrist')):
  """Writes a dataset. Returns each camera's frames, from a plain decode."""

  def file(name):
    (place := pathlib.Path(path, name)).parent.mkdir(
      parents=True, exist_ok=True
    )
    return place

  rng, decoded = np.random.default_rng(side), collections.defaultdict(list)
  for i, size in enumerate(sizes):
    time = np.arange(size)
    columns = {
      'observation.state': [[float(sum(sizes[:i]) + t)] for t in time],
      'observation.goal': [[float(sum(sizes[: i + 1]) - 1)]] * size,
      'action': rng.random((size, 2)).tolist(),
      'timestamp': (time / 10).astype(np.float32),
      'frame_index': time,
      'episode_index': [i] * size,
      'task_index': [i] * size,
    }
    parquet.write_table(pa.table(columns), file(f'data/{i}.parquet'))
    for camera in cameras:
      video = file(f'videos/observation.{camera}/{i}.mp4')
      images = rng.integers(256, size=(size, side, side, 3), dtype=np.uint8)
      films.write(video, images, keyframe_every=4)
      with av.open(str(video)) as opened:
        decoded[camera] += [
          frame.to_ndarray(format='rgb24') for frame in opened.decode(video=0)
        ]
  info = {
    'codebase_version': 'v2.0',
    'fps': 10,
    'chunks_size': 1000,
    'splits': {'train': '0:2', 'test': f'2:{len(sizes)}'},
    'features': {f'observation.{x}': {'dtype': 'video'} for x in cameras},
    'data_path': 'data/{episode_index}.parquet',
    'video_path': 'videos/{video_key}/{episode_index}.mp4',
  }
  file('meta/info.json').write_text(json.dumps(info))
  for name, lines in {
    'episodes': [
      {'episode_index': i, 'length': n} for i, n in enumerate(sizes)
    ],
    'tasks': [
      {'task_index': i, 'task': f'task {i}'} for i in range(len(sizes))
    ],
  }.items():
    file(f'meta/{name}.jsonl').write_text('\n'.join(map(json.dumps, lines)))
  return {camera: np.stack(frames) for camera, frames in decoded.items()}


def _frame(observation):
  return observation['state'][..., 0].astype(int)


def _in_child(sampler, queue):
  queue.put(sampler.sample(8))


class _Counted:
  """A column that is read on demand, and lists the rows that were read."""

  def __init__(self, rows):
    self.rows, self.shape, self.dtype = rows, rows.shape, rows.dtype
    self.read = []

  def __getitem__(self, index):
    self.read += np.arange(len(self.rows))[index].ravel().tolist()
    return self.rows[index]


class VideosTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.path = self.create_tempdir().full_path
    self.decoded = _lerobot(self.path)

  def assert_exact(self, batch, cameras):
    shown = [batch.observation, batch.next_observation]
    for goal in batch.goals.values():
      shown += [x for x in (goal.observation, goal.subgoal) if x is not None]
    for observation in shown:
      self.assertEqual(set(observation) - {'state', 'goal'}, set(cameras))
      for camera in cameras:
        np.testing.assert_array_equal(
          observation[camera], self.decoded[camera][_frame(observation)]
        )

  def test_the_advice_of_the_warning_gives_exact_images(self):
    with data.caught() as texts:
      self.assert_exact(relabel.GoalSampler(self.path, _GOALS).sample(), [])
    self.assertRegex(texts[0], 'pass videos=True')
    with data.caught() as texts:
      batch = relabel.GoalSampler(
        self.path, _GOALS, videos=True, history=2, subgoal_steps=3, seed=0
      ).sample(64)
    self.assertEmpty(texts)
    self.assert_exact(batch, ['top', 'wrist'])
    near = batch.goals['near']
    np.testing.assert_equal(_frame(near.observation), batch.ids + near.offset)

  def test_a_goal_brings_its_language(self):
    batch = relabel.GoalSampler(
      self.path, _GOALS, keys=['state', 'top'], extras='task', seed=0
    ).sample(64)
    self.assert_exact(batch, ['top'])
    tasks = np.repeat(['task 0', 'task 1', 'task 2'], (9, 5, 12))
    for shown in (batch, *batch.goals.values()):
      self.assertEqual(
        shown.extras['task'].tolist(), tasks[_frame(shown.observation)].tolist()
      )

  def test_a_split(self):
    batch = relabel.GoalSampler(
      self.path, _GOALS, keys=['state', 'top'], split='test', seed=0
    ).sample()
    self.assert_exact(batch, ['top'])
    self.assertEqual(set(_frame(batch.observation)), set(range(14, 25)))

  def test_rewards_equal_those_of_loaded_episodes(self):
    options = {
      'reward': relabel.SparseReward(1.5),
      'layout': relabel.DictLayout('state', 'goal'),
      'seed': 0,
    }
    loaded = relabel.load(self.path, videos=True)
    batch = relabel.GoalSampler(self.path, _GOALS, videos=True, **options)
    batch = batch.sample(64)
    self.assertEqual(set(batch.reward), {0, 1})
    np.testing.assert_equal(
      batch, relabel.GoalSampler(loaded, _GOALS, **options).sample(64)
    )

  def test_windows_for_tf_agents(self):
    hindsight = relabel.Hindsight(
      relabel.DictLayout('state', 'goal'),
      relabel.SparseReward(0.5),
      relabel.Future(),
    )
    loaded = relabel.load(self.path, videos=True)
    on_demand = in_place.open_all(self.path, base.Options(videos=True))[0]
    windows = [
      next(iter(relabel.as_dataset(x, 32, hindsight=hindsight, seed=0)))[0]
      for x in (loaded, on_demand)
    ]
    np.testing.assert_equal(*map(nest.to_numpy, windows))

  def test_pickles_and_forks(self):
    sampler = relabel.GoalSampler(self.path, _GOALS, videos=True, seed=0)
    sampler.sample(8)
    pickled = pickle.dumps(sampler)
    self.assertLess(len(pickled), 5000)
    context = multiprocessing.get_context('fork')
    queue = context.Queue()
    context.Process(
      target=_in_child, args=(sampler, queue), daemon=True
    ).start()
    self.assert_exact(queue.get(timeout=30), ['top', 'wrist'])
    np.testing.assert_equal(pickle.loads(pickled).sample(8), sampler.sample(8))
    video = f'{self.path}/videos/observation.top/0.mp4'
    films.write(video, np.zeros((9, 32, 32, 3), np.uint8))
    with self.assertRaisesRegex(relabel.InputError, 'other data'):
      pickle.loads(pickled)

  def test_the_advice_for_unlike_sources_works(self):
    other = self.create_tempdir().full_path
    _lerobot(other, side=48, cameras=['top'])
    mix = [(self.path, 1), (relabel.load(other, videos=True), 1)]
    with self.assertRaisesRegex(relabel.InputError, 'keys=.*image_size='):
      relabel.GoalSampler(mix, _GOALS, videos=True)
    options = {'keys': ['state', 'top'], 'image_size': (16, 24), 'seed': 0}
    batch = relabel.GoalSampler(mix, _GOALS, **options).sample(32)
    self.assertEqual(set(batch.source), {0, 1})
    self.assertEqual(batch.observation['top'].shape, (32, 16, 24, 3))
    from_files = relabel.GoalSampler(
      {self.path: 1, other: 1}, _GOALS, **options
    )
    np.testing.assert_equal(from_files.sample(32), batch)


class ReadsTest(parameterized.TestCase):
  def episodes(self):
    plain = data.lines(range(100), range(100, 200), goal=50)
    state, goal = np.split(plain.observation, 2, axis=1)
    images = np.tile(state[:, None, None].astype(np.uint8), (1, 4, 4, 3))
    self.camera = _Counted(images)
    observation = {'state': state, 'goal': goal, 'cam': self.camera}
    observation['wanted'] = images[[50] * 200]
    frames = plain.frames._replace(
      observation=observation, reward=np.zeros(200, np.float32)
    )
    facts = {**plain.facts, 'unscored': np.ones(2, bool)}
    return episodes_lib.unchecked(frames, plain.lengths, {}, facts)

  @parameterized.parameters(
    ({},),
    ({'layout': relabel.DictLayout('state', 'goal')},),
    ({'layout': relabel.DictLayout('cam', 'wanted'), 'audit': 'off'},),
  )
  def test_each_frame_is_read_once_a_batch(self, options):
    with data.caught():
      sampler = relabel.GoalSampler(
        self.episodes(),
        _GOALS,
        history=3,
        subgoal_steps=2,
        reward=relabel.SparseReward(0.5) if options else 'ogbench',
        seed=0,
        **options,
      )
    self.assertLessEqual(len(self.camera.read), 4)
    for _ in range(2):
      self.camera.read.clear()
      batch = sampler.sample(400)
      shown = [batch.observation, batch.next_observation]
      for goal in batch.goals.values():
        shown += [goal.observation, goal.subgoal]
      frames = np.concatenate([_frame(x) for x in shown], axis=None)
      self.assertEqual(sorted(self.camera.read), np.unique(frames).tolist())
      if options:
        np.testing.assert_equal(batch.reward, batch.ids == 49)
        near = batch.goals['near']
        np.testing.assert_equal(near.reward, near.offset == 1)

  def test_long_episodes_of_image_goals_are_not_audited(self):
    options = {
      'reward': relabel.SparseReward(0.5),
      'layout': relabel.DictLayout('cam', 'wanted'),
    }
    with data.caught() as texts:
      relabel.GoalSampler(self.episodes(), _GOALS, **options)
    self.assertRegex(texts[0], "terminate=False, and audit='off'")
    with data.caught() as texts:
      batch = relabel.GoalSampler(
        self.episodes(), _GOALS, terminate=False, audit='off', **options
      ).sample()
    self.assertEmpty(texts)
    self.assertEqual(set(batch.goals['near'].discount), {1})


class MixTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.small = data.lines(range(5), goal=-1)
    self.large = data.lines(range(1000, 1300), range(1300, 1600), goal=-1)

  def test_weights_are_shares_and_goals_stay_in_their_source(self):
    relabel.save(self.large, path := f'{self.create_tempdir().full_path}/x.npz')
    mix = {self.small: 3, path: 1}
    batch = relabel.GoalSampler(mix, _GOALS, chunk=2, seed=0).sample(8000)
    counts = np.bincount(batch.source)
    self.assertGreater(stats.chisquare(counts, [6000, 2000]).pvalue, 1e-3)
    np.testing.assert_equal(
      batch.observation[:, 0], batch.ids + 1000 * batch.source
    )
    for goal in batch.goals.values():
      np.testing.assert_equal(goal.observation[:, 0] >= 1000, batch.source)

  def test_resumes(self):
    mix = [(self.small, 0.5), (self.large, 0.5)]
    first, second = [relabel.GoalSampler(mix, _GOALS, seed=x) for x in (0, 1)]
    for size in (1, 64):
      first.sample(size)
      second.state = first.state
      np.testing.assert_equal(first.sample(size), second.sample(size))

  @parameterized.parameters(-1, 0, np.nan, '1')
  def test_bad_weights(self, weight):
    with self.assertRaisesRegex(relabel.InputError, 'weights of the sources'):
      relabel.GoalSampler({self.small: weight}, _GOALS)

  def test_a_goal_from_no_frame_has_blank_extras(self):
    words = np.array(list('abcde'), object)
    episodes = self.small.replace(extras={'word': words, 'n': np.arange(1, 6)})
    goal = relabel.Mixture({relabel.Final(): 1, relabel.Preset([[9, 9]]): 1})
    batch = relabel.GoalSampler(
      episodes, {'g': goal}, extras=['word', 'n'], seed=0
    ).sample()
    goal = batch.goals['g']
    got = goal.observation[:, 0], goal.extras['word'], goal.extras['n']
    self.assertEqual(set(zip(*got, strict=True)), {(4, 'e', 5), (9, '', 0)})


if __name__ == '__main__':
  absltest.main()
