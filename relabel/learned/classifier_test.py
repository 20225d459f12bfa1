"""Tests the classifier, and through it what all learned rewards share."""

import copy
import json
import pathlib
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import relabel
from relabel import learned
from relabel.learned import reward
from relabel.testing import buffers

_ROOT = pathlib.Path(__file__).parents[2]
_EPISODES = relabel.load(_ROOT / 'testdata' / 'tabletop.npz')
_EXAMPLES = _EPISODES.observation[_EPISODES.boundaries]
_LAYOUT = relabel.ConcatLayout(2)

_IN_A_GRAPH = """
import numpy as np, relabel, tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)
from tf_agents.drivers import dynamic_episode_driver
from tf_agents.environments import tf_py_environment
from tf_agents.policies import random_tf_policy

env = tf_py_environment.TFPyEnvironment(relabel.envs.Tabletop(seed=0))
specs = env.time_step_spec(), env.action_spec()
policy = random_tf_policy.RandomTFPolicy(*specs)
rescore = relabel.Rescore(relabel.learned.load('testdata/classifier_v1'))
buffer = relabel.HindsightReplayBuffer(
  policy.trajectory_spec, 1, 999, hindsight=None, rescore=rescore
)
observer = relabel.RelabelObserver(buffer, rescore)
driver = dynamic_episode_driver.DynamicEpisodeDriver(
  env, policy, [observer], num_episodes=2
)
tf.function(driver.run, autograph=False)()
observer.flush()
got = relabel.read_episodes(buffer)
want = relabel.apply(rescore, got)
np.testing.assert_allclose(got.reward, want.reward, atol=1e-5)
windows, _ = tf.function(lambda: buffer.get_next(4, 2), autograph=False)()
assert got.reward.any() and np.all(windows.reward[:, 0] != 0)
"""


class _Linear(tf.keras.Model):
  """A user's network. It counts its traces."""

  def __init__(self, outputs=1, activation=None):
    super().__init__()
    self.last = tf.keras.layers.Dense(outputs, activation)
    self.calls = 0

  def call(self, inputs):
    self.calls += 1
    return self.last(tf.concat(tf.nest.flatten(inputs), axis=-1))


class _OwnLayout(relabel.ConcatLayout):
  pass


def _fitted(episodes=_EPISODES, examples=_EXAMPLES, **options):
  model = learned.GoalClassifier(seed=0, **options)
  model.fit(episodes, examples, steps=2, held_out=0)
  return model


def _rewards(model, episodes=_EPISODES):
  return model(reward.steps_of(episodes))[0]


def _images(dtype=np.uint8):
  shape = (_EPISODES.num_frames, 40, 40, 6)
  pixels = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
  return _EPISODES.replace(observation=pixels)


class RewardTest(parameterized.TestCase):
  def test_only_a_chosen_threshold_ends_copies(self):
    self.assertFalse(learned.GoalClassifier().terminates)
    self.assertTrue(learned.GoalClassifier(threshold=0.9).terminates)
    self.assertTrue(learned.GoalClassifier(threshold=0.5).terminates)
    self.assertFalse(learned.GoalClassifier(threshold=None).terminates)
    path = _ROOT / 'testdata' / 'classifier_v1'
    hindsight = relabel.Hindsight(_LAYOUT, learned.load(path), relabel.Final())
    self.assertFalse(hindsight.terminate)
    self.assertTrue(learned.load(path, threshold=0.9).terminates)

  def test_outputs_and_threshold(self):
    logit = _rewards(_fitted())
    chance = 1 / (1 + np.exp(-logit))
    limit = float(np.median(chance)) + 1e-5
    model = _fitted(output='probability', threshold=limit)
    got, success = model(reward.steps_of(_EPISODES))
    np.testing.assert_allclose(got, chance, atol=1e-6)
    np.testing.assert_array_equal(success, chance >= limit)

  def test_hindsight_scores_copies_under_their_new_goals(self):
    model = _fitted(examples=None, layout=_LAYOUT, threshold=None)
    hindsight = relabel.Hindsight(
      _LAYOUT, model, relabel.Final(), keep_original=False
    )
    scored = relabel.apply(relabel.Rescore(model), _EPISODES)
    copies = relabel.apply(hindsight, scored)
    got = np.delete(copies.reward, copies.boundaries)
    np.testing.assert_allclose(got, _rewards(model, copies), atol=1e-5)
    self.assertFalse(np.allclose(copies.reward, scored.reward, atol=1e-3))

  def test_a_buffer_trains_its_reward_and_never_goes_stale(self):
    model = learned.GoalClassifier(seed=0, learning_rate=0.01)
    buffer = relabel.HindsightReplayBuffer(
      buffers.spec_of(_EPISODES.frames),
      1,
      999,
      hindsight=None,
      rescore=relabel.Rescore(model),
    )
    buffer.add_episodes(_EPISODES)
    seen = []
    for _ in range(2):
      model.update(buffer, _EXAMPLES, steps=9)
      seen.append(relabel.apply(relabel.Rescore(model), _EPISODES).reward)
      windows, info = buffer.sample(50)
      np.testing.assert_allclose(
        windows.reward[:, 0], seen[-1][info.ids], atol=1e-5
      )
    self.assertFalse(np.allclose(*seen, atol=1e-3))

  def test_a_live_buffer_is_searched_for_a_rare_goal(self):
    index = np.zeros(_EPISODES.num_frames, np.int32)
    episodes = _EPISODES.replace(
      observation={'x': _EPISODES.observation, 'goal': index}
    )
    model = learned.GoalClassifier(
      goal_index='goal', num_goals=2, batch_size=16, seed=0
    )
    buffer = buffers.uniform(episodes.frames, length=episodes.num_frames)
    relabel.add_episodes(buffer, episodes)
    examples = [{'x': _EXAMPLES}] * 2
    with self.assertRaisesRegex(relabel.InputError, 'no negatives for goal 1'):
      model.update(buffer, examples)
    index[:3] = 1
    relabel.add_episodes(buffer, episodes)
    self.assertGreater(model.update(buffer, examples), 0)

  def test_works_inside_a_graph_with_one_thread(self):
    done = subprocess.run(
      [sys.executable, '-c', _IN_A_GRAPH],
      cwd=_ROOT,
      capture_output=True,
      text=True,
      timeout=300,
    )
    self.assertEqual(done.returncode, 0, done.stderr)

  def test_no_size_of_batch_is_traced_again(self):
    network = _Linear()
    model = _fitted(network=network)
    calls = network.calls
    for count in range(1, 5):
      _rewards(model, _EPISODES[:count])
      model.update(_EPISODES, _EXAMPLES)
    self.assertEqual(network.calls, calls)

  def test_images_are_scored_in_pieces(self):
    episodes = _images()
    model = _fitted(
      episodes, None, layout=relabel.ConcatLayout(3), batch_size=2
    )
    self.assertLess(model._piece_size(), episodes.num_frames - len(episodes))
    each = np.concatenate([_rewards(model, one) for one in episodes])
    np.testing.assert_allclose(_rewards(model, episodes), each, atol=1e-4)
    with self.assertRaisesRegex(relabel.InputError, 'fitted to uint8'):
      _rewards(model, _images(np.float32))

  def test_training_mixes_observations_actions_and_labels_alike(self):
    # Both inputs equal the label, so mixed ones must equal the mixed label.
    seen = []

    class Recorder(_Linear):
      def call(self, inputs, training=False):
        if training:
          both = [inputs['observation'], inputs['action']]
          tf.numpy_function(lambda *x: seen.append(x), both, [])
        return super().call(inputs)

    network = Recorder()
    model = learned.GoalClassifier(
      use_action=True, network=network, learning_rate=1e-9, seed=0
    )
    ones, zeros = np.ones((1, 1)), np.zeros((1, 1))
    loss = model.update(None, (ones, ones), negatives=(zeros, zeros))
    ((observation, action),) = seen
    np.testing.assert_array_equal(observation, action)
    label = (observation + 1) / 2  # Undoes the scaling.
    self.assertBetween(np.mean((label > 0.01) & (label < 0.99)), 0.3, 0.7)
    logit = network({'observation': observation, 'action': action}).numpy()
    want = np.mean(np.logaddexp(0, logit) - label * logit)
    self.assertAlmostEqual(loss, want, places=5)

  @parameterized.parameters(
    ('no positives', {}, None),
    ('one row for each', {}, _EXAMPLES[:0]),
    ('differ from the negatives', {}, _EXAMPLES[:, :3]),
    ('NaN', {}, _EXAMPLES * np.nan),
    ('not Episodes', {}, _EPISODES),
    ('the pair', {'use_action': True}, _EXAMPLES),
    ('only 6 entries', {'columns': [6]}, _EXAMPLES),
    ('no array', {'keys': ['image']}, _EXAMPLES),
    ('together', {'num_goals': 2}, _EXAMPLES),
    ('output must be', {'output': 'odds'}, _EXAMPLES),
    ('a row of numbers', {'discretize': lambda x: 1}, _EXAMPLES),
  )
  def test_bad_input(self, text, options, examples):
    with self.assertRaisesRegex(relabel.InputError, text):
      _fitted(examples=examples, **options)

  @parameterized.parameters('sigmoid', 'softmax')
  def test_a_network_of_probabilities_is_refused(self, activation):
    with self.assertRaisesRegex(relabel.InputError, 'must return logits'):
      _fitted(network=_Linear(1, activation))
    index = np.arange(_EPISODES.num_frames) % 2
    with self.assertRaisesRegex(relabel.InputError, 'must return logits'):
      _fitted(
        _EPISODES.replace(observation={'x': _EPISODES.observation, 'i': index}),
        [{'x': _EXAMPLES}] * 2,
        goal_index='i',
        num_goals=2,
        network=[_Linear(), _Linear(1, activation)],
      )

  def test_logits_take_episodes(self):
    model = _fitted()
    scored = relabel.apply(relabel.Rescore(model), _EPISODES)
    np.testing.assert_allclose(
      model.logits(_EPISODES),
      np.delete(scored.reward, scored.boundaries),
      atol=1e-6,
    )
    for call in (model, model.logits):
      with self.assertRaisesRegex(relabel.InputError, 'Pass Episodes'):
        call(_EXAMPLES)

  def test_bad_use(self):
    with self.assertRaisesRegex(relabel.InputError, 'not been fitted'):
      _rewards(learned.GoalClassifier())
    with self.assertRaisesRegex(relabel.InputError, 'one logit'):
      _fitted(network=_Linear(2))
    with self.assertRaisesRegex(relabel.InputError, 'fitted to the inputs'):
      _rewards(_fitted(), _EPISODES.replace(observation=_EPISODES.action))


class SavingTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.file = self.folder / 'model.npz'

  def test_version_1_still_loads(self):
    folder = _ROOT / 'testdata' / 'classifier_v1'
    got = _rewards(learned.load(folder), _EPISODES[0])
    np.testing.assert_allclose(
      got, np.loadtxt(folder / 'logits.txt'), atol=1e-4
    )

  def test_a_classifier_for_each_goal_comes_back(self):
    index = np.arange(_EPISODES.num_frames) % 3
    episodes = _EPISODES.replace(
      observation={'x': _EPISODES.observation, 'goal': index}
    )
    model = _fitted(
      episodes, [{'x': _EXAMPLES}] * 3, goal_index='goal', num_goals=3
    )
    model.save(self.folder / 'new')
    loaded = learned.load(self.folder / 'new')
    np.testing.assert_array_equal(
      _rewards(loaded, episodes), _rewards(model, episodes)
    )
    self.assertGreater(loaded.update(episodes, [{'x': _EXAMPLES}] * 3), 0)

  @parameterized.parameters(
    (copy.deepcopy,), (lambda model: pickle.loads(pickle.dumps(model)),)
  )
  def test_a_copy_has_weights_of_its_own(self, clone):
    model = _fitted(layout=_OwnLayout(2), discretize=np.sign)
    twin, first = clone(model), _rewards(model)
    model.update(_EPISODES, steps=3)
    np.testing.assert_array_equal(_rewards(twin), first)
    second = _rewards(model)
    twin.update(_EPISODES, steps=3)
    self.assertFalse(np.array_equal(_rewards(twin), first))
    np.testing.assert_array_equal(_rewards(model), second)
    with self.assertRaisesRegex(relabel.InputError, 'copied or pickled'):
      clone(learned.GoalClassifier(network=_Linear()))

  def test_a_copy_of_a_new_model_keeps_its_seed(self):
    twin = copy.deepcopy(learned.GoalClassifier(seed=0))
    twin.fit(_EPISODES, _EXAMPLES, steps=2, held_out=0)
    np.testing.assert_array_equal(_rewards(twin), _rewards(_fitted()))

  def test_load_keeps_the_inputs_and_asks_for_discretize(self):
    model = _fitted(columns=[0, 1], discretize=np.sign)
    model.save(self.folder)
    with self.assertRaisesRegex(relabel.InputError, 'discretize of your own'):
      learned.load(self.folder)
    with self.assertRaisesRegex(relabel.InputError, 'fitted with columns'):
      learned.load(self.folder, discretize=np.sign, columns=[2, 3])
    loaded = learned.load(
      self.folder, discretize=None, columns=(0, 1), threshold=0.9
    )
    np.testing.assert_array_equal(_rewards(loaded), _rewards(model))

  def test_own_code_is_passed_to_load(self):
    model = _fitted(network=_Linear(), layout=_OwnLayout(2))
    model.save(self.folder)
    with self.assertRaisesRegex(relabel.InputError, 'network of your own'):
      learned.load(self.folder)
    with self.assertRaisesRegex(relabel.InputError, 'layout of your own'):
      learned.load(self.folder, network=_Linear())
    loaded = learned.load(self.folder, network=_Linear(), layout=_OwnLayout(2))
    np.testing.assert_array_equal(_rewards(loaded), _rewards(model))
    with self.assertRaisesRegex(relabel.InputError, 'exists'):
      model.save(self.folder)

  @parameterized.parameters(
    ('Upgrade', {'model_version': 3}),
    ('damaged', {'header': np.array([{}], object)}),
    ('damaged', {'header': '[]'}),
    ('none of', {'header': json.dumps({'kind': 'os.path'})}),
    ('shapes', {'weights/0': np.zeros(3)}),
  )
  def test_bad_files(self, text, changes):
    with np.load(_ROOT / 'testdata' / 'classifier_v1' / 'model.npz') as file:
      np.savez(self.file, **{**file, **changes})
    with self.assertRaisesRegex(relabel.InputError, text):
      learned.load(self.folder)
    self.file.write_bytes(self.file.read_bytes()[:999])
    with self.assertRaisesRegex(relabel.InputError, 'damaged'):
      learned.load(self.folder)


if __name__ == '__main__':
  absltest.main()
