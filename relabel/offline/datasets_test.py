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

  @parameterized.product(files=[1, 3], stacked=[False, True])
  def test_text_and_misaligned_columns(self, files, stacked):
    episodes = data.lines(*[range(k, k + 5) for k in range(1, 31, 5)])
    state, layout = episodes.observation, relabel.DictLayout()
    observation = {
      'achieved_goal': state[:, :1].astype(np.float64),
      'desired_goal': state[:, 1:].astype(np.float64),
      'pixels': state[:, :1].repeat(3, 1).astype(np.uint8),
      'word': np.array([b'w' * int(x) for x in state[:, 0]], object),
    }
    if stacked:
      observation = nest.map(lambda x: np.stack([x, x], 1), observation)
      layout = relabel.StackedLayout(layout)
    episodes = episodes.replace(observation=observation)
    folder = self.create_tempdir().full_path
    for i, some in enumerate(np.array_split(range(6), files)):
      relabel.save(episodes[some], f'{folder}/{i}.npz')
    hindsight = relabel.Hindsight(layout, data.MATCH, relabel.Future())
    options = {'hindsight': hindsight, 'relabel_probability': 1, 'seed': 0}
    (got, info), expected = [
      nest.to_numpy(next(iter(relabel.as_dataset(x, 64, **options))))
      for x in (f'{folder}/*.npz', episodes)
    ]
    reference.assert_same((got, info), expected)
    frame = info.ids.reshape(64, -1)[:, :1] + np.arange(2)
    for name in ('achieved_goal', 'pixels', 'word'):
      np.testing.assert_equal(got.observation[name], observation[name][frame])
    goal = got.observation['desired_goal'].reshape(64, -1)
    distance = goal[:, 0] - state[frame[:, 0], 0]
    np.testing.assert_equal(goal.min(1), goal.max(1))
    self.assertEqual(set(distance), {1, 2, 3, 4})
    np.testing.assert_equal(got.reward[:, 0], (distance == 1) - 1.0)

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
