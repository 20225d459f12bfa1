"""Tests that a `HindsightReplayBuffer` keeps the fact `imagined`."""

import tensorflow as tf
from absl.testing import absltest

import relabel
from relabel.testing import buffers, data


def replay():
  spec = buffers.spec_of(data.line([0, 1]).frames)
  hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())
  return relabel.HindsightReplayBuffer(spec, 1, 20, hindsight=hindsight, seed=0)


class KeptFactsTest(absltest.TestCase):
  def test_the_fact_is_read_and_restored(self):
    buffer, restored, given = replay(), replay(), [False, True, False]
    episodes = data.lines([0, 1, 2], [3, 4], [5, 6])
    buffer.add_episodes(episodes.replace(facts={'imagined': given}))
    folder = self.create_tempdir().full_path
    path = tf.train.Checkpoint(b=buffer).write(f'{folder}/c')
    tf.train.Checkpoint(b=restored).read(path)
    for each in (buffer, restored):
      facts = relabel.read_episodes(each).facts
      self.assertEqual(facts['imagined'].tolist(), given)


if __name__ == '__main__':
  absltest.main()
