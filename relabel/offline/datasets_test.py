"""Tests that `as_dataset` on files gives the windows of a buffer."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import nest
from relabel.testing import data, reference


class DatasetsTest(parameterized.TestCase):
  @parameterized.product(kind=data.World.KINDS, files=[0, 1, 2])
  def test_same_windows_as_a_buffer(self, kind, files):
    world = data.World(files, kind, unsafe=True)
    source = episodes = world.episodes([5, 1, 3, 6, 2, 4], damage=0.3)
    if files:
      source = [
        self.create_tempdir().full_path + '/x.npz' for _ in range(files)
      ]
      for path, some in zip(
        source, np.array_split(range(len(episodes)), files), strict=True
      ):
        relabel.save(episodes[some], path)
    mixture = relabel.Mixture({relabel.Future(): 1, relabel.AnyEpisode(): 1})
    hindsight = relabel.Hindsight(
      world.layout,
      world.reward,
      mixture,
      unsafe_key=world.unsafe_key,
      audit='off',  # These rewards are random.
    )
    spec = nest.map(
      lambda x: tf.TensorSpec(x.shape[1:], x.dtype), episodes.to_trajectory()
    )
    options = {'hindsight': hindsight, 'gamma': 0.5, 'seed': 0}
    buffer = relabel.HindsightReplayBuffer(
      spec, 1, episodes.num_frames, **options
    )
    buffer.add_episodes(episodes)
    batches = iter(relabel.as_dataset(source, 16, 3, **options))
    for _ in range(5):
      reference.assert_same(nest.to_numpy(next(batches)), buffer.sample(16, 3))

  def test_the_audit_runs(self):
    hindsight = relabel.Hindsight(
      data.LINE, relabel.SparseReward(0), relabel.Final()
    )
    with self.assertRaisesRegex(relabel.InputError, 'stored rewards'):
      relabel.as_dataset(data.line(range(4), goal=3), 2, hindsight=hindsight)

  def test_a_live_buffer_takes_no_hindsight(self):
    with self.assertRaisesRegex(relabel.InputError, 'HindsightReplayBuffer'):
      relabel.as_dataset(object(), 2, hindsight=object())


if __name__ == '__main__':
  absltest.main()
