"""Fails if a classifier learns nothing. Chance is an area of 0.5."""

import numpy as np
from absl.testing import absltest

import relabel
from relabel import learned
from relabel.episodes import nest
from relabel.learned import fitting, reward
from relabel.testing import data


def _episodes(observation):
  """Episodes of 9 steps through these observations [10 n, ...]."""
  count = len(nest.flatten(observation)[0]) // 10
  return data.lines(*[range(10)] * count).replace(observation=observation)


def _area(model, observation, truth):
  """Compares the rewards with whether each frame [N] is a success."""
  episodes = _episodes(observation)
  rewards, _ = model(reward.steps_of(episodes))
  truth = np.delete(truth, episodes.starts)
  return fitting.area_under_roc(rewards[truth], rewards[~truth])


class LearningTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.random = np.random.default_rng(0)

  def points(self, count, size=2):
    return self.random.uniform(-1, 1, (count, size)).astype(np.float32)

  def test_learns_a_region_from_80_examples(self):
    model = learned.GoalClassifier(seed=0)
    examples = 0.3 + 0.15 * self.points(80)
    metrics = model.fit(_episodes(self.points(1000)), examples, steps=1000)
    self.assertGreater(metrics['auc'], 0.9)
    new = self.points(2000)
    truth = np.abs(new - 0.3).max(axis=1) < 0.15
    self.assertGreater(_area(model, new, truth), 0.97)

  def test_learns_to_compare_goals(self):
    model = learned.GoalClassifier(layout=relabel.ConcatLayout(2), seed=0)
    model.fit(_episodes(self.points(1000, 4)), steps=400)
    new = self.points(2000, 4)
    new[:, 2:] = new[::10, 2:].repeat(10, axis=0)
    truth = np.linalg.norm(new[:, :2] - new[:, 2:], axis=1) < 0.3
    self.assertGreater(_area(model, new, truth), 0.95)

  def test_learns_opposite_things_for_two_goals(self):
    def observations():
      return {'x': self.points(1000), 'goal': np.arange(1000) // 10 % 2}

    model = learned.GoalClassifier(
      goal_index='goal', num_goals=2, learning_rate=1e-3, seed=0
    )
    examples = [{'x': at + 0.25 * self.points(80)} for at in (-0.5, 0.5)]
    model.fit(_episodes(observations()), examples, steps=1000)
    new = observations()
    truth = np.abs(new['x'] + 0.5 - new['goal'][:, None]).max(axis=1) < 0.25
    self.assertGreater(_area(model, new, truth), 0.95)

  def test_learns_where_a_spot_is_in_an_image(self):
    def pictures(column):
      result = self.random.integers(60, size=(len(column), 8, 8, 1))
      result[np.arange(len(column)), 3, column] = 255
      return result.astype(np.uint8)

    model = learned.GoalClassifier(batch_size=16, learning_rate=1e-3, seed=0)
    replay, new = self.random.integers(8, size=(2, 300))
    model.fit(_episodes(pictures(replay)), pictures([5] * 20), steps=100)
    self.assertGreater(_area(model, pictures(new), new == 5), 0.95)


if __name__ == '__main__':
  absltest.main()
