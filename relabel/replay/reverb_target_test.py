"""Tests of Reverb tables that have a signature."""

import re

import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.specs import tensor_spec

import relabel
from relabel.testing import buffers, data, reverb_tables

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


if __name__ == '__main__':
  absltest.main()
