"""Tests that dynamics learn, roll forward, infer and are saved."""

import copy
import os
import pathlib

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import learned, planning
from relabel.learned import fitting
from relabel.testing import data, linear

# isort: split
import tensorflow as tf

_SAVED = pathlib.Path(__file__).parents[2] / 'testdata' / 'dynamics_v1'


def _error(model, windows, **options):
  """Returns the error at the horizon, as a share of that of no change."""
  actual = windows.next_observations[:, -1]
  guesses = (
    model.predict(windows, **options).observations[:, -1],
    windows.observation,
  )
  ours, still = (np.linalg.norm(x - actual, axis=1).mean() for x in guesses)
  return ours / still


class LearnedTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.model = linear.model()

  def test_predicts_and_keeps_the_goal(self):
    windows = planning.Windows(linear.episodes(seed=1), 5)
    self.assertLess(_error(self.model, windows), 0.15)
    predicted, deviations = self.model.predict(windows)
    goals = windows.next_observations[..., 2:]
    np.testing.assert_array_equal(predicted[..., 2:], goals)
    self.assertFalse(deviations[..., 2:].any())
    misses = (predicted - windows.next_observations)[:, 0, :2]
    self.assertBetween((misses / deviations[:, 0, :2]).std(), 0.5, 2)

  def test_the_goal_has_no_effect(self):
    start = np.array([[0, 0, 1, 1], [0, 0, -9, 4]], np.float32)
    predicted, _ = self.model.predict(start, np.ones((2, 3, 2)))
    np.testing.assert_array_equal(predicted[0, :, :2], predicted[1, :, :2])

  def test_latents_order_the_tasks_and_an_unseen_one_falls_between(self):
    self.assertEqual(list(self.model.latents), list(linear.GAINS))
    low, middle, high = (x.mean[0] for x in self.model.latents.values())
    self.assertBetween((middle - low) / (high - low), 0.1, 0.9)
    before = self.model.network.get_weights()
    windows = planning.Windows(linear.episodes({-1: 0.3}, seed=2), 3)
    belief = self.model.infer(windows)
    first, late = windows.time == 0, windows.time >= 6
    np.testing.assert_allclose(belief.mean[first], 0, atol=1e-5)
    np.testing.assert_allclose(belief.deviation[first], 1, atol=0.02)
    share = (np.median(belief.mean[late]) - middle) / (high - middle)
    self.assertBetween(share, 0.1, 0.9)
    self.assertLess(
      _error(self.model, windows[late]),
      _error(self.model, windows[late], latent=[low]) / 2,
    )
    np.testing.assert_equal(self.model.network.get_weights(), before)

  def test_inference_sees_only_recent_steps_of_its_episode(self):
    episodes = linear.episodes({-1: 0.3}, count=3, seed=3)
    now = 21 + 12  # Frame 12 of the second episode, with history 2, recent 6.
    keep = np.isin(np.arange(63), range(now - 8, now + 1))[:, None]
    spoilt = episodes.replace(
      observation=np.where(keep, episodes.observation, 5),
      action=np.where(
        keep & (np.arange(63) != now)[:, None], episodes.action, 1
      ),
    )
    a, b = (planning.Windows(x)[20 + 12] for x in (episodes, spoilt))
    np.testing.assert_array_equal(self.model.infer(a), self.model.infer(b))

  def test_a_rollout_equals_single_steps_on_its_own_predictions(self):
    episode = linear.episodes(seed=4)[0]
    for start in (0, 1, 7):
      rolled, _ = self.model.predict(planning.Windows(episode, 5)[start])
      observation = episode.observation.copy()
      for t in range(start, start + 5):
        windows = planning.Windows(episode.replace(observation=observation))
        observation[t + 1] = self.model.predict(windows[t]).observations[0, 0]
      np.testing.assert_allclose(
        rolled[0], observation[start + 1 :][:5], atol=1e-5
      )

  def test_saving_and_copying(self):
    folder = self.create_tempdir().full_path
    self.model.save(folder)
    windows = planning.Windows(linear.episodes({7: 0.2, -1: 0.3}), 2)
    for twin in (learned.load(folder), copy.deepcopy(self.model)):
      np.testing.assert_equal(
        twin.predict(windows), self.model.predict(windows)
      )
      self.assertEqual(twin.layout.goal_size, 2)
    self.assertContainsSubset(['error'], twin.fit(linear.episodes(), steps=2))
    with self.assertRaisesRegex(relabel.InputError, 'fitted with history=2'):
      learned.load(folder, history=3)

  def test_bad_predictions(self):
    start, actions = np.zeros((3, 4)), np.zeros((3, 5, 2))
    for message, arguments in (
      ('a sequence for each start', (start,)),
      ('a sequence for each start', (start, actions[:2])),
      ('fields and sizes', (start[:, :3], actions)),
      ('fields and sizes', (start, actions[:, 0])),
      ('NaN', (start * np.nan, actions)),
      ('no state', (start[:0], actions[:0])),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        self.model.predict(*arguments)
    with self.assertRaisesRegex(relabel.InputError, 'latent must'):
      self.model.predict(start, actions, latent=[1, 2])


class FitTest(parameterized.TestCase):
  def test_version_1_still_loads(self):
    windows = planning.Windows(linear.episodes({7: 0.2, -1: 0.3}), 2)[::40]
    predicted = learned.load(_SAVED).predict(windows).observations[:, -1]
    expected = np.loadtxt(_SAVED / 'predicted.txt')
    np.testing.assert_allclose(predicted, expected, atol=1e-4)

  def test_nests_keep_their_structure_types_and_constants(self):
    episodes = data.World(0, 'dict', np.int8).episodes([6, 9, 4])
    far = np.full(episodes.num_frames, 1e9 + 0.1)
    episodes = episodes.replace(
      observation={**episodes.observation, 'far': far}
    )
    model = planning.Dynamics(seed=0)
    model.fit(episodes, steps=2)
    windows = planning.Windows(episodes, 3)
    predicted = model.predict(windows).observations
    tf.nest.map_structure(
      lambda a, b: self.assertEqual((a.shape, a.dtype), (b.shape, b.dtype)),
      predicted,
      windows.next_observations,
    )
    np.testing.assert_array_equal(predicted['far'], far[0])
    self.assertEmpty(model.latents)
    self.assertEqual(model.infer(windows).mean.shape, (len(windows), 0))

  def test_the_loss_is_a_weighted_likelihood_plus_the_divergence(self):
    inputs = []

    class Body(tf.keras.Model):
      def call(self, rows):
        inputs.append(rows)
        return tf.zeros((tf.shape(rows['action'])[0], 8))

    losses = []
    for weight in (0, 0.1):
      model = planning.Dynamics(
        network=Body(), latent_size=2, kl_weight=weight, seed=0
      )
      model.fit(
        linear.episodes(),
        steps=1,
        progress=lambda _, m: losses.append(m['loss']),
      )
    # Latents start at N(0, exp(-1.5) ** 2).
    divergence = 2 * ((np.exp(-3) - 1) / 2 + 1.5)
    self.assertAlmostEqual(losses[1] - losses[0], 0.1 * divergence, places=4)
    self.assertEqual(
      {name: x.shape[1:] for name, x in inputs[0].items()},
      {
        'observation': (4,),
        'action': (2,),
        'past_changes': (10, 4),
        'past_actions': (10, 2),
        'past_mask': (10,),
        'latent': (2,),
      },
    )

  def test_only_real_training_episodes_of_known_tasks_are_learned_from(self):
    seen = set()

    class Recording(planning.Dynamics):
      def _learn(self, batch):
        seen.update(batch.episode.tolist())
        return 0.0

    episodes = linear.episodes({0: 0.1}, count=10)
    episodes = episodes.replace(
      facts={'task': [0] * 6 + [1, 2, -1, 0], 'imagined': [False] * 9 + [True]}
    )
    with data.caught() as warnings:
      Recording(seed=0).fit(episodes, steps=5, held_out=0.75)
    self.assertRegex(' '.join(warnings), '1 imagined.* 20 steps of unknown')
    self.assertContainsSubset({6, 7}, seen)
    self.assertNoCommonElements({8, 9}, seen)
    self.assertLess(len(seen), 8)

  def test_later_fits_hold_out_the_same_episodes(self):
    seen = []

    class Recording(planning.Dynamics):
      def _learn(self, batch):
        seen[-1].update(batch.episode.tolist())
        return 0.0

    model, episodes = Recording(seed=0), linear.episodes({0: 0.1}, count=30)
    for count in (20, 20, 30):
      seen.append(set())
      model.fit(episodes[:count], steps=9, held_out=0.3)
    self.assertBetween(len(seen[0]), 8, 19)
    self.assertEqual(seen[0], seen[1])
    self.assertEqual(seen[0], seen[2] & set(range(20)))

  def test_bad_fits(self):
    episodes = linear.episodes()
    model = planning.Dynamics(history=0, seed=0)
    with self.assertRaisesRegex(relabel.InputError, 'Fit it first'):
      model.predict(planning.Windows(episodes))
    for message, observation in (
      ('no images', np.zeros((episodes.num_frames, 4, 4, 3), np.uint8)),
      ('infinite', episodes.observation + np.inf),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        model.fit(episodes.replace(observation=observation))
    model.fit(episodes.replace(action=episodes.action * [1, 0]), steps=1)
    for message, other in (
      ('Entry 1 of the action was constant', episodes),
      (r'these episodes have \[5\]', linear.episodes({5: 0.1})),
      ('these episodes have none', linear.episodes({-1: 0.1})),
      ('fields and sizes', episodes.replace(action=episodes.observation)),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        model.fit(other)

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'needs public data')
  def test_earl_five_steps_ahead(self):
    folder = pathlib.Path(os.environ['RELABEL_DATA']) / 'earl'
    episodes = relabel.load(folder / '*forward*.pkl')
    train, held = fitting.split(episodes, 0.25, np.random.default_rng(0))
    model = planning.Dynamics(seed=0)
    model.fit(train, steps=1500, held_out=0)
    self.assertLess(_error(model, planning.Windows(held, 5)), 1 / 3)


if __name__ == '__main__':
  absltest.main()
