import collections
import concurrent.futures
import itertools
import pathlib
import subprocess
import sys

import hypothesis
import numpy as np
import tree
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from scipy import stats

import relabel
from relabel import multitask
from relabel.testing import data, reference

ROOT = pathlib.Path(__file__).parents[2]
SPARSE = relabel.SparseReward(0)


def walk(first, steps, **options):
  return data.line(range(first, first + steps + 1), **options)


def ends_in_filler(states):
  frames = data.line(states, goal=states[-1], discount=0).frames
  return relabel.Episodes.from_trajectory(data.cut(frames, np.s_[:-1]))


def checkpointed():
  """Returns the buffer that testdata/task_buffer_v1.npz was saved from."""
  buffer = multitask.TaskBuffer(8, context_capacity=6, seed=0)
  for first in (0, 10, 20):
    buffer.add(walk(first, 3), 0)
  buffer.add(walk(30, 2, discount=0), 5, context=False)
  return buffer


class TaskBufferTest(parameterized.TestCase):
  def assert_shares(self, values, weights):
    counts = collections.Counter(np.asarray(values).tolist())
    self.assertCountEqual(counts, weights)
    expected = np.array(list(weights.values())) / sum(weights.values())
    found = [counts[key] for key in weights]
    self.assertGreater(stats.chisquare(found, expected * sum(found))[1], 1e-4)

  @data.examples(40)
  @hypothesis.given(
    st.sampled_from(data.World.KINDS),
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), min_size=1),
    st.integers(6, 20),
  )
  def test_wrapped_stores_give_the_newest_steps_of_each_task(
    self, kind, adds, capacity
  ):
    world, steps = data.World(0, kind), collections.defaultdict(list)
    buffer = multitask.TaskBuffer(capacity, next_observation=True, seed=0)
    for task, length in adds:
      episodes = world.episodes([length], damage=0)
      buffer.add(episodes, task)
      (frames,) = reference.unpack(episodes)
      steps[task] += [
        [a[key] for key in multitask.Transitions._fields[:4]]
        + [b['observation']]
        for a, b in itertools.pairwise(frames)
      ]
    tasks = list(steps)
    batch, context = buffer.sample(tasks, 8), buffer.sample_context(tasks, 8)
    for row, task in enumerate(tasks):
      stored = steps[task][-buffer.num_steps()[task] :]
      features = [
        np.float32(
          [x for leaf in tree.flatten(s[:3] + s[4:]) for x in np.ravel(leaf)]
        )
        for s in stored
      ]
      for i in range(8):
        step = data.cut(batch, (row, i))
        self.assertIn(reference.plain(step), reference.plain(stored))
        self.assertIn(context[row, i].tolist(), reference.plain(features))

  def test_steps_are_uniform_and_tasks_independent(self):
    buffer = multitask.TaskBuffer(13, seed=0)
    for first, steps in ((0, 5), (10, 4), (20, 1), (30, 3)):
      buffer.add(walk(first, steps), 0)
    expected = dict.fromkeys([10, 11, 12, 13, 20, 30, 31, 32], 1)
    for states in (
      buffer.sample([0, 0], 4000).observation[..., 0],
      buffer.sample_context([0, 0], 4000)[..., 0],
    ):
      pairs = {100 * a + b: 1 for a in expected for b in expected}
      self.assert_shares(100 * states[0] + states[1], pairs)

  def test_sequences_stay_in_one_episode_and_short_ones_are_masked(self):
    buffer = multitask.TaskBuffer(100, seed=0)
    buffer.add([walk(10, 2), walk(20, 3), walk(30, 6)], 0)
    context, mask = buffer.sample_sequence([0] * 2000, 3)
    first = context[:, 0, 0]
    self.assert_shares(
      first, {10: 2, 20: 3, **dict.fromkeys(range(30, 34), 1.5)}
    )
    np.testing.assert_equal(mask[:, 2], first != 10)
    np.testing.assert_equal(mask[:, :2], 1)
    np.testing.assert_equal(context[..., 0], (first[:, None] + range(3)) * mask)
    np.testing.assert_equal(context[mask == 0], 0)

  @parameterized.parameters(3, ([3],), (np.array([3]),), np.int64(3))
  def test_a_single_task_keeps_its_axis(self, tasks):
    buffer = multitask.TaskBuffer(10)
    buffer.add(walk(0, 2), 3)
    self.assertEqual(buffer.sample(tasks).observation.shape, (1, 256, 2))
    self.assertEqual(buffer.sample_context(tasks).shape, (1, 64, 4))
    self.assertEqual(buffer.sample_sequence(tasks, 1)[0].shape, (1, 1, 4))

  def test_contexts_are_filled_and_cleared_apart(self):
    buffer = multitask.TaskBuffer(20)
    both = data.lines([0, 1], [5, 6, 7]).replace(facts={'task': [4, 7]})
    buffer.add(both)
    buffer.add(walk(0, 3), 4, context=False)
    buffer.add(walk(0, 5), 8, replay=False)
    buffer.clear_context(7)
    self.assertEqual(buffer.num_steps(), {4: 4, 7: 2})
    self.assertEqual(buffer.num_steps(context=True), {4: 1, 8: 5})
    with self.assertRaisesRegex(relabel.InputError, 'context .* task 7, 9\\.'):
      buffer.sample_context([4, 9, 7])
    buffer.clear([4])
    with self.assertRaisesRegex(relabel.InputError, 'replay .* task 4\\.'):
      buffer.sample([7, 4])

  @parameterized.parameters((SPARSE, {0, 1}), ('sparse', {0, 1}))
  def test_dense_rewards_never_reach_a_sparse_context(self, reward, expected):
    buffer = multitask.TaskBuffer(
      20, context_reward=reward, layout=data.LINE, seed=0
    )
    for episodes in (walk(0, 3, goal=2), ends_in_filler([5, 6, 7])):
      buffer.add(
        episodes.replace(
          reward=np.full_like(episodes.reward, -0.625),
          extras={'sparse': episodes.reward + 1},
        ),
        0,
      )
    self.assertEqual(set(buffer.sample(0).reward[0]), {-0.625})
    self.assertEqual(set(buffer.sample_context(0)[0, :, 3]), expected)
    self.assertNotIn(-0.625, buffer.sample_sequence([0] * 20, 5)[0])

  def test_copies_cannot_use_the_extras_of_their_original(self):
    episodes = walk(0, 2).replace(extras={'sparse': np.zeros(3)})
    presets = multitask.PresetTasks(data.LINE, data.MATCH, [1, 2])
    buffer = multitask.TaskBuffer(20, context_reward='sparse')
    with self.assertRaisesRegex(relabel.InputError, 'relabeled copies'):
      buffer.add(relabel.apply(presets, episodes))

  @parameterized.parameters((False, {0: 2, 1: 1}), (True, {0: 1}))
  def test_filler_is_never_shown_in_a_context(self, after, expected):
    buffer = multitask.TaskBuffer(20, next_observation=after, seed=0)
    buffer.add(ends_in_filler([5, 6, 7]), 0)
    buffer.add(ends_in_filler([5, 6]), 1)
    self.assertEqual(buffer.num_steps(context=True), expected)
    batch = buffer.sample(0)
    np.testing.assert_equal(batch.discount, batch.observation[..., 0] == 5)

  @parameterized.parameters(
    (walk(0, 1), None, 'has no task'),
    (walk(0, 1), -1, 'task must be'),
    (walk(0, 1).replace(facts={'task': [2]}), 1, 'is 2'),
    (walk(0, 5), 1, "doesn't fit"),
    (walk(0, 1).replace(action=np.zeros(2)), 1, 'action is float64'),
    (walk(0, 1).replace(action=np.array([b'a'] * 2)), 1, 'made of numbers'),
  )
  def test_a_bad_add_stores_nothing(self, episodes, task, message):
    buffer = multitask.TaskBuffer(20, context_capacity=4)
    buffer.add(walk(0, 1), 0)
    before = buffer.num_steps()
    with self.assertRaisesRegex(relabel.InputError, message):
      buffer.add(episodes, task)
    self.assertEqual(buffer.num_steps(), before)

  @parameterized.parameters(([],), ([0.5],), ([[0]],), ('0',), -1)
  def test_bad_tasks(self, tasks):
    with self.assertRaises(relabel.InputError):
      checkpointed().sample(tasks)

  def test_one_thread_adds_while_another_samples(self):
    buffer = multitask.TaskBuffer(16)
    buffer.add(walk(0, 3), 0)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
      adding = pool.submit(
        lambda: [buffer.add(walk(10 * i, 1 + i % 6), 0) for i in range(200)]
      )
      for _ in iter(adding.done, True):
        batch = buffer.sample(0, 64)
        moves = batch.next_observation - batch.observation
        np.testing.assert_equal(moves[..., 0], 1)
      self.assertLen(adding.result(), 200)

  def test_a_restored_buffer_goes_on_alike(self):
    stored = (ROOT / 'testdata/task_buffer_v1.npz').read_bytes()
    for saved in (checkpointed().serialize(), stored):
      buffers = checkpointed(), multitask.TaskBuffer(8, context_capacity=6)
      buffers[1].add(walk(0, 1), 9)
      buffers[1].deserialize(saved)
      for buffer in buffers:
        buffer.add(walk(40, 1), 5)
      np.testing.assert_equal(
        *[
          (b.num_steps(), b.sample([0, 5]), b.sample_context(0))
          for b in buffers
        ]
      )

  def test_dense_contexts_are_not_restored_as_sparse_ones(self):
    buffer = multitask.TaskBuffer(8, context_capacity=6, context_reward=SPARSE)
    buffer.deserialize(buffer.serialize())
    with self.assertRaisesRegex(relabel.InputError, 'context_reward is None'):
      buffer.deserialize(checkpointed().serialize())

  def test_it_loads_no_tensorflow(self):
    code = 'import sys, relabel.multitask; print("tensorflow" in sys.modules)'
    output = subprocess.check_output([sys.executable, '-c', code], cwd=ROOT)
    self.assertEqual(output.strip(), b'False')


if __name__ == '__main__':
  absltest.main()
