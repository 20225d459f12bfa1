"""Tests of signatures, strings and interrupts in Reverb tables."""

import re

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.specs import tensor_spec

import relabel
from relabel.testing import buffers, data, interrupts, reverb_tables

LINE = data.line([0, 1, 2, 3])
EPISODES = LINE.replace(
  observation={'goal': LINE.frames.observation, 'state': LINE.frames.reward}
)
SPEC = buffers.spec_of(EPISODES.frames)
ADVISED = tensor_spec.add_outer_dim(SPEC)
GOAL, STATE = ADVISED.observation['goal'], ADVISED.observation['state']


def observing(**observation):
  return ADVISED._replace(observation=observation)


class SignatureTest(parameterized.TestCase):
  @parameterized.named_parameters(
    (
      'dtype',
      ADVISED._replace(action=tf.TensorSpec([None], tf.int64)),
      'action is int32 (2,) against int64 (None,) in the signature',
    ),
    (
      'shape',
      observing(goal=tf.TensorSpec([None, 3]), state=STATE),
      ': observation/goal is float32 (2, 2) against float32 (None, 3) in',
    ),
    (
      'missing',
      observing(goal=GOAL),
      'observation/state is float32 (2,) against missing',
    ),
    (
      'renamed',
      observing(goal=GOAL, time=STATE),
      'observation/time is missing against float32 (None,)',
    ),
    (
      'length',
      tensor_spec.add_outer_dim(SPEC, 3),
      'reward is float32 (2,) against float32 (3,)',
    ),
    ('no_time_axis', SPEC, 'reward is float32 (2,) against float32 ()'),
  )
  def test_another_signature_is_refused_at_once(self, signature, difference):
    with reverb_tables.server(self, signature) as address:
      buffer = reverb_tables.buffer(address, SPEC, 2)
      with self.assertRaisesRegex(relabel.InputError, re.escape(difference)):
        relabel.RelabelObserver(buffer)
      with self.assertRaisesRegex(relabel.InputError, 'add_outer_dim'):
        relabel.add_episodes(buffer, EPISODES)
      self.assertEqual(buffer.num_frames(), 0)

  @parameterized.named_parameters(
    ('advised', ADVISED, 2),
    ('fixed_length', tensor_spec.add_outer_dim(SPEC, 2), 2),
    ('flat', tf.nest.flatten(ADVISED), 2),
    ('whole_episodes', ADVISED, None),
  )
  def test_a_fitting_signature_gives_the_items_back(self, signature, length):
    with reverb_tables.server(self, signature) as address:
      buffer = reverb_tables.buffer(address, SPEC, length)
      relabel.add_episodes(buffer, EPISODES)
      items = reverb_tables.drain(address, SPEC, length)
    self.assertEqual(
      [item.observation['goal'][:, 0].tolist() for item in items],
      [[0, 1], [1, 2], [2, 3]] if length else [[0, 1, 2, 3]],
    )


def take(buffer):
  count = buffer.num_frames()
  sample = buffer.py_client.sample
  items = sample(reverb_tables.TABLE, count, emit_timesteps=False)
  return [tf.nest.pack_sequence_as(buffer.data_spec, x.data) for x in items]


class ItemsTest(parameterized.TestCase):
  @parameterized.parameters(2, None)
  def test_a_string_keeps_its_trailing_nuls(self, length):
    names = [b'a\0', b'\0\0']
    episodes = data.line([0, 1]).replace(policy_info=np.array(names, object))
    spec = buffers.spec_of(episodes.frames)
    with reverb_tables.server(self) as address:
      buffer = reverb_tables.buffer(address, spec, length)
      relabel.add_episodes(buffer, episodes)
      self.assertEqual(take(buffer)[0].policy_info.tolist(), names)

  @parameterized.parameters(
    (2, {(0, 1), (1, 2), (7, 8)}), (None, {(0, 1, 2), (7, 8)})
  )
  def test_an_interrupt_loses_and_invents_no_item(self, length, expected):
    first, second = data.line([0, 1, 2]), data.line([7, 8])
    with reverb_tables.server(self) as address:
      spec = buffers.spec_of(first.frames)
      buffer = reverb_tables.buffer(address, spec, length)
      for place, observer in interrupts.at_each_line(
        lambda: (
          buffer.py_client.reset(reverb_tables.TABLE)
          or relabel.RelabelObserver(buffer)
        ),
        lambda observer: observer.add(first),
        within=('reverb_target.py', 'queues.py', 'sinks.py'),
      ):
        accepted = observer._sink.ready() or buffer.num_frames()
        observer.add(second)
        found = {tuple(item.observation[:, 0]) for item in take(buffer)}
        self.assertEqual(found, expected if accepted else {(7, 8)}, place)


if __name__ == '__main__':
  absltest.main()
