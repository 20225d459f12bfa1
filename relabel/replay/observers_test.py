"""Tests of the observers under real drivers, into real buffers."""

import itertools
import multiprocessing
import pathlib
import subprocess
import sys

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.replay_buffers import (
  episodic_replay_buffer,
  py_uniform_replay_buffer,
  tf_uniform_replay_buffer,
)
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step, trajectory
from tf_agents.utils import common

import relabel
from relabel.replay import collector
from relabel.testing import buffers, data, drivers, reference, reverb_tables

LIKE = data.line([0, 1]).frames
EVERY_STATE = relabel.Hindsight(
  drivers.LAYOUT, data.MATCH, relabel.EveryState(), unsafe_key='task_agn_rew'
)
CHECKPOINT = pathlib.Path(__file__).parents[2] / 'testdata/observer_v1.npz'


class Recorder:
  """A target in plain Python."""

  batch_size = 2

  def __init__(self):
    self.frames = []

  def add_batch(self, frames):
    self.frames.append(frames)


class Subclass(tf_uniform_replay_buffer.TFUniformReplayBuffer):
  def _add_batch(self, items):
    return super()._add_batch(items)


TARGETS = {
  'uniform': lambda: tf_uniform_replay_buffer.TFUniformReplayBuffer(
    drivers.SPEC, 1
  ),
  'rows': lambda: tf_uniform_replay_buffer.TFUniformReplayBuffer(
    drivers.SPEC, 2
  ),
  'subclass': lambda: Subclass(drivers.SPEC, 2),
  'py': lambda: py_uniform_replay_buffer.PyUniformReplayBuffer(
    drivers.ARRAY_SPEC, 1000
  ),
  'episodic': lambda: episodic_replay_buffer.EpisodicReplayBuffer(
    drivers.SPEC, completed_only=True
  ),
  'recorder': Recorder,
}


def stored(target):
  """Reads a target's episodes with TF-Agents' own methods."""
  if isinstance(target, Recorder):
    block = tf.nest.map_structure(lambda *x: np.stack(x, 1), *target.frames)
    rows = [reference.rows(data.cut(block, row)) for row in range(2)]
  else:
    rows = buffers.rows_of(target)
    if isinstance(target, py_uniform_replay_buffer.PyUniformReplayBuffer):
      rows = [rows[0][: target.size]]
  episodes = []
  for row in rows:
    ends = [
      i + 1 for i, f in enumerate(row) if f['step_type'] == reference.LAST
    ]
    episodes += [
      row[i:j] for i, j in itertools.pairwise([0, *ends]) if j > i + 1
    ]
    assert ends[-1] == len(row)
  return episodes


def expected(rows):
  return [
    episode
    for row in rows
    for episode in reference.hindsight(
      drivers.TASK, *reference.split(row), reference.every_state(drivers.TASK)
    )
  ]


def pairs(episodes):
  return [pair for e in episodes for pair in itertools.pairwise(e)]


def key(frames):
  return [float(x) for x in tf.nest.flatten(frames)]


def feed(observer, episodes, which=slice(None)):
  for t in range(episodes.num_frames)[which]:
    observer(trajectory.Trajectory(*data.cut(episodes.frames, t)))


def states(buffer):
  return [e.observation[:, 0].tolist() for e in relabel.read_episodes(buffer)]


class TableTest(parameterized.TestCase):
  @parameterized.parameters(itertools.product(drivers.NAMES, TARGETS))
  def test_agrees_with_loop(self, driver, name):
    target = TARGETS[name]()
    observer = relabel.RelabelObserver(target, EVERY_STATE)
    with data.caught() as warned:
      rows = drivers.run(driver, observer)
      if name != 'recorder':
        self.assertNotEmpty(relabel.read_episodes(target))
      observer.close()
    self.assertEmpty(warned)
    self.assertCountEqual(map(key, stored(target)), map(key, expected(rows)))

  @parameterized.parameters(*drivers.NAMES)
  def test_reverb(self, driver):
    with reverb_tables.server(self) as address:
      right = map(key, pairs(expected(reverb_tables.collect(address, driver))))
      items = reverb_tables.drain(address, drivers.SPEC, 2)
    self.assertCountEqual([key(reference.rows(item)) for item in items], right)

  def test_two_collector_processes(self):
    with (
      reverb_tables.server(self) as address,
      multiprocessing.get_context('spawn').Pool(2) as pool,
    ):
      jobs = [(address, 'py'), (address, 'py_batched')]
      first, second = pool.starmap(reverb_tables.collect, jobs, chunksize=1)
      items = reverb_tables.drain(address, drivers.SPEC, 2)
    self.assertCountEqual(
      [key(reference.rows(item)) for item in items],
      [key(pair) for pair in pairs(expected(first + second))],
    )

  @parameterized.parameters('py', 'step_graph')
  def test_unsafe_labels(self, driver):
    target = TARGETS['uniform']()
    observer = relabel.UnsafeLabelObserver(target, mode='linear', horizon=2)
    rows = drivers.run(driver, observer, runs=12)
    observer.close()
    right = [e for row in rows for e in reference.split(row)[0]]
    crashes = [e for e in right if e[-1]['observation']['task_agn_rew']]
    self.assertNotEmpty(crashes)
    for episode in crashes:
      episode[-2]['observation']['task_agn_rew'] = 0.5
    self.assertCountEqual(map(key, stored(target)), map(key, right))

  def test_graph_with_one_thread_does_not_deadlock(self):
    script = (
      'import relabel, tensorflow as tf\n'
      'tf.config.threading.set_inter_op_parallelism_threads(1)\n'
      'from relabel.testing import buffers, drivers\n'
      'from relabel.replay import specs\n'
      'buffer = buffers.uniform(specs.empty_frames(drivers.SPEC))\n'
      "drivers.run('step_graph', relabel.RelabelObserver(buffer))\n"
      'batches = iter(relabel.as_dataset(buffer, 4))\n'
      'step = tf.function(lambda: (next(batches), buffer.num_frames()))\n'
      'print(step()[0][0].reward.shape)\n'
    )
    root = pathlib.Path(relabel.__file__).parents[1]
    result = subprocess.run(
      [sys.executable, '-c', script], cwd=root, capture_output=True, timeout=200
    )
    self.assertIn(b'(4, 2)', result.stdout, result.stderr)


class ObserverTest(absltest.TestCase):
  def setUp(self):
    self.buffer = buffers.uniform(LIKE)

  def test_equals_apply_with_the_same_seed(self):
    episodes = data.lines(range(9), range(10, 15), range(20, 27))
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.AnyEpisode(2))
    observer = relabel.RelabelObserver(self.buffer, hindsight, seed=4)
    observer.add(episodes[0])
    feed(observer, episodes[1:])
    reference.assert_same(
      reference.unpack(relabel.read_episodes(self.buffer)),
      reference.unpack(relabel.apply(hindsight, episodes, seed=4)),
    )

  def test_long_episodes_are_cut_and_lose_no_step(self):
    observer = relabel.RelabelObserver(self.buffer, max_episode_steps=2)
    feed(observer, data.lines(range(4), range(10, 15), [20, 21], discount=0))
    self.assertEqual(
      states(self.buffer),
      [[0, 1, 2], [2, 3], [10, 11, 12], [12, 13, 14], [20, 21]],
    )
    result = relabel.read_episodes(self.buffer)
    last = result.discount[result.boundaries - 1]
    self.assertEqual(last.tolist(), [1, 0, 1, 0, 0])

  def test_open_episode_is_bounded_by_default(self):
    image = np.zeros(collector._MAX_BYTES // 100, np.uint8)
    frame = data.cut(data.line([0, 1, 2]).frames, 1)._replace(observation=image)
    gatherer = collector.Collector(None, None)
    gatherer.observe(frame, tf.nest.flatten(frame))
    self.assertLess(gatherer._limit, 100)

  def test_queues_persist_so_rows_need_no_padding(self):
    buffer = buffers.uniform(LIKE, 2)
    observer = relabel.RelabelObserver(buffer)
    with data.caught() as warned:
      for episode in data.lines([0, 1, 2], [10, 11], [20, 21, 22], [30, 31]):
        observer.add(episode)
    self.assertEmpty(warned + list(relabel.read_episodes(buffer).fragments))
    self.assertEqual(buffer.num_frames(), 10)

  def test_graph_closes_a_row_that_another_writer_left_open(self):
    buffers.fill(self.buffer, data.cut(data.line([0, 1, 2, 3]).frames, [0, 1]))
    with data.caught() as warned:
      observer = relabel.RelabelObserver(self.buffer)
      feed(tf.function(observer, autograph=False), data.line([10, 11]))
    self.assertRegex(warned[0], 'middle of an episode')
    self.assertEqual(states(self.buffer), [[0, 1], [10, 11]])
    self.assertEmpty(relabel.read_episodes(self.buffer).fragments)

  def test_failed_episode_is_kept_and_holds_up_no_other(self):
    broken = True

    def reward(obs):
      if broken and obs[0] < 5:
        raise KeyError('broken')
      return 0

    rescore = relabel.Rescore(relabel.ObservationReward(reward))
    observer = relabel.RelabelObserver(self.buffer, rescore)
    with self.assertRaises(KeyError):
      feed(observer, data.line([0, 1]))
    feed(observer, data.line([10, 11]))
    observer.flush()
    self.assertEqual(states(self.buffer), [[10, 11]])
    broken = False
    observer.flush()
    self.assertEqual(states(self.buffer), [[10, 11], [0, 1]])
    self.assertEqual(observer.summary().episodes_in, 2)

  def test_failed_episode_can_be_taken_away(self):
    observer = relabel.RelabelObserver(self.buffer, relabel.Rescore(data.MATCH))
    with self.assertRaisesRegex(relabel.InputError, 'layout'):
      feed(observer, data.line([0, 1]))
    (episode,) = observer.take_unwritten()
    self.assertEqual(episode.observation[:, 0].tolist(), [0, 1])
    observer.close()

  def test_add_batch_left_beside_the_observer_warns(self):
    observer = relabel.RelabelObserver(self.buffer)
    with data.caught() as warned:
      for episode in data.lines([0, 1], [2, 3], [4, 5]):
        buffers.fill(self.buffer, episode.frames)
        feed(observer, episode)
    self.assertLen(warned, 1)
    self.assertIn('takes the place of add_batch', warned[0])

  def test_casts_like_add_batch_but_never_truncates(self):
    episode = data.line([0, 1])
    wide = episode.replace(observation=episode.observation.astype(np.float64))
    feed(relabel.RelabelObserver(self.buffer), wide)
    self.assertEqual(states(self.buffer), [[0, 1]])
    with self.assertRaisesRegex(relabel.InputError, 'action is float64'):
      feed(
        relabel.RelabelObserver(self.buffer), episode.replace(action=np.ones(2))
      )

  def test_frames_are_copied(self):
    observer, episode = (
      relabel.RelabelObserver(self.buffer),
      data.line([0, 1, 2]),
    )
    for t in range(3):
      observation = episode.observation[t].copy()
      observer(data.cut(episode.frames, t)._replace(observation=observation))
      observation[:] = -1
    self.assertEqual(states(self.buffer), [[0, 1, 2]])

  def test_other_batch_size_needs_a_reset(self):
    observer = relabel.RelabelObserver(self.buffer)
    frames = data.line([0, 1, 2]).frames
    feed(observer, data.line([0, 1, 2]), slice(2))
    with self.assertRaisesRegex(relabel.InputError, r'reset\(\)'):
      observer(data.cut(frames, [0, 0]))
    observer.reset()
    observer(data.cut(frames, [0, 0]))
    self.assertEqual(states(self.buffer), [[0, 1]])

  def test_tensorboard(self):
    folder = self.create_tempdir().full_path
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())
    observer = relabel.RelabelObserver(self.buffer, hindsight)
    with tf.summary.create_file_writer(folder).as_default():
      for step, goal in enumerate((9, 1)):
        feed(observer, data.line([0, 1], goal, discount=0))
        observer.tf_summaries(step)
    (path,) = pathlib.Path(folder).iterdir()
    found = {}
    for event in tf.compat.v1.train.summary_iterator(str(path)):
      for value in event.summary.value:
        found.setdefault(value.tag, []).append(tf.make_ndarray(value.tensor))
    self.assertEqual(
      found,
      {
        'Relabel/episodes': [1, 2],
        'Relabel/copies': [1, 2],
        'Relabel/success_before': [0, 1],
        'Relabel/success_after': [0.5, 1],
      },
    )


class TaskBufferTest(absltest.TestCase):
  def test_one_episode_fills_every_task(self):
    buffer = relabel.multitask.TaskBuffer(100)
    presets = relabel.multitask.PresetTasks(data.LINE, data.MATCH, [[1], [7]])
    observer = relabel.RelabelObserver(buffer, presets)
    feed(tf.function(observer, autograph=False), data.line([0, 1, 2]))
    self.assertEqual(buffer.num_steps(), {0: 1, 1: 2})


class CheckpointTest(absltest.TestCase):
  EPISODES = data.lines(range(6), range(10, 14), range(20, 27), range(30, 33))

  def make(self, seed):
    buffer = buffers.uniform(LIKE, 3)
    chain = relabel.Chain(
      relabel.TimeLimits(9),
      relabel.Hindsight(data.LINE, data.MATCH, relabel.AnyEpisode(1)),
    )
    return buffer, relabel.RelabelObserver(buffer, chain, seed=seed)

  def test_restored_run_equals_an_unbroken_one(self):
    folder = self.create_tempdir().full_path
    buffer, observer = self.make(seed=1)
    feed(observer, self.EPISODES, slice(13))
    common.Checkpointer(folder, buffer=buffer, observer=observer).save(0)
    new_buffer, new_observer = self.make(seed=None)
    common.Checkpointer(folder, buffer=new_buffer, observer=new_observer)
    with data.caught() as warned:
      for each in (observer, new_observer):
        feed(each, self.EPISODES, slice(13, None))
        each.close()
    self.assertEmpty(warned)
    self.assertEqual(new_observer.summary(), observer.summary())
    reference.assert_same(buffers.rows_of(new_buffer), buffers.rows_of(buffer))

  def test_adds_no_variable_that_a_v1_saver_would_look_for(self):
    with tf.Graph().as_default():
      buffer = buffers.uniform(LIKE)
      count = len(tf.compat.v1.global_variables())
      relabel.RelabelObserver(buffer)
      self.assertLen(tf.compat.v1.global_variables(), count)

  def test_restart_never_merges_episodes(self):
    buffer = buffers.uniform(LIKE)
    before, after = [relabel.RelabelObserver(buffer) for _ in range(2)]
    feed(before, data.line([0, 1, 2, 3]), slice(2))
    after.deserialize(before.serialize())
    feed(after, data.line([10, 11]))
    self.assertEqual(states(buffer), [[0, 1], [10, 11]])
    self.assertEqual(after.summary().fragments, {'cut_short': 1, 'reset': 1})

  def test_version_1_still_restores(self):
    buffer, observer = self.make(seed=1)
    feed(observer, self.EPISODES, slice(13))
    copy = buffers.uniform(LIKE, 3)
    for new, old in zip(copy.variables(), buffer.variables(), strict=True):
      new.assign(old)
    restored = relabel.RelabelObserver(copy, observer._runner._transform)
    restored.deserialize(CHECKPOINT.read_bytes())
    for each in (observer, restored):
      feed(each, self.EPISODES, slice(13, None))
      each.close()
    reference.assert_same(buffers.rows_of(copy), buffers.rows_of(buffer))


class Version2Test(absltest.TestCase):
  def test_still_restores(self):
    # [0, 1] failed its transform; [10, 11, 12] was open, then interrupted.
    buffer = buffers.uniform(LIKE)
    observer = relabel.RelabelObserver(buffer)
    observer.deserialize(CHECKPOINT.with_name('observer_v2.npz').read_bytes())
    feed(observer, data.line(range(10, 17)), slice(4, None))
    observer.close()
    self.assertEqual(states(buffer), [[10, 11, 12], [14, 15, 16], [0, 1]])


class OtherBuffersTest(absltest.TestCase):
  def test_py_buffer_state_equals_that_after_add_batch(self):
    spec = tensor_spec.to_array_spec(buffers.spec_of(LIKE))
    ours, theirs = [
      py_uniform_replay_buffer.PyUniformReplayBuffer(spec, 7) for _ in range(2)
    ]
    for size in (3, 3, 9, None, 5, 4):
      if size is None:
        ours.clear()
        theirs.clear()
        continue
      episode = data.line(range(size))
      with data.caught():
        relabel.add_episodes(ours, episode)
      buffers.fill(theirs, episode.frames)
      reference.assert_same(buffers.rows_of(ours), buffers.rows_of(theirs))
      for name in ('size', 'cur_id', 'item_count'):
        self.assertEqual(*[getattr(b._np_state, name) for b in (ours, theirs)])
    self.assertEqual(states(theirs), [[2, 3, 4], [0, 1, 2, 3]])

  def test_episodic_source_with_last_step(self):
    bare = episodic_replay_buffer.EpisodicReplayBuffer(buffers.spec_of(LIKE), 3)
    buffer = episodic_replay_buffer.StatefulEpisodicReplayBuffer(bare, 2)
    rows = data.lines([0, 1], [2, 3], [4, 5]), data.line(range(10, 20))
    for t in range(5):
      pair = tf.nest.map_structure(
        lambda *x, t=t: tf.stack([row[t] for row in x]),
        *[r.frames for r in rows],
      )
      if t == 4:
        self.assertEqual(states(bare), [[0, 1], [10, 11, 12, 13], [2, 3]])
      buffer.add_batch(trajectory.Trajectory(*pair))
    last_step = time_step.TimeStep(
      np.int32([2, 1]), (), (), np.float32([[5, 99], [15, 99]])
    )
    result = relabel.read_episodes(buffer, last_step=last_step)
    self.assertEqual(
      [e.observation[:, 0].tolist() for e in result],
      [[2, 3], [4, 5], [10, 11, 12, 13, 14, 15]],
    )

  def test_reverb_windows_are_padded_for_n_steps(self):
    spec = buffers.spec_of(LIKE)
    with reverb_tables.server(self) as address:
      buffer = reverb_tables.buffer(address, spec, 4)
      with self.assertRaisesRegex(relabel.InputError, 'gamma'):
        relabel.add_episodes(buffer, data.line([0, 1]))
      target = relabel.ReverbTarget(buffer, gamma=0.5)
      relabel.add_episodes(target, data.lines([0, 1], range(10, 14)))
      items = reverb_tables.drain(address, spec, 4)
    self.assertEqual(
      [(x.observation[:, 0].tolist(), x.discount.tolist()) for x in items],
      [
        ([0, 1, 1, 1], [1, 2, 2, 2]),
        ([10, 11, 12, 13], [1, 1, 1, 2]),
        ([11, 12, 13, 13], [1, 1, 2, 2]),
        ([12, 13, 13, 13], [1, 2, 2, 2]),
      ],
    )

  def test_reverb_whole_episodes(self):
    spec, episodes = buffers.spec_of(LIKE), data.lines([0, 1], range(10, 14))
    with reverb_tables.server(self) as address:
      relabel.add_episodes(reverb_tables.buffer(address, spec, None), episodes)
      items = reverb_tables.drain(address, spec, None)
    reference.assert_same(
      [reference.rows(item) for item in items], reference.unpack(episodes)
    )


if __name__ == '__main__':
  absltest.main()
