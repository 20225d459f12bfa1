"""Tests of scripts in which only the observer was changed."""

import itertools
import tempfile

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.agents.dqn import dqn_agent
from tf_agents.drivers import dynamic_step_driver
from tf_agents.environments import tf_py_environment
from tf_agents.networks import q_network
from tf_agents.replay_buffers import (
  episodic_replay_buffer,
  py_uniform_replay_buffer,
  tf_uniform_replay_buffer,
)
from tf_agents.specs import tensor_spec
from tf_agents.utils import common

import relabel
from relabel.testing import buffers, data, reference, reverb_tables

# Each step adds 1 to the state, and no episode begins where another ends.
EPISODES = data.lines(range(5), range(10, 14), range(20, 26), range(30, 35))
SPEC = buffers.spec_of(EPISODES.frames)
HINDSIGHT = relabel.Hindsight(data.LINE, data.MATCH, relabel.Future(4))
TFUniform = tf_uniform_replay_buffer.TFUniformReplayBuffer


class OwnSampling(TFUniform):
  """Samples in a way of its own."""

  def _get_next(self, *arguments):
    frames, info = super()._get_next(*arguments)
    return frames, info._replace(probabilities=0 * info.probabilities)


BUFFERS = {
  'tf': lambda: TFUniform(SPEC, 2, 200),
  'py': lambda: py_uniform_replay_buffer.PyUniformReplayBuffer(
    tensor_spec.to_array_spec(SPEC), 400
  ),
  'episodic': lambda: episodic_replay_buffer.EpisodicReplayBuffer(SPEC),
}


def filled(buffer, transform=HINDSIGHT):
  observer = relabel.RelabelObserver(buffer, transform, seed=0)
  observer.add(EPISODES)
  observer.flush()
  return buffer


def form(result):
  """Returns the containers, and the kind, shape and type of each leaf."""
  return repr(
    tf.nest.map_structure(
      lambda x: (tf.is_tensor(x), tuple(x.shape), tf.as_dtype(x.dtype)), result
    )
  )


def first(dataset):
  element = next(iter(dataset))
  return element if hasattr(element, 'step_type') else element[0]


class OwnDatasetTest(parameterized.TestCase):
  def assert_moves(self, pairs):
    kinds, seen = np.asarray(pairs.step_type), np.asarray(pairs.observation)
    self.assertNotEmpty(kinds)
    self.assertNotIn(reference.LAST, kinds[:, 0])
    np.testing.assert_array_equal(seen[:, 1], seen[:, 0] + [1, 0])

  @parameterized.parameters(*BUFFERS)
  def test_pairs_are_moves(self, name):
    chain = relabel.Chain(relabel.Chain(), relabel.Chain(HINDSIGHT))
    for transform in (HINDSIGHT, chain):
      buffer = filled(BUFFERS[name](), transform)
      self.assert_moves(first(buffer.as_dataset(200, 2)))

  @parameterized.parameters('tf', 'py')
  def test_results_keep_their_form(self, name):
    ours, stock = filled(BUFFERS[name]()), filled(BUFFERS[name](), None)
    for sizes in itertools.product((None, 3), (None, 1, 2)):
      a, b = ours.as_dataset(*sizes), stock.as_dataset(*sizes)
      self.assertEqual(a.element_spec, b.element_spec)
      self.assertEqual(form(next(iter(a))), form(next(iter(b))))
      for stacked in (True, False):
        self.assertEqual(
          form(ours.get_next(*sizes, stacked)),
          form(stock.get_next(*sizes, stacked)),
        )

  def test_get_next_in_a_graph_and_the_ids_of_frames(self):
    buffer = filled(TFUniform(SPEC, 1, 400))
    stored = buffer.gather_all().observation[0].numpy()
    batches = iter(buffer.as_dataset(99, 2, tf.data.AUTOTUNE).prefetch(3))
    for draw in (lambda: buffer.get_next(99, 2), lambda: next(batches)):
      pairs, info = common.function(draw)()
      self.assert_moves(pairs)
      np.testing.assert_array_equal(stored[info.ids], pairs.observation)
      steps = buffer.gather_all().step_type.numpy() != reference.LAST
      np.testing.assert_allclose(info.probabilities, 1 / steps.sum())

  @parameterized.parameters('tf', 'py')
  def test_longer_windows_name_the_remedy(self, name):
    buffer = filled(BUFFERS[name]())
    for method in (buffer.as_dataset, buffer.get_next):
      with self.assertRaisesRegex(relabel.InputError, r'relabel\.as_dataset'):
        method(8, 3)
    dataset = relabel.as_dataset(buffer, 8, num_steps=3, gamma=0.9)
    self.assertEqual(first(dataset).reward.shape, (8, 3))

  def test_a_single_pass_and_a_subclass_keep_their_own_sampling(self):
    buffer = filled(TFUniform(SPEC, 2, 200, dataset_window_shift=1))
    one_pass = buffer.as_dataset(2, 2, single_deterministic_pass=True)
    pairs = first(one_pass.unbatch().batch(1000))
    self.assert_moves(pairs)
    stored = relabel.read_episodes(buffer)
    self.assertLen(pairs.reward, stored.num_frames - len(stored))
    pairs, info = next(
      iter(filled(OwnSampling(SPEC, 2, 200)).as_dataset(50, 2))
    )
    self.assert_moves(pairs)
    self.assertEqual(info.probabilities.numpy().tolist(), [0] * 50)

  def test_other_buffers_and_transforms_are_left_alone(self):
    filled(BUFFERS['tf']())
    buffer = filled(BUFFERS['tf'](), relabel.TimeLimits(100))
    self.assertEqual(first(buffer.as_dataset(8, 3)).reward.shape, (8, 3))

  @parameterized.parameters('tf', 'py')
  def test_dataset_of_an_empty_buffer_works_once_it_is_filled(self, name):
    buffer = BUFFERS[name]()
    observer = relabel.RelabelObserver(buffer, HINDSIGHT)
    dataset = buffer.as_dataset(99, 2)
    with self.assertRaisesRegex(relabel.InputError, 'a whole episode first'):
      first(dataset)
    observer.add(EPISODES)
    self.assert_moves(first(dataset))

  def test_dataset_made_before_the_observer(self):
    buffer = BUFFERS['py']()
    dataset = buffer.as_dataset(20, 2)
    filled(buffer)
    self.assert_moves(first(dataset))

    buffer = BUFFERS['tf']()
    dataset = buffer.as_dataset(20, 2).prefetch(3)
    with self.assertRaisesRegex(relabel.InputError, 'the observer first'):
      filled(buffer)
    del dataset
    self.assert_moves(first(filled(buffer).as_dataset(20, 2)))

  @parameterized.parameters('tf', 'py')
  def test_checkpoints_are_those_of_a_stock_buffer(self, name):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    ours, stock, again = (
      filled(BUFFERS[name]()),
      BUFFERS[name](),
      BUFFERS[name](),
    )
    relabel.RelabelObserver(again, HINDSIGHT)
    dataset = again.as_dataset(99, 2)
    for source, target in ((ours, stock), (stock, again)):
      path = tf.train.Checkpoint(buffer=source).write(f'{folder}/buffer')
      tf.train.Checkpoint(buffer=target).read(path).assert_consumed()
    reference.assert_same(
      *(reference.unpack(relabel.read_episodes(b)) for b in (again, ours))
    )
    self.assert_moves(first(dataset))

  def test_reverb_items_are_not_cut(self):
    with reverb_tables.server(self) as address:
      buffer = reverb_tables.buffer(address, SPEC, 4)
      filled(relabel.ReverbTarget(buffer, gamma=0.9))
      with self.assertRaisesRegex(relabel.InputError, 'Pass num_steps=4'):
        buffer.as_dataset(4, 2)
      windows = first(buffer.as_dataset(4, 4))
      self.assert_moves(data.cut(windows, np.s_[:, :2]))

  def test_agent_under_a_driver_learns_from_true_moves(self):
    env = tf_py_environment.TFPyEnvironment(relabel.envs.BitFlipping(6, seed=0))
    spec, actions = env.time_step_spec(), env.action_spec()
    agent = dqn_agent.DqnAgent(
      spec,
      actions,
      q_network.QNetwork(spec.observation, actions, fc_layer_params=[8]),
      tf.keras.optimizers.Adam(),
      emit_log_probability=True,
    )
    buffer = TFUniform(agent.collect_data_spec, 1, 2000)
    hindsight = relabel.Hindsight(
      relabel.ConcatLayout(6),
      relabel.SparseReward(0, success_reward=0, failure_reward=-1),
      relabel.Future(4),
    )
    observer = relabel.RelabelObserver(buffer, hindsight)
    batches = iter(
      buffer.as_dataset(
        num_parallel_calls=3, sample_batch_size=256, num_steps=2
      ).prefetch(3)
    )
    driver = dynamic_step_driver.DynamicStepDriver(
      env, agent.collect_policy, [observer], num_steps=60
    )
    common.function(driver.run)()
    pairs, _ = next(batches)
    self.assertTrue(np.isfinite(agent.train(pairs).loss))
    seen = pairs.observation.numpy()
    flipped = np.eye(12, dtype=bool)[pairs.action[:, 0]]
    np.testing.assert_array_equal(seen[:, 0] != seen[:, 1], flipped)


if __name__ == '__main__':
  absltest.main()
