"""Tests of both discriminators, against plain loops."""

import copy
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import learned
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.learned import reward
from relabel.testing import buffers

# isort: split
import tensorflow as tf


def _episodes(seed, lengths=(2, 7, 3, 6, 2, 9), filler=(3, 4)):
  random, count = np.random.default_rng(seed), sum(lengths)
  kinds = [[FIRST, *[MID] * (n - 2), LAST] for n in lengths]
  kinds = np.concatenate(kinds).astype(np.int32)
  frames = Frames(
    step_type=kinds,
    observation=random.normal(size=(count, 2)).astype(np.float32),
    action=random.integers(9, size=count),
    policy_info=(),
    next_step_type=np.roll(kinds, -1),
    reward=np.where(kinds == LAST, 0, -7).astype(np.float32),
    discount=np.ones(count, np.float32),
  )
  return relabel.Episodes(
    frames,
    lengths,
    extras={'image': random.integers(256, size=(count, 4, 4, 3), dtype='u1')},
    facts={'filler': np.isin(np.arange(len(lengths)), filler)},
  )


def _rescored(model, episodes):
  return relabel.apply(relabel.Rescore(model), episodes).reward


def _by_loop(episodes, score):
  """Calls `score(episode, t, its last real frame)` for each real step."""
  result = []
  for episode in episodes:
    last = episode.num_frames - 1 - int(episode.facts['filler'][0])
    result += [score(episode, t, last) for t in range(last)]
    result += episode.reward[last:].tolist()
  return result


def _network(model, **row):
  inputs = {name: tf.constant(np.array([x])) for name, x in row.items()}
  return model.network(model._scaled(inputs))


def _reloaded(model, **given):
  with tempfile.TemporaryDirectory() as folder:
    model.save(folder)
    return learned.load(folder, **given)


def _stored(kind, episodes):
  if kind == 'uniform':
    buffer = buffers.uniform(episodes.frames, length=99)
    relabel.add_episodes(buffer, episodes)
    return buffer
  if kind == 'hindsight':
    spec = buffers.spec_of(episodes.frames)
    buffer = relabel.HindsightReplayBuffer(spec, 1, 99, hindsight=None)
    buffer.add_episodes(episodes)
    return buffer
  return episodes


class VersionTest(parameterized.TestCase):
  @parameterized.parameters(
    'discriminator_v1', 'third_person_v1', 'third_person_v2'
  )
  def test_stored_models_still_load(self, name):
    folder = pathlib.Path(relabel.__file__).parents[1] / 'testdata' / name
    np.testing.assert_allclose(
      learned.load(folder).logits(_episodes(3)),
      np.loadtxt(folder / 'logits.txt'),
      atol=1e-4,
    )

  @parameterized.parameters(
    ('third_person_v1', lambda logit: 1 / (1 + np.exp(-logit))),
    ('third_person_v2', lambda logit: np.log1p(np.exp(logit))),
  )
  def test_stored_models_keep_their_rewards(self, name, output):
    folder = pathlib.Path(relabel.__file__).parents[1] / 'testdata' / name
    rewards, _ = learned.load(folder)(reward.steps_of(_episodes(3)))
    expected = output(np.loadtxt(folder / 'logits.txt'))
    np.testing.assert_allclose(rewards, expected, atol=1e-4)


class DiscriminatorTest(parameterized.TestCase):
  @parameterized.parameters((False, False), (True, False), (False, True))
  def test_rewards_line_up_and_survive_saving(self, use_action, use_time):
    model = learned.Discriminator(
      use_action=use_action, use_time=use_time, seed=0
    )
    model.fit(_episodes(0), _episodes(1), steps=2)

    def score(episode, t, _):
      row = {'observation': episode.observation[t + 1]}
      if use_action:
        row = {
          'observation': episode.observation[t],
          'action': [episode.action[t]],
        }
      if use_time:
        row['time'] = [t]
      logit = float(_network(model, **row)[0, 0])
      return -np.log(1 - 1 / (1 + np.exp(-logit)))

    episodes = _episodes(2)
    actual = _rescored(model, episodes)
    np.testing.assert_allclose(actual, _by_loop(episodes, score), rtol=1e-4)
    np.testing.assert_array_equal(_rescored(_reloaded(model), episodes), actual)

  @parameterized.product(
    kind=('episodes', 'uniform', 'hindsight'), use_action=(False, True)
  )
  def test_update_sees_what_scoring_does(self, kind, use_action):
    seen = []

    class Recording(learned.Discriminator):
      def _train(self, inputs, *targets):
        seen.append((inputs, *targets))
        return super()._train(inputs, *targets)

    def rows(inputs, chosen=slice(None)):
      return set(map(tuple, np.hstack(list(inputs.values()))[chosen]))

    novice, expert = (
      _episodes(i, filler=()).replace(extras={}) for i in (0, 1)
    )
    replay = _stored(kind, novice)
    model = Recording(use_action=use_action, batch_size=50, seed=0)
    self.assertGreater(model.update(replay, expert, steps=9), 0)
    self.assertEqual([len(labels) for _, labels in seen], [100] * 9)
    for label, episodes in enumerate((novice, expert)):
      self.assertEqual(
        set().union(*(rows(x, labels == label) for x, labels in seen)),
        rows(model._inputs(reward.steps_of(episodes))),
      )

  def test_a_buffer_has_no_time_index(self):
    buffer = buffers.uniform(_episodes(0).frames, length=99)
    with self.assertRaisesRegex(relabel.InputError, 'no time index'):
      learned.Discriminator(use_time=True).update(buffer, _episodes(1))

  def test_bad_input(self):
    episodes = _episodes(0)
    model = learned.Discriminator(use_time=True)
    for expert, message in (
      (episodes.observation, 'must be Episodes'),
      (episodes[:0], 'no step'),
      (episodes[4], 'no step'),
      (episodes.replace(observation=episodes.observation[:, :1]), 'differ'),
      (episodes.replace(facts={'headless': [True] * 6}), 'time index'),
    ):
      with self.assertRaisesRegex(relabel.InputError, message):
        model.fit(episodes, expert)


class ThirdPersonTest(parameterized.TestCase):
  def fitted(self, **options):
    model = learned.ThirdPersonDiscriminator(seed=0, **options)
    model.fit(_episodes(0), _episodes(1), _episodes(2), steps=2)
    return model

  @parameterized.parameters(('extras/image', 3), ('observation', 1))
  def test_rewards_line_up_and_survive_saving(self, images, gap):
    model = self.fitted(images=images, gap=gap)

    def score(episode, t, last):
      seen = episode.extras['image'] if gap == 3 else episode.observation
      logit, _ = _network(model, first=seen[t], second=seen[min(t + gap, last)])
      return -np.log(1 - 1 / (1 + np.exp(-float(logit[0]))))

    episodes = _episodes(3)
    actual = _rescored(model, episodes)
    np.testing.assert_allclose(actual, _by_loop(episodes, score), rtol=1e-4)
    np.testing.assert_array_equal(_rescored(_reloaded(model), episodes), actual)

  @parameterized.parameters(0.2, 0.0)
  def test_only_the_encoder_gets_the_domain_gradient_reversed(self, weight):
    model = self.fitted(domain_weight=weight)
    net = model.network
    steps = reward.steps_of(_episodes(3))
    inputs = model._scaled(model._tensors(model._inputs(steps)))
    labels = np.random.default_rng(0).integers(2, size=(2, len(steps)))
    classes, domains = tf.constant(labels, tf.float32)
    entropy = tf.nn.sigmoid_cross_entropy_with_logits
    with tf.GradientTape(persistent=True) as tape:
      loss = model._loss(inputs, classes, domains)
      a, b = (net.encoder({'image': inputs[k]}) for k in ('first', 'second'))
      logits = net.class_head(tf.concat([a, b], 1))[:, 0]
      class_loss = tf.reduce_mean(entropy(classes, logits))
      domain_loss = tf.reduce_mean(entropy(domains, net.domain_head(a)[:, 0]))
      for_encoder = class_loss - weight * domain_loss
    for part, plain in (
      (net.encoder, for_encoder),
      (net.class_head, class_loss),
      (net.domain_head, domain_loss),
    ):
      for variable in part.trainable_variables:
        expected = tape.gradient(plain, variable).numpy()
        self.assertGreater(np.abs(expected).max(), 0)
        np.testing.assert_allclose(
          tape.gradient(loss, variable), expected, atol=1e-5, rtol=1e-3
        )

  @parameterized.parameters('fit', 'episodes', 'uniform', 'hindsight')
  def test_every_pair_comes_with_its_class_and_domain(self, source):
    seen = []

    class Recording(learned.ThirdPersonDiscriminator):
      def _train(self, inputs, *targets):
        frames = (inputs[name][:, 0] for name in ('first', 'second'))
        seen.extend(zip(*frames, *targets, strict=True))
        return super()._train(inputs, *targets)

    kinds, expected = [_episodes(seed) for seed in range(3)], []
    if source in ('uniform', 'hindsight'):
      kinds[0] = _episodes(0, filler=()).replace(extras={})
    for episodes, labels in zip(kinds, ((0, 0), (1, 1), (0, 1)), strict=True):
      for episode in episodes:
        x = episode.observation[
          : episode.num_frames - episode.facts['filler'][0]
        ]
        expected += [
          (x[t, 0], x[min(t + 3, len(x) - 1), 0], *labels)
          for t in range(len(x) - 1)
        ]
    model = Recording(images='observation', seed=0)
    if source == 'fit':
      model.fit(*kinds, steps=30, held_out=0)
    else:
      model.update(_stored(source, kinds[0]), *kinds[1:], steps=30)
    self.assertLen(seen, 30 * 64)
    self.assertEqual(set(seen), set(expected))

  def test_many_novice_episodes_dont_crowd_out_the_expert(self):
    labels, shares = [], []

    class Recording(learned.ThirdPersonDiscriminator):
      def _train(self, inputs, classes, domains):
        labels.extend(classes + domains)
        return 0.0

    Recording(images='observation', seed=0).fit(
      _episodes(0, lengths=(9,) * 100),
      _episodes(1),
      _episodes(2),
      progress=lambda share, _: shares.append(share),
    )
    np.testing.assert_allclose(shares, np.arange(1, 201) / 200)
    _, counts = np.unique(labels, return_counts=True)
    np.testing.assert_allclose(counts, [200 * 64 / 3] * 3, rtol=0.06)

  def test_it_scores_with_the_average_of_its_weights(self):
    trained = []

    class Recording(learned.ThirdPersonDiscriminator):
      def _train(self, inputs, *targets):
        loss = super()._train(inputs, *targets)
        trained.append(self.network.get_weights()[0])
        return loss

    model = Recording(images='observation', seed=0)
    model.fit(*map(_episodes, range(3)), steps=2)
    model.update(*map(_episodes, range(3)))
    expected = np.average(trained, axis=0, weights=[1, 4, 10])
    np.testing.assert_allclose(model.network.weights[0], expected, atol=1e-6)

  def test_pictures_without_channels_get_a_warning(self):
    kinds = [
      each.replace(extras={'image': each.extras['image'][..., 0]})
      for each in map(_episodes, range(3))
    ]
    with self.assertWarnsRegex(relabel.RelabelWarning, 'neither augmented'):
      learned.ThirdPersonDiscriminator().fit(*kinds, steps=1)

  def test_a_seed_fixes_the_augmentation(self):
    a, b, plain = (
      self.fitted(augment=augment).logits(_episodes(3))
      for augment in (True, True, False)
    )
    np.testing.assert_array_equal(a, b)
    self.assertFalse(np.allclose(a, plain))

  def test_copies_keep_the_weights_and_settings(self):
    model, episodes = self.fitted(batch_size=7, output='logit'), _episodes(3)
    twin = copy.deepcopy(model)
    np.testing.assert_array_equal(
      _rescored(twin, episodes), _rescored(model, episodes)
    )
    self.assertEqual(twin._batch_size, 7)
    with self.assertRaisesRegex(relabel.InputError, 'fitted with gap=3'):
      _reloaded(model, gap=1)

  def test_an_encoder_of_your_own(self):
    def encoder():
      image = tf.keras.Input((4, 4, 3))
      features = tf.keras.layers.Dense(5)(tf.keras.layers.Flatten()(image))
      return tf.keras.Model({'image': image}, features)

    model, episodes = self.fitted(network=encoder()), _episodes(3)
    np.testing.assert_array_equal(
      _rescored(_reloaded(model, network=encoder()), episodes),
      _rescored(model, episodes),
    )

  def test_bad_input(self):
    with self.assertRaisesRegex(relabel.InputError, 'extras/KEY'):
      learned.ThirdPersonDiscriminator(images='image')
    with self.assertRaisesRegex(relabel.InputError, 'only.*extras/image'):
      self.fitted(images='extras/pixels')
    buffer = _stored('uniform', _episodes(0).replace(extras={}))
    with self.assertRaisesRegex(relabel.InputError, 'keep no extras'):
      self.fitted().update(buffer, _episodes(1), _episodes(2))


if __name__ == '__main__':
  absltest.main()
