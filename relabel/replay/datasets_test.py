"""Tests of `as_dataset` against plain loops, and of its n-step targets."""

import collections
import contextlib
import itertools
import tempfile
import threading
from concurrent import futures
from unittest import mock

import hypothesis
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from scipy import stats
from tensorflow.python.ops import gen_resource_variable_ops
from tf_agents.replay_buffers import py_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory

import relabel
from relabel.episodes import nest
from relabel.replay import internals
from relabel.testing import buffers, data, reference

LIKE = data.line([0, 1]).frames


def py_buffer(like, length):
  spec = tensor_spec.to_array_spec(buffers.spec_of(like))
  return py_uniform_replay_buffer.PyUniformReplayBuffer(spec, length)


def draw(buffer, count, num_steps=2, **options):
  dataset = relabel.as_dataset(buffer, count, num_steps, seed=0, **options)
  return tf.nest.map_structure(np.asarray, next(iter(dataset)))


class DatasetTest(parameterized.TestCase):
  @data.examples(25)
  @hypothesis.given(
    st.integers(0, 999),
    st.sampled_from(data.World.KINDS),
    st.integers(0, 2),
    st.integers(2, 4),
    st.sampled_from([8, 30]),
  )
  def test_agrees_with_loop(self, seed, kind, rows, num_steps, length):
    world = data.World(seed, kind)
    streams = [
      world.stream(world.rng.integers(1, 6, 13), damage=0.3)[:13]
      for _ in range(rows or 1)
    ]
    columns = [data.stack(stream) for stream in streams]
    make = buffers.uniform(columns[0], rows, length) if rows else None
    buffer = buffers.fill(make or py_buffer(columns[0], length), *columns)
    right = {}
    for stream in streams:
      for episode in reference.split(stream[-length:])[0]:
        for t in range(len(episode) - 1):
          window, mask = reference.window(episode, t, num_steps, 0.5)
          right[window[0]['action']['move'].tobytes()] = window, mask

    windows, info = draw(buffer, 400, num_steps, gamma=0.5)
    ids, first = np.unique(info.ids, return_index=True)
    self.assertLen(ids, len(right))
    np.testing.assert_allclose(info.probabilities, 1 / len(right))
    for i in first:
      found = reference.rows(data.cut(windows, i))
      window, mask = right[found[0]['action']['move'].tobytes()]
      self.assertEqual(info.mask[i].tolist(), mask)
      # A fragment's first frame keeps its type. A window also can't know of a
      # cut after its last frame, of which only the observation is used.
      found[0]['step_type'] = window[0]['step_type']
      if all(mask) and found[-1]['step_type'] != window[-1]['step_type']:
        found[-1] = {**window[-1], 'observation': found[-1]['observation']}
        found[-2]['next_step_type'] = reference.LAST
      if all(mask) and found[-1]['next_step_type'] == reference.MID:
        found[-1]['next_step_type'] = window[-1]['next_step_type']
      reference.assert_same(found, window)

  @parameterized.parameters((0, 1), (1, 10))
  def test_n_step_target_stops_at_the_end(self, discount, target):
    episodes = relabel.Episodes.concatenate(
      [data.line([0, 1], discount=discount), data.line([10, 11, 12])]
    ).replace(reward=np.float32([1, 0, 100, 100, 0]))
    buffer = buffers.uniform(LIKE)
    relabel.add_episodes(buffer, episodes)
    windows, _ = next(
      iter(relabel.as_dataset(buffer, 50, 4, gamma=0.9, seed=0))
    )
    first, _, last = trajectory.to_n_step_transition(windows, 0.9)
    ours = first.observation[:, 0] == 0
    self.assertEqual(set(last.observation[ours][:, 0].numpy()), {1})
    targets = (last.reward + 0.9 * last.discount * 10)[ours]
    np.testing.assert_allclose(targets, target, rtol=1e-6)

  def test_steps_are_equally_likely_in_a_large_buffer(self):
    episodes = data.lines([0, 1], range(10, 19), [20, 21, 22])
    buffer = buffers.uniform(LIKE, 2, 30_000)
    relabel.add_episodes(buffer, episodes[np.arange(9000) % 3])
    windows, info = draw(buffer, 5000)
    counts = collections.Counter(windows.observation[:, 0, 0])
    self.assertCountEqual(counts, [0, *range(10, 18), 20, 21])
    self.assertGreater(stats.chisquare(list(counts.values())).pvalue, 1e-3)
    np.testing.assert_allclose(info.probabilities, 1 / 33_000, rtol=0.03)

  def test_follows_the_buffer_and_says_when_it_is_empty(self):
    buffer = buffers.uniform(LIKE)
    batches = iter(relabel.as_dataset(buffer, 8))
    buffers.fill(buffer, data.cut(data.line([0, 1, 2]).frames, [0]))
    with self.assertRaisesRegex(relabel.InputError, 'Collect a whole episode'):
      next(batches)
    for first in (10, 20):
      buffer.clear()
      relabel.add_episodes(buffer, data.line([first, first + 1]))
      self.assertEqual(
        set(next(batches)[0].observation[:, 0, 0].numpy()), {first}
      )

  @parameterized.parameters('bulk', 'add_batch', 'graph', 'observer', 'restore')
  def test_serves_nothing_stale_though_the_cursor_is_the_same(self, way):
    buffer, other = buffers.uniform(LIKE), buffers.uniform(LIKE)
    observer = relabel.RelabelObserver(buffer)

    @tf.function
    def in_graph(frame):
      (observer if way == 'observer' else buffer.add_batch)(frame)

    batches = iter(relabel.as_dataset(buffer, 8, seed=0))
    for first, used in ((10, 5), (20, 2), (30, 9), (40, 1)):
      episode = data.line([first, first + 1])
      if way == 'restore':
        other.clear()
        relabel.add_episodes(other, episode)
        with tempfile.TemporaryDirectory() as folder:
          path = tf.train.Checkpoint(buffer=other).write(f'{folder}/saved')
          tf.train.Checkpoint(buffer=buffer).read(path).assert_consumed()
      elif way == 'bulk':
        buffer.clear()
        relabel.add_episodes(buffer, episode)
      else:
        buffer.clear()
        for t in range(2):
          frame = data.cut(episode.to_trajectory(), [t])
          frame = tf.nest.map_structure(tf.constant, frame)
          (buffer.add_batch if way == 'add_batch' else in_graph)(frame)
      for _ in range(used):
        states = next(batches)[0].observation[:, 0, 0].numpy()
        self.assertEqual(set(states), {first})

  def test_leaves_out_a_frame_that_add_batch_is_still_writing(self):
    buffer = buffers.uniform(LIKE)
    batches = iter(relabel.as_dataset(buffer, 64, seed=0))
    relabel.add_episodes(buffer, data.line(range(50, 60)))
    buffer.clear()
    scatter = gen_resource_variable_ops.resource_scatter_update
    frames = data.line([10, 11, 12]).frames
    buffers.fill(buffer, data.cut(frames, [0, 1]))

    def pairs():
      return set(map(tuple, next(batches)[0].observation[..., 0].numpy()))

    during = []

    def read_first(*args, **kwargs):
      during.append(pairs())
      return scatter(*args, **kwargs)

    with mock.patch.object(
      gen_resource_variable_ops, scatter.__name__, read_first
    ):
      buffers.fill(buffer, data.cut(frames, [2]))
    self.assertEqual(during, [{(10, 11)}] * 7)
    self.assertEqual(pairs(), {(10, 11), (11, 12)})

  @parameterized.product(
    way=('py', 'py_bulk', 'bulk', 'add_batch', 'graph', 'earlier_graph'),
    clear=(True, False),
  )
  def test_no_false_move_beside_another_thread(self, way, clear):
    buffer = py_buffer(LIKE, 9) if 'py' in way else buffers.uniform(LIKE, 1, 9)

    def add(frame):
      buffer.add_batch(frame)

    add = tf.function(add) if 'graph' in way else add
    if way == 'earlier_graph':
      add(data.cut(data.line([0, 1]).to_trajectory(), [1]))
    batches = iter(relabel.as_dataset(buffer, 64))
    stop = threading.Event()

    def write():
      for first in itertools.count(100, 100):
        episode = data.line(range(first, first + 4 + first % 3))
        if clear:
          buffer.clear()
        if 'bulk' in way:
          relabel.add_episodes(buffer, episode)
        else:
          for t in range(episode.num_frames):
            add(data.cut(episode.to_trajectory(), [t]))
        if stop.wait(1e-3):
          return

    with futures.ThreadPoolExecutor() as pool:
      writer, episodes = pool.submit(write), set()
      try:
        while len(episodes) < 15 and not writer.done():
          with contextlib.suppress(relabel.InputError):  # It was just cleared.
            windows = next(batches)[0]
            state = windows.observation[..., 0].numpy()
            np.testing.assert_array_equal(state[:, 1], state[:, 0] + 1)
            np.testing.assert_array_equal(
              windows.action[:, 0], state[:, 0] % 100
            )
            episodes.update(state[:, 0] // 100)
      finally:
        stop.set()
      writer.result()

  def test_a_tf_buffer_is_read_with_no_python_callback(self):
    buffer = buffers.uniform(LIKE)
    relabel.RelabelObserver(
      buffer, relabel.Hindsight(data.LINE, data.MATCH, relabel.Future(1))
    )
    for dataset in (relabel.as_dataset(buffer, 8), buffer.as_dataset(8, 2)):
      graph = dataset._as_serialized_graph(
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
      ).numpy()
      self.assertIn(b'ResourceGather', graph)
      self.assertNotIn(b'PyFunc', graph)

  def test_rare_steps_are_found_in_a_large_buffer(self):
    buffer = buffers.uniform(LIKE, 1, 20_000)
    frames = data.line([10, 11, 12]).frames
    stream = data.cut(frames, np.r_[0:3, [2] * 19_997][None])
    internals.ring(buffer).write(nest.flatten(stream), 20_000)
    windows, info = draw(buffer, 64)
    self.assertEqual(set(windows.observation[:, 0, 0]), {10, 11})
    np.testing.assert_array_equal(info.probabilities, 0.5)

  @parameterized.parameters(True, False)
  def test_no_torn_window_beside_a_writer(self, is_tf):
    buffer = buffers.uniform(LIKE, 1, 400) if is_tf else py_buffer(LIKE, 400)
    observer = relabel.RelabelObserver(buffer)
    observer.add(data.line(range(100, 107)))

    def write():
      for first in range(200, 30_000, 100):
        observer.add(data.line(range(first, first + 7)))

    batches = iter(relabel.as_dataset(buffer, 64))
    writer = threading.Thread(target=write)
    writer.start()
    for windows, _ in batches:
      state, action = (
        windows.observation[..., 0].numpy(),
        windows.action.numpy(),
      )
      np.testing.assert_array_equal(state[:, 1], state[:, 0] + 1)
      np.testing.assert_array_equal(action[:, 0], state[:, 0] % 100)
      if not writer.is_alive():
        break

  def test_every_way_to_iterate_gives_the_same_fresh_batches(self):
    buffer = buffers.uniform(LIKE)
    relabel.add_episodes(buffer, data.line(range(50)))

    def ids(prepare, get):
      batches = prepare(relabel.as_dataset(buffer, 8, seed=0))
      return [np.asarray(get(batches)[1].ids).tolist() for _ in range(3)]

    expected = ids(iter, next)
    self.assertNotEqual(expected[0], expected[1])
    for prepare, get in [
      (lambda dataset: iter(dataset.prefetch(2)), next),
      (lambda dataset: dataset.as_numpy_iterator(), next),
      (iter, lambda batches: batches.get_next()),
      (iter, tf.function(lambda batches: next(batches))),
    ]:
      self.assertEqual(ids(prepare, get), expected)
    batches = iter(relabel.as_dataset(buffer, 8, seed=0))
    captured = tf.function(lambda: next(batches))
    self.assertEqual(ids(iter, lambda _: captured()), expected)

  def test_bad_arguments(self):
    for pattern, arguments in {
      'gamma': (buffers.uniform(LIKE), 4, 3),
      'num_steps': (buffers.uniform(LIKE), 4, 0),
      "Can't sample a list": ([], 4),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        relabel.as_dataset(*arguments)


if __name__ == '__main__':
  absltest.main()
