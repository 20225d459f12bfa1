import itertools

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies as st

import relabel
from relabel import multitask
from relabel.testing import data, reference


class PresetTasksTest(absltest.TestCase):
  @data.examples(60)
  @hypothesis.given(
    st.integers(0, 1000),
    st.sampled_from(['flat', 'dict']),
    st.lists(st.integers(1, 5), min_size=1, max_size=5),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 1 << 20]),
  )
  def test_against_the_loop(self, seed, kind, lengths, stop, keep, chunk_bytes):
    world = data.World(seed, kind, unsafe=seed % 2)
    episodes = world.episodes(lengths, damage=0.4)
    goals = np.array(list(itertools.product([2, 0], range(3))))
    options = {'terminate': stop, 'keep_other_rewards': keep}
    presets = multitask.PresetTasks(
      world.layout,
      world.reward,
      goals,
      unsafe_key=world.unsafe_key,
      audit='off',
      **options,
    )
    run = relabel.Run(0, chunk_bytes)
    with data.caught():
      result = relabel.Episodes.concatenate(presets(episodes, run))
    self.assertLen(result, run.counts['out'])
    for task, goal in enumerate(goals):
      expected = []
      for frames, filler in zip(
        reference.unpack(episodes), episodes.facts['filler'], strict=True
      ):
        own = [world.task.desired(f['observation']) for f in frames[:-1]]
        if (own == goal).all():
          expected.append(frames)
        elif steps := len(frames) - 1 - filler:
          expected.append(
            reference.relabeled(world.task, frames, goal, 0, steps, **options)
          )
      found = result[result.facts['task'] == task]
      reference.assert_same(reference.unpack(found), expected)

  def test_one_episode_fills_every_store(self):
    presets = multitask.PresetTasks(data.LINE, data.MATCH, [9, 3, 1])
    buffer = multitask.TaskBuffer(10, seed=0)
    buffer.add(relabel.stream(presets, data.line(range(4), 3, discount=0)))
    self.assertEqual(buffer.num_steps(), {0: 3, 1: 3, 2: 1})
    batch = buffer.sample(range(3))
    np.testing.assert_equal(batch.observation[:, 0, 1], [9, 3, 1])
    np.testing.assert_equal(batch.discount.min(axis=1), [1, 0, 0])

  def test_goals_must_be_distinct(self):
    presets = multitask.PresetTasks(data.LINE, data.MATCH, [1, 1 + 1e-12])
    with self.assertRaisesRegex(relabel.InputError, 'distinct as float32'):
      relabel.apply(presets, data.line(range(3)))


if __name__ == '__main__':
  absltest.main()
