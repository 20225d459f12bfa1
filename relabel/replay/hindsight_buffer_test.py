"""Tests of `HindsightReplayBuffer` as a TF-Agents buffer."""

import pathlib
import threading

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.trajectories import trajectory
from tf_agents.utils import common

import relabel
from relabel.testing import (
  buffers,
  data,
  drivers,
  interrupts,
  reference,
  reverb_tables,
)

SPEC = buffers.spec_of(data.line([0, 1]).frames)
FUTURE = relabel.Hindsight(data.LINE, data.MATCH, relabel.Future())
WALK = relabel.Hindsight(drivers.LAYOUT, data.MATCH, relabel.Future())
CHECKPOINT = (
  pathlib.Path(__file__).parents[2] / 'testdata/hindsight_buffer_v1.npz'
)


def make(length=100, **options):
  options = {'hindsight': FUTURE, 'seed': 0, **options}
  return relabel.HindsightReplayBuffer(SPEC, 1, length, **options)


def feed(buffer, episodes, which=slice(None)):
  for t in range(episodes.num_frames)[which]:
    buffer.add_batch(trajectory.Trajectory(*data.cut(episodes.frames, [t])))


def states(buffer):
  return [e.observation[:, 0].tolist() for e in relabel.read_episodes(buffer)]


def half_filled():
  """Returns a wrapped ring with priorities and an open episode."""
  buffer = make(8, priority_exponent=1)
  buffer.add_episodes(data.lines([0, 1, 2], [10, 11, 12]))
  feed(buffer, data.lines([20, 21, 22], [30, 31, 32]), slice(5))
  buffer.update_priorities([3, 4, 8, 9], [1, 2, 3, 4])
  return buffer


class HindsightReplayBufferTest(parameterized.TestCase):
  @parameterized.parameters(*drivers.NAMES)
  def test_under_each_driver(self, driver):
    rows = 1 if driver in ('py', 'actor') else 3
    buffer = relabel.HindsightReplayBuffer(
      drivers.SPEC, rows, 99, hindsight=WALK
    )
    expected = []
    for row in drivers.run(driver, buffer.add_batch):
      # An episode is stored once a later frame shows that it is over.
      while row[-1]['step_type'] != reference.LAST:
        if row.pop()['step_type'] == reference.FIRST:
          break
      expected += reference.split(row)[0]
    found = reference.unpack(relabel.read_episodes(buffer))
    self.assertCountEqual(reference.plain(found), reference.plain(expected))
    self.assertEqual(buffer.num_frames(), sum(map(len, expected)))

  def test_long_episodes_from_parallel_environments(self):
    rows = [
      data.lines(range(30), range(100, 160), range(200, 210)),
      data.lines(range(300, 345), range(400, 455)),
    ]
    buffer = relabel.HindsightReplayBuffer(
      SPEC, 2, 200, hindsight=FUTURE, max_episode_steps=50
    )
    block = tf.nest.map_structure(
      lambda *x: np.stack(x), *[r.frames for r in rows]
    )
    for t in range(100):
      buffer.add_batch(data.cut(block, np.s_[:, t]))
    spans = (
      (0, 30),
      (100, 151),
      (150, 160),
      (200, 210),
      (300, 345),
      (400, 451),
      (450, 455),
    )
    self.assertCountEqual(states(buffer), [list(range(*s)) for s in spans])

  def test_shapes(self):
    buffer = make(gamma=0.9)
    relabel.add_episodes(buffer, data.line([0, 1, 2]))
    for arguments, shape in [
      ((5, 3), [5, 3, 2]),
      ((5, 1), [5, 1, 2]),
      ((5,), [5, 2]),
      ((None, 2), [2, 2]),
      ((), [2]),
    ]:
      dataset = buffer.as_dataset(*arguments)
      self.assertEqual(dataset.element_spec[0].observation.shape, shape)
      for frames, _ in (buffer.get_next(*arguments), next(iter(dataset))):
        self.assertEqual(frames.observation.shape, shape)
    frames, _ = buffer.get_next(5, 2, time_stacked=False)
    self.assertEqual([f.reward.shape for f in frames], [[5], [5]])
    frames, info = buffer.sample(4, 3)
    self.assertIsInstance(frames, trajectory.Trajectory)
    self.assertEqual((frames.reward.shape, info.mask.shape), ((4, 3), (4, 2)))
    frames, _ = next(iter(relabel.as_dataset(buffer, 7)))
    self.assertEqual(frames.reward.shape, [7, 2])
    self.assertEqual(buffer.gather_all().reward.shape, [1, 3])

  def test_n_step_target_after_a_new_termination(self):
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Preset([2]))
    buffer = make(hindsight=hindsight, relabel_probability=1, gamma=0.9)
    buffer.add_episodes(data.line(range(6)))
    first, _, last = trajectory.to_n_step_transition(
      buffer.get_next(99, 4)[0], 0.9
    )
    targets = (last.reward + 0.9 * last.discount * 10).numpy()
    right = np.array([-1, 0, -2.71 + 7.29, -1.9 + 8.1, -1 + 9])
    starts = first.observation[:, 0].numpy().astype(int)
    np.testing.assert_allclose(targets, right[starts], rtol=1e-5)

  def test_in_a_graph(self):
    buffer = make(priority_exponent=1)
    buffer.add_episodes(data.line([0, 1, 2]))

    @common.function
    def step():
      frames, info = buffer.get_next(50, 2)
      buffer.update_priorities(info.ids, frames.observation[:, 0, 0])
      return buffer.num_frames()

    self.assertEqual(step(), 3)
    self.assertEqual(set(buffer.sample(20)[0].observation[:, 0, 0]), {1})
    common.function(buffer.clear)()
    self.assertEqual(buffer.num_frames(), 0)

  def test_errors(self):
    buffer = make(3)
    feed(buffer, data.line([0, 1, 2]), slice(1))
    for pattern, call in {
      'Collect a whole episode': lambda: buffer.sample(1),
      'gamma': lambda: buffer.as_dataset(1, 3),
      'max_episode_steps': lambda: feed(buffer, data.line(range(4))),
      'batch_size 1': lambda: make().add_batch(data.line([0, 1]).frames),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        call()
    feed(buffer, data.line([5, 6]))
    self.assertEqual(states(buffer), [[5, 6]])

  def test_one_thread_adds_while_another_samples(self):
    buffer = make(30, relabel_probability=1)
    feed(buffer, data.line(range(100, 107)))
    episodes = [data.line(range(s, s + 7)) for s in range(200, 50_000, 100)]
    writer = threading.Thread(
      target=lambda: [feed(buffer, e) for e in episodes]
    )
    writer.start()
    while writer.is_alive():
      observation = buffer.sample(64)[0].observation
      state, goal = observation[:, 0].T
      np.testing.assert_array_equal(observation[:, 1, 0], state + 1)
      self.assertContainsSubset(goal - state, range(1, 7))
    self.assertEqual(states(buffer)[-1][0], 49_900)

  def test_observer_brings_raw_unsafe_labels(self):
    hindsight = relabel.Hindsight(
      data.LINE, data.MATCH, relabel.Final(), unsafe_key=1
    )
    line = data.line([0, 1, 2, 3], discount=0)
    line = line.replace(
      observation=np.insert(line.observation, 1, [0, 0, 0, 1], 1)
    )
    buffer = relabel.HindsightReplayBuffer(
      buffers.spec_of(line.frames),
      1,
      9,
      hindsight=hindsight,
      relabel_probability=1,
    )
    relabel.UnsafeLabelObserver(buffer, key=1, horizon=3).add(line)
    self.assertEqual(set(buffer.sample(9)[0].observation[:, 0, 2]), {2})

  def test_checkpoint(self):
    folder = self.create_tempdir().full_path
    buffer, restored = half_filled(), make(8, priority_exponent=1, seed=5)
    common.Checkpointer(folder, buffer=buffer).save(0)
    common.Checkpointer(folder, buffer=restored)
    for each in (buffer, restored):
      feed(each, data.line([30, 31, 32]), slice(2, 3))
    self.assertEqual(states(restored), [[20, 21, 22], [30, 31, 32]])
    np.testing.assert_equal(restored.sample(50), buffer.sample(50))
    with self.assertRaisesRegex(relabel.InputError, 'priority_exponent 1'):
      common.Checkpointer(folder, buffer=make(8, priority_exponent=0.5))

  def test_a_refused_episode_is_set_aside(self):
    buffer = make(3)
    with self.assertRaisesRegex(relabel.InputError, '4 frames'):
      feed(buffer, data.line([0, 1, 2, 3]))
    feed(buffer, data.line([5, 6]))
    self.assertEqual(states(buffer), [[5, 6]])
    (refused,) = buffer.take_unwritten()
    self.assertEqual(refused.observation[:, 0].tolist(), [0, 1, 2, 3])
    self.assertEmpty(buffer.take_unwritten())

  @parameterized.parameters('add', 'restore', 'clear')
  def test_interrupts_leave_true_moves(self, name):
    saved = CHECKPOINT.read_bytes()
    act = {
      'add': lambda buffer: feed(buffer, data.line([30, 31, 32]), slice(2, 3)),
      'restore': lambda buffer: buffer._state.deserialize(saved),
      'clear': lambda buffer: buffer.clear(),
    }[name]
    within = ('relabel/replay/',)
    for place, buffer in interrupts.at_each_line(half_filled, act, within, 1):
      feed(buffer, data.line([40, 41, 42]))
      self.assertEqual(states(buffer)[-1], [40, 41, 42], place)
      for each in states(buffer):
        self.assertEqual(set(np.diff(each)), {1}, place)

  def test_version_1_still_restores(self):
    buffer = make(8, priority_exponent=1)
    buffer._state.deserialize(CHECKPOINT.read_bytes())
    self.assertEqual(states(buffer), [[10, 11, 12], [20, 21, 22]])
    _, info = buffer.sample(200)
    probabilities = dict(
      zip(info.ids, np.round(10 * info.probabilities), strict=True)
    )
    self.assertEqual(probabilities, {3: 1, 4: 2, 8: 3, 9: 4})
    feed(buffer, data.line([30, 31, 32]), slice(2, 3))
    self.assertEqual(states(buffer)[-1], [30, 31, 32])

  def test_drains_a_reverb_queue(self):
    buffer = relabel.HindsightReplayBuffer(drivers.SPEC, 1, 999, hindsight=WALK)
    with reverb_tables.server(self) as address:
      queue = reverb_tables.buffer(address, drivers.SPEC, None)
      self.assertEqual(buffer.drain(queue), 0)
      rows = [
        row
        for driver in ('py', 'py_batched')
        for row in reverb_tables.collect(address, driver, None, False)
      ]
      expected = [e for row in rows for e in reference.split(row)[0]]
      self.assertEqual(buffer.drain(queue), len(expected))
      self.assertEqual(queue.num_frames(), 0)
    found = reference.unpack(relabel.read_episodes(buffer))
    self.assertCountEqual(reference.plain(found), reference.plain(expected))


if __name__ == '__main__':
  absltest.main()
