"""Tests of what graphs and datasets keep alive, and of interrupts in them."""

import gc
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import weakref

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.replay_buffers import py_uniform_replay_buffer
from tf_agents.specs import tensor_spec

import relabel
from relabel.testing import buffers, data

EPISODE = data.line(range(6))
SPEC = buffers.spec_of(EPISODE.frames)
HINDSIGHT = relabel.Hindsight(data.LINE, data.MATCH, relabel.Future(1))
BUFFERS = {
  'tf': lambda: buffers.uniform(EPISODE.frames),
  'py': lambda: py_uniform_replay_buffer.PyUniformReplayBuffer(
    tensor_spec.to_array_spec(SPEC), 100
  ),
  'hindsight': lambda: relabel.HindsightReplayBuffer(
    SPEC, 1, 100, hindsight=HINDSIGHT
  ),
}
# With one shared thread, any callback that holds it hangs for certain.
THREADS = """
import threading
import tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)
import relabel
from relabel.testing import buffers, data

@tf.function(input_signature=[tf.TensorSpec(None)] * 2)
def network(achieved, desired):
  gap = tf.abs(achieved - desired)
  if tf.size(gap) > 0:
    gap += 0 * tf.reduce_sum(tf.ones([99, 99]) @ tf.fill([99, 99], gap[0, 0]))
  return tf.cast(gap[:, 0] == 0, tf.float32)

def reward(steps):
  paid = network(steps.achieved_goal, steps.desired_goal).numpy()
  return paid, paid > 0

episode = data.line(range(6))
hindsight = relabel.Hindsight(data.LINE, reward, relabel.Future(1), audit='off')
buffer = relabel.HindsightReplayBuffer(
  buffers.spec_of(episode.frames), 1, 100, hindsight=hindsight,
  priority_fn=lambda e: network(e.observation, e.observation).numpy(),
)
buffer.add_episodes(episode)
frames = tf.nest.map_structure(tf.constant, episode.to_trajectory())
batches = iter(buffer.as_dataset(16, 2))

@tf.function
def collect():
  for t in tf.range(6):
    buffer.add_batch(tf.nest.map_structure(lambda x: x[t][None], frames))

done = []
def repeat(step):
  for _ in range(30):
    step()
  done.append(step)

ahead = iter(buffer.as_dataset(16, 2).prefetch(1))
steps = [
  collect,
  tf.function(lambda: next(batches)),
  tf.function(lambda: next(ahead)),
  tf.function(lambda: buffer.get_next(16, 2)),
]
threads = [threading.Thread(target=repeat, args=[step]) for step in steps]
for thread in threads:
  thread.start()
for thread in threads:
  thread.join()
assert len(done) == len(steps)
"""


def in_graph(add):
  @tf.function
  def step(frame):
    add(frame)

  return step


def use_and_drop(name, observed):
  """Returns a weak reference to a filled buffer, and its only iterator."""
  buffer = BUFFERS[name]()
  add = buffer.add_batch
  if observed:
    transform = None if name == 'hindsight' else HINDSIGHT
    add = relabel.RelabelObserver(buffer, transform).__call__
  if name != 'py' or observed:
    add = in_graph(add)
  for t in range(6):
    add(data.cut(EPISODE.to_trajectory(), [t]))
  if name != 'py':
    tf.function(buffer.num_frames)()
  # The frames of a HindsightReplayBuffer lie in its core.
  alive = weakref.ref(buffer._state.core if name == 'hindsight' else buffer)
  dataset = (
    buffer.as_dataset(8, 2) if observed else relabel.as_dataset(buffer, 8)
  )
  return alive, iter(dataset.prefetch(1))


class TfDataTest(parameterized.TestCase):
  @parameterized.product(name=list(BUFFERS), observed=(False, True))
  def test_a_deleted_buffer_is_freed_with_its_last_user(self, name, observed):
    alive, batches = use_and_drop(name, observed)
    gc.collect()
    for _ in range(3):
      element = next(batches)
      pairs = element if hasattr(element, 'step_type') else element[0]
      np.testing.assert_array_equal(np.diff(pairs.observation[..., 0]), 1)
    del batches
    gc.collect()
    self.assertIsNone(alive())

  @parameterized.parameters(*BUFFERS)
  def test_ctrl_c_during_next_is_a_keyboard_interrupt(self, name):
    buffer = BUFFERS[name]()
    relabel.add_episodes(buffer, EPISODE)
    batches = iter(relabel.as_dataset(buffer, 8))
    next(batches)
    former = signal.signal(signal.SIGALRM, signal.default_int_handler)
    self.addCleanup(signal.signal, signal.SIGALRM, former)
    self.addCleanup(signal.setitimer, signal.ITIMER_REAL, 0)
    for delay in np.random.default_rng(0).uniform(1e-4, 1e-3, 400):
      with self.assertRaises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(10_000):
          next(batches)
    pairs, _ = next(batches)
    np.testing.assert_array_equal(np.diff(pairs.observation[..., 0]), 1)

  def test_a_reward_may_call_a_tf_function_beside_a_collector(self):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    path = pathlib.Path(folder, 'threads.py')  # AutoGraph reads source files.
    path.write_text(THREADS)
    env = {**os.environ, 'PYTHONPATH': os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, path], check=True, timeout=120, env=env)


if __name__ == '__main__':
  absltest.main()
