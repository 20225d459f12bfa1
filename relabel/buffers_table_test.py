"""Runs every buffer against every reader of buffers."""

import collections
import functools
import subprocess
import sys

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from scipy import stats
from tf_agents.replay_buffers import (
  episodic_replay_buffer,
  py_uniform_replay_buffer,
)
from tf_agents.specs import tensor_spec

import relabel
from relabel import learned, multitask
from relabel.learned import pools
from relabel.testing import buffers, data, reference, reverb_tables

# Each state occurs once, so it names its step. The tasks differ in size.
EPISODES = relabel.Episodes.concatenate(
  [
    data.line([0, 1]),
    data.line([10, 11, 12], discount=0),
    data.line([20, 21, 22, 23, 24]),
  ]
).renumbered()
EPISODES = EPISODES.replace(facts={'task': [2, 300, 300]})
LATER = data.line([30, 31]).replace(facts={'task': [7]})
STEPS = {
  int(frames[t]['observation'][0]): (frames, t)
  for frames in (reference.rows(each.frames) for each in EPISODES)
  for t in range(len(frames) - 1)
}
SPEC = buffers.spec_of(EPISODES.frames)
FINAL = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())
GAMMA = 0.5

# Each takes the chance of a new goal, which only some can use.
BUFFERS = {
  'tf_uniform': lambda _: buffers.uniform(EPISODES.frames),
  'py_uniform': lambda _: py_uniform_replay_buffer.PyUniformReplayBuffer(
    tensor_spec.to_nest_array_spec(SPEC), 50
  ),
  'episodic': lambda _: episodic_replay_buffer.EpisodicReplayBuffer(SPEC, 5),
  'hindsight': lambda p: relabel.HindsightReplayBuffer(
    SPEC, 1, 50, hindsight=FINAL, relabel_probability=p, gamma=GAMMA, seed=0
  ),
  'goal': lambda p: relabel.GoalBuffer(
    50, FINAL, relabel_probability=p, seed=0
  ),
  'task': lambda _: multitask.TaskBuffer(50, seed=0),
  'task_hindsight': lambda p: multitask.TaskBuffer(
    50, hindsight=FINAL, relabel_probability=p, seed=0
  ),
  'hierarchy': lambda _: multitask.HierarchyBuffer(
    50,
    data.LINE,
    data.MATCH,
    period=2,
    subgoal=lambda episodes: episodes.observation[:, 1:],
    seed=0,
  ),
}
OF_TF_AGENTS = ('tf_uniform', 'py_uniform', 'episodic')
RELABELING = ('hindsight', 'goal', 'task_hindsight')


def add(buffer, episodes):
  if hasattr(buffer, 'add_episodes'):
    buffer.add_episodes(episodes)
  else:
    relabel.add_episodes(buffer, episodes)
  return buffer


@functools.cache
def filled(name, probability):
  return add(BUFFERS[name](probability), EPISODES)


def as_numpy(batch):
  return tf.nest.map_structure(np.asarray, batch)


def dataset(name, buffer, count, size):
  seed = 0 if name in OF_TF_AGENTS else None
  return relabel.as_dataset(buffer, count, size, gamma=GAMMA, seed=seed)


class TableTest(parameterized.TestCase):
  def assert_uniform(self, states):
    counts = collections.Counter(states.tolist())
    self.assertCountEqual(counts, STEPS)
    self.assertGreater(stats.chisquare(list(counts.values()))[1], 1e-4)

  @parameterized.parameters(*BUFFERS)
  def test_read_episodes(self, name):
    found = relabel.read_episodes(filled(name, 1))
    np.testing.assert_equal(tuple(found.frames), tuple(EPISODES.frames))
    tasks = [-1] * 3 if name in OF_TF_AGENTS else [2, 300, 300]
    self.assertEqual(found.facts['task'].tolist(), tasks)
    self.assertEqual(list(found.extras), ['subgoal'] * (name == 'hierarchy'))

  @parameterized.product(name=list(BUFFERS), size=[2, 4])
  def test_as_dataset(self, name, size):
    batches = dataset(name, filled(name, 0), 700, size)
    frames, info = as_numpy(next(iter(batches)))
    states = frames.observation[:, 0, 0]
    self.assert_uniform(states)
    for state, row in zip(*np.unique(states, return_index=True), strict=True):
      episode, t = STEPS[state]
      want, mask = reference.window(episode, t, size, GAMMA)
      reference.assert_same(reference.rows(data.cut(frames, row)), want)
      np.testing.assert_array_equal(info.mask[row], mask)
    if 'uniform' not in name:
      np.testing.assert_allclose(info.probabilities, 1 / len(STEPS), 1e-6)

  @parameterized.parameters(*BUFFERS)
  def test_a_dataset_is_live_and_a_goal_sampler_a_snapshot(self, name):
    buffer = add(BUFFERS[name](1), EPISODES)
    batches = iter(dataset(name, buffer, 200, None))
    sampler = relabel.GoalSampler(buffer, {'end': relabel.Final()}, seed=0)
    add(buffer, LATER)
    frames, _ = as_numpy(tf.function(lambda: next(batches))())
    state, goal = frames.observation.T
    self.assertIn(30, state)
    ends = np.array([1, 12, 24, 31])[state.astype(int) // 10]
    np.testing.assert_array_equal(goal, ends if name in RELABELING else 99)
    batch = sampler.sample(700)
    self.assert_uniform(batch.observation[:, 0])
    np.testing.assert_array_equal(batch.observation[:, 1], 99)

  @parameterized.product(name=list(BUFFERS), gap=[1, 3])
  def test_models_draw_steps_as_stored(self, name, gap):
    rng = np.random.default_rng(0)
    before, _, after = pools.of_buffer(filled(name, 1), 700, rng, gap).gather()
    self.assert_uniform(before[:, 0])
    ends = np.array([1, 12, 24])[before[:, 0].astype(int) // 10]
    np.testing.assert_equal(after[:, 0], np.minimum(before[:, 0] + gap, ends))
    np.testing.assert_array_equal([before[:, 1], after[:, 1]], 99)

  def test_update(self):
    model = learned.GoalClassifier(batch_size=4, seed=0)
    for name in BUFFERS:
      loss = model.update(filled(name, 1), np.float32([[50, 99]]))
      self.assertBetween(loss, 0, 100, name)

  @parameterized.parameters(*BUFFERS)
  def test_an_empty_buffer_is_an_error(self, name):
    buffer = BUFFERS[name](0)
    for read in (
      lambda: next(iter(dataset(name, buffer, 2, 2))),
      lambda: relabel.GoalSampler(buffer, {'end': relabel.Final()}),
      lambda: pools.of_buffer(buffer, 2, np.random.default_rng(0)),
    ):
      self.assertRaisesRegex(
        relabel.InputError, 'empty|nothing to|no step', read
      )

  def test_reverb_is_refused(self):
    with reverb_tables.server(self) as address:
      buffer = reverb_tables.buffer(address, SPEC, 2)
      for read in (
        lambda: relabel.read_episodes(buffer),
        lambda: relabel.as_dataset(buffer, 2),
        lambda: relabel.GoalSampler(buffer, {'end': relabel.Final()}),
        lambda: pools.of_buffer(buffer, 2, np.random.default_rng(0)),
      ):
        self.assertRaisesRegex(relabel.InputError, 'own as_dataset', read)

  def test_numpy_buffers_are_read_without_tensorflow(self):
    script = """
import sys, relabel
from relabel import multitask
buffer = multitask.TaskBuffer(999)
buffer.add(relabel.load('testdata/tabletop.npz'), 1)
assert len(relabel.read_episodes(buffer)) == 20
relabel.GoalSampler(buffer, {'end': relabel.Final()})
assert 'tensorflow' not in sys.modules
"""
    root = relabel.__path__[0] + '/..'
    done = subprocess.run([sys.executable, '-c', script], cwd=root)
    self.assertEqual(done.returncode, 0)


if __name__ == '__main__':
  absltest.main()
