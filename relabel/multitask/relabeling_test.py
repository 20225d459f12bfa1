"""Tests of a `TaskBuffer` with a hindsight, and of subgoals of many arrays."""

import pathlib

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import multitask
from relabel.goals import labels
from relabel.testing import data, nested

TESTDATA = pathlib.Path(__file__).parents[2] / 'testdata'


def make(strategy=None, **options):
  strategy = strategy or relabel.Final()
  hindsight = relabel.Hindsight(data.LINE, data.MATCH, strategy)
  options = {'relabel_probability': 1, 'seed': 0, **options}
  return multitask.TaskBuffer(30, hindsight=hindsight, **options)


def checkpointed():
  """Returns the buffer that testdata/task_buffer_v2.npz was saved from."""
  buffer = make()
  buffer.add(data.line([0, 1, 2, 3], goal=1), 4)  # It goes on after its goal.
  return buffer


class RelabelingTest(parameterized.TestCase):
  def test_goals_come_from_the_same_task(self):
    buffer = make(relabel.AnyDesired())
    buffer.add([data.line([0, 1], goal=5), data.line([2, 3], goal=6)], 0)
    buffer.add(data.line([10, 11, 12], goal=7), 1)
    goals = buffer.sample([0, 1], 99).observation[..., 1]
    self.assertEqual([set(row) for row in goals], [{5, 6}, {7}])

  def test_steps_are_relabeled_and_contexts_are_not(self):
    buffer = make()
    buffer.add(data.line([0, 1, 2]), 0)
    batch = buffer.sample(0, 50)
    last = batch.observation[..., 0] == 1
    np.testing.assert_array_equal(batch.observation[..., 1], 2)
    np.testing.assert_array_equal(batch.next_observation[..., 1], 2)
    np.testing.assert_array_equal(batch.reward, last - 1)
    np.testing.assert_array_equal(batch.discount, ~last)
    np.testing.assert_array_equal(buffer.sample_context(0)[..., 1], 99)
    buffer.relabel_probability = 0
    np.testing.assert_array_equal(buffer.sample(0).observation[..., 1], 99)

  def test_visible_follows_relabeling(self):
    buffer = make(visible=lambda x: {'gap': x[:, 1] - x[:, 0]})
    buffer.add(data.line([0, 1, 2]), 0)
    batch = buffer.sample([0, 0], 50)
    np.testing.assert_array_equal(batch.observation['gap'], 2 - batch.action)
    np.testing.assert_equal(batch.next_observation['gap'], 1 - batch.action)
    self.assertEqual(set(buffer.sample_context(0)[0, :, 0]), {98, 99})
    self.assertEqual(relabel.read_episodes(buffer).observation.shape, (3, 2))
    frames, _ = next(iter(relabel.as_dataset(buffer, 50)))
    gaps = frames.observation['gap'].numpy()
    self.assertEqual(set(map(tuple, gaps)), {(2, 1), (1, 0)})

  def test_a_hidden_goal_is_refused(self):
    buffer = make(visible=lambda x: x[:, :1])
    with self.assertRaisesRegex(relabel.InputError, 'hides the goal'):
      buffer.add(data.line([0, 1, 2]), 0)
    self.assertEmpty(buffer.num_steps(context=True))

  def test_the_audit_refuses_another_reward(self):
    buffer, episodes = make(), data.line(range(20))
    with self.assertRaisesRegex(relabel.InputError, 'reward'):
      buffer.add(episodes.replace(reward=episodes.reward * 5), 0)
    self.assertEmpty(buffer.num_steps())

  def test_unscored_episodes_are_scored(self):
    buffer, episodes = make(relabel_probability=0), data.line([0, 1, 2])
    zeros, facts = np.zeros(3, np.float32), {'unscored': [True]}
    buffer.add(episodes.replace(reward=zeros, facts=facts), 0)
    np.testing.assert_array_equal(buffer.sample(0).reward, -1)
    np.testing.assert_array_equal(buffer.sample_context(0)[..., -1], -1)

  def test_a_crash_is_never_a_goal(self):
    buffer, marks = make(), {labels.CRASH: np.arange(4) == 3}
    buffer.add(data.line([0, 1, 2, 3], discount=0).replace(extras=marks), 0)
    self.assertNotIn(3, buffer.sample(0).observation[..., 1])
    np.testing.assert_equal(relabel.read_episodes(buffer).extras, marks)

  def test_a_checkpoint_knows_that_the_task_goes_on(self):
    stored = (TESTDATA / 'task_buffer_v2.npz').read_bytes()
    for saved in (checkpointed().serialize(), stored):
      buffer = make()
      buffer.deserialize(saved)
      batch = buffer.sample(4)
      np.testing.assert_equal(batch, checkpointed().sample(4))
      self.assertIn(0, batch.reward)
      np.testing.assert_array_equal(batch.discount, 1)
    with self.assertRaisesRegex(relabel.InputError, 'hindsight'):
      multitask.TaskBuffer(30).deserialize(stored)

  @parameterized.parameters(*[(form,) for form in nested.FORMS])
  def test_nested_subgoals_give_what_flat_ones_give(self, form):
    def levels(layout):
      return multitask.HierarchyBuffer(
        999,
        layout,
        relabel.SparseReward(0),
        period=3,
        subgoal=lambda episodes: layout.desired(episodes.observation),
        terminate=True,
        seed=0,
      )

    flat, saved, parts = map(levels, (nested.FLAT, form.layout, form.layout))
    flat.add(nested.sound(), 0)
    saved.add(form.episodes(nested.sound()), 0)
    parts.deserialize(saved.serialize())
    for sample in (
      lambda buffer: buffer.sample_low(relabel_probability=0.5),
      lambda buffer: buffer.sample_high(0, relabel_probability=0.5),
    ):
      want, got = sample(flat), sample(parts)
      want = want._replace(
        observation=form.observation(want.observation),
        next_observation=form.observation(want.next_observation),
      )
      np.testing.assert_equal(got._replace(action=0), want._replace(action=0))
    subgoals = form.layout.desired(
      form.observation(np.pad(want.action[0], [(0, 0), (3, 0)]))
    )
    np.testing.assert_equal(data.cut(got.action, 0), subgoals)


if __name__ == '__main__':
  absltest.main()
