"""Tests RLDS against TensorFlow Datasets."""

import json
import os
import pathlib
import sys

import numpy as np
import tree
from absl.testing import absltest

import relabel
from relabel.episodes import nest
from relabel.formats import files
from relabel.testing import damage, data

os.environ['NO_GCE_CHECK'] = 'true'  # TensorFlow reads it on import.

import tensorflow_datasets as tfds

F = tfds.features
FLAGS = {'is_first': np.bool_, 'is_last': np.bool_, 'is_terminal': np.bool_}


def steps_of(size, terminal=False, **columns):
  position = np.arange(size)
  return {
    'observation': position.astype(np.float32),
    'is_first': position == 0,
    'is_last': position == size - 1,
    'is_terminal': (position == size - 1) & terminal,
    **columns,
  }


def read_with_tfds(path, split):
  builder = tfds.builder_from_directory(path)
  config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
  for episode in builder.as_dataset(split, read_config=config):
    steps = next(iter(episode.pop('steps').batch(1000)))
    yield tree.map_structure(lambda x: x.numpy(), (steps, episode))


class RldsTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.path = pathlib.Path(self.create_tempdir().full_path, 'walk', '1.0.0')
    self.path.mkdir(parents=True)

  def write_with_tfds(self, splits, steps=None, storage='tfrecord', **facts):
    steps = {'observation': np.float32, **FLAGS, **(steps or {})}
    features = F.FeaturesDict({'steps': F.Dataset(steps), **facts})
    identity = tfds.core.DatasetIdentity(
      'walk', tfds.core.Version('1.0.0'), str(self.path), __name__
    )
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, 2, file_format=storage)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()
    return features

  def edit(self, name, old, new):
    file = self.path / name
    self.assertIn(old, file.read_text())
    file.write_text(file.read_text().replace(old, new))

  def assert_equal(self, got, want):
    np.testing.assert_array_equal(got, np.asarray(want, order='C'), strict=True)

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'no public data')
  def test_bridge(self):
    path = pathlib.Path(os.environ['RELABEL_DATA'], 'rlds', 'bridge')
    got = relabel.load(path)
    ((steps, _),) = read_with_tfds(path / '1.0.0', 'train')
    self.assertLen(got, 1)
    self.assertEqual(got.discount.tolist(), [1, 0, 1])
    for name in ('observation', 'action', 'reward'):
      tree.map_structure(self.assert_equal, getattr(got, name), steps[name])

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'no public data')
  def test_real_last_actions_survive_in_every_format(self):
    path = pathlib.Path(os.environ['RELABEL_DATA'], 'bridge')
    self.assertLen(relabel.load(path), 50)
    got = relabel.load(path, split='val')
    want = [steps for steps, _ in read_with_tfds(path / '1.0.0', 'val')]
    self.assert_equal(got.action, np.concatenate([s['action'] for s in want]))
    self.assert_converts(got[:2])

  def assert_converts(self, episodes):
    self.assertTrue((episodes.action[-1] != episodes.action[-2]).any())
    for name, kind in files.WRITABLE.items():
      path = self.path.parent.parent / f'{name}{kind.suffix or ""}'
      with data.caught():
        relabel.save(episodes, path, format=name)
        self.assert_equal(relabel.load(path).action, episodes.action)

  def test_an_episode_cut_short_keeps_its_last_action(self):
    action = np.float32([4, 5, 6])
    steps = steps_of(3, action=action, is_last=np.zeros(3, bool))
    self.write_with_tfds({'train': [{'steps': steps}]}, {'action': np.float32})
    got = relabel.load(self.path)
    self.assert_equal(got.action, action)
    self.assert_converts(got)

  def test_a_dummy_last_step_is_never_a_goal(self):
    def episode(places, terminal):
      at = np.float32(places)
      return {'steps': steps_of(3, terminal, observation=at, action=at + 1)}

    episodes = [
      episode([1, 2, 0], True),
      episode([3, 4, 0], False),
      episode([0, 5, 0], True),  # Here 0 is a place.
    ]
    self.write_with_tfds({'train': episodes}, {'action': np.float32})
    with data.caught() as warnings:
      got = relabel.load(self.path)
    self.assertEqual(got.observation.tolist(), [1, 2, 2, 3, 4, 0, 5, 0])
    self.assertEqual(got.action.tolist(), [2, 3, 3, 4, 5, 1, 6, 1])
    self.assertEqual(got.discount.tolist(), [1, 0, 1, 1, 1, 1, 0, 1])
    self.assertEqual(got.facts['filler'].tolist(), [True, False, False])
    self.assertEqual(got.fragments, {'filler': 1, 'cut_short': 1})
    self.assertRegex(warnings[0], "2 episodes .*{'is_last': 'is_last'}")
    real = relabel.load(self.path, columns={'is_last': 'is_last'})
    self.assertEqual(real.observation.tolist(), [1, 2, 0, 3, 4, 0, 0, 5, 0])
    ours = self.path.parent / 'ours'
    relabel.save(real, ours, format='rlds')
    damage.assert_same(relabel.load(ours), real)
    mapped = relabel.load(ours, columns={'extras/pay': 'reward'})
    self.assert_equal(mapped.observation, real.observation)

  def write_without_is_last(self, rewards, **more):
    episodes = [
      {'steps': steps_of(3, reward=np.float32(paid), **more)}
      for paid in rewards
    ]
    self.write_with_tfds({'train': episodes}, {'reward': np.float32})
    self.edit(
      'features.json', '"is_last"', '"is_first"'
    )  # The later one stays.
    features = json.loads((self.path / 'features.json').read_text())
    (self.path / 'features.json').write_text(json.dumps(features))

  def test_the_only_reward_in_an_unmarked_last_row_is_a_terminal_step(self):
    self.write_without_is_last([[0, 0, 1], [0, 0, 0]])
    with data.caught() as warnings:
      got = relabel.load(self.path)
    self.assertEmpty(warnings)
    self.assertEqual(got.observation.tolist(), [0, 1, 2, 2, 0, 1, 2])
    self.assertEqual(got.reward.tolist(), [0, 0, 1, 0, 0, 0, 0])
    self.assertEqual(got.discount.tolist(), [1, 1, 0, 1, 1, 1, 1])
    self.assertEqual(got.facts['filler'].tolist(), [True, False])

  def test_a_paid_terminal_row_with_no_is_last_is_a_step(self):
    self.write_without_is_last([[2, 0, 1]], terminal=True)
    got = relabel.load(self.path)
    self.assertEqual(got.reward.tolist(), [2, 0, 1, 0])
    self.assertEqual(got.discount.tolist(), [1, 1, 0, 1])

  def test_rewards_in_other_rows_leave_the_last_row_a_boundary(self):
    self.write_without_is_last([[0, 0, 1], [0, 0, 0], [1, 0, 0]])
    with data.caught() as warnings:
      got = relabel.load(self.path)
    self.assertEqual(got.discount.tolist(), [1] * 9)
    self.assertIn('1 episodes have a reward on their last', warnings[0])

  def test_repeated_text_is_held_once(self):
    steps = steps_of(3, task=['open ' * 99] * 3)
    episodes = [{'steps': steps}] * 3
    self.write_with_tfds({'train': episodes}, {'task': F.Text()})
    task = relabel.load(self.path).extras['task']
    self.assertEqual(task.tolist(), [b'open ' * 99] * 9)
    self.assertLen(set(map(id, task)), 1)

  def test_the_last_discount_is_ignored(self):
    episodes = [
      {'steps': steps_of(2, discount=np.float32([0.5, last]))}
      for last in (0, np.nan)
    ]
    self.write_with_tfds({'train': episodes}, {'discount': np.float32})
    got = relabel.load(self.path)
    self.assertEqual(got.discount.tolist(), [0.5, 1, 0.5, 1])
    self.assertEmpty(got.fragments)
    got = relabel.load(self.path, boundary_terminates=True)
    self.assertEqual(got.discount.tolist(), [0, 1, 0.5, 1])

  def test_splits_are_chosen_and_empty_ones_skipped(self):
    two, three = {'steps': steps_of(2)}, {'steps': steps_of(3)}
    self.write_with_tfds({'none': [], 'train': [two], 'val': [three]})
    for split, want in {None: [2, 3], 'val': [3], 'none': []}.items():
      got = relabel.load(self.path, split=split)
      self.assertEqual(got.lengths.tolist(), want)
    with self.assertRaisesRegex(relabel.InputError, 'of none, train, val'):
      relabel.load(self.path, split='test')

  def test_the_advice_on_other_storage_works(self):
    episodes = {'train': [{'steps': steps_of(3)}]}
    self.write_with_tfds(episodes, storage='array_record')
    with self.assertRaisesRegex(relabel.InputError, 'as_data_source.*Sequent'):
      relabel.load(self.path)
    splits = tfds.builder_from_directory(self.path).as_data_source()
    self.path = pathlib.Path(self.create_tempdir().full_path)
    self.write_with_tfds({name: list(rows) for name, rows in splits.items()})
    self.assertEqual(relabel.load(self.path).observation.tolist(), [0, 1, 2])

  def test_reads_what_tfds_writes(self):
    rng = np.random.default_rng(0)
    features = {
      'action': F.Tensor(shape=(2,), dtype=np.float64, encoding='zlib'),
      'reward': np.float32,
      'discount': np.float32,
      'photo': F.Image(shape=(None, None, 3), encoding_format='jpeg'),
      'depth': F.Image(shape=(4, 5, 1), dtype=np.float32),
      'wide': F.Image(shape=(4, 5, 1), dtype=np.uint16),
      'language': F.Text(),
      'label': F.ClassLabel(names=['a', 'b']),
      'count': F.Tensor(shape=(), dtype=np.int16, encoding='bytes'),
    }

    def episode(size):
      steps = steps_of(
        size,
        terminal=size % 2 == 0,
        action=rng.random((size, 2)),
        reward=np.float32([*rng.random(size - 1), 0]),
        discount=np.float32([0.5] * (size - 1) + [1]),
        photo=rng.integers(256, size=(size, 8, 8, 3), dtype=np.uint8),
        depth=rng.random((size, 4, 5, 1), np.float32),
        wide=rng.integers(2**16, size=(size, 4, 5, 1), dtype=np.uint16),
        language=[f'é {size}'] * size,
        label=rng.integers(2, size=size),
        count=np.arange(size, dtype=np.int16),
      )
      return {'steps': steps, 'task': 'push', 'meta': {'size': size}}

    splits = {'test': [episode(3)], 'train': [episode(n) for n in (2, 5, 4)]}
    self.write_with_tfds(
      splits, features, task=F.Text(), meta={'size': np.int32}
    )
    with data.caught() as warnings:
      got = relabel.load(self.path.parent)
    self.assertEmpty(warnings)
    self.assertEqual(got.facts['split'].tolist(), ['test'] + ['train'] * 3)
    self.assertEqual(got.facts['id'].tolist(), [0, 1, 2, 3])
    self.assertEqual(got.facts['stored_task'].tolist(), [b'push'] * 4)
    self.assert_equal(got.facts['meta/size'], np.int32([3, 2, 5, 4]))
    self.assertEqual(got.discount[got.boundaries - 1].tolist(), [0.5, 0] * 2)
    want = [s for name in splits for s, _ in read_with_tfds(self.path, name)]
    for ours, theirs in zip(got, want, strict=True):
      columns = {**ours.frames._asdict(), **ours.extras}
      for name in {*features, 'observation'} - {'discount'}:
        self.assert_equal(columns[name], theirs[name])

  def test_tfds_reads_what_we_write(self):
    want = data.World(3, 'dict').episodes([2, 3, 1, 4])
    rng, size = np.random.default_rng(0), want.num_frames
    extras = {
      'image': rng.integers(256, size=(size, 4, 4, 3), dtype=np.uint8),
      'stack': rng.integers(256, size=(size, 4, 4, 6), dtype=np.uint8),
      'text': np.array([b'a\0'] * size, object),
      'double': rng.random(size),
      'half': rng.random(size).astype(np.float16),
      'large': rng.integers(2**63, 2**64, size, np.uint64),
    }
    facts = {'split': np.array(['val', 'val', 'train', 'train'])}
    want = want.replace(extras=extras, facts={**facts, 'goal': rng.random(4)})
    relabel.save(want, self.path, format='rlds')
    got = [e for s in ('val', 'train') for e in read_with_tfds(self.path, s)]
    ends = []
    for ours, (steps, facts) in zip(want, got, strict=True):
      stored = nest.named(steps)
      for name, column in nest.named(
        {**ours.frames._asdict(), **ours.extras}
      ).items():
        if 'step_type' not in name:
          name = name.replace('/0', '/_index_0').replace('/1', '/_index_1')
          self.assert_equal(stored[name], column)
      self.assert_equal(steps['is_first'], ours.step_type == 0)
      self.assert_equal(steps['is_last'], ours.step_type == 2)
      self.assertEqual(steps['is_terminal'].sum(), ours.discount[-2] == 0)
      ends.append(steps['is_terminal'][-1])
      for name in ('id', 'filler', 'goal'):
        self.assert_equal(facts[name], ours.facts[name][0])
    self.assertEqual(set(ends), {False, True})
    damage.assert_same(relabel.load(self.path), want)

  def test_older_features_file(self):
    features = self.write_with_tfds({'train': [{'steps': steps_of(3)}]})
    want = relabel.load(self.path)

    def plain(name, content):
      name = f'tensorflow_datasets.core.features.{name}'
      return {'type': name, 'content': content}

    steps = {
      name: plain('feature.Tensor', {'shape': [], 'dtype': column.dtype.name})
      for name, column in steps_of(3).items()
    }
    group = 'features_dict.FeaturesDict'
    steps = {'feature': plain(group, steps), 'length': None}
    oldest = plain(group, {'steps': plain('dataset_feature.Dataset', steps)})
    for content in (features.to_json(), oldest):
      F.FeatureConnector.from_json(json.loads(json.dumps(content)))
      (self.path / 'features.json').write_text(json.dumps(content))
      damage.assert_same(relabel.load(self.path), want)

  def test_fragments_and_missing_rewards(self):
    never = np.zeros(3, bool)
    episodes = [
      steps_of(1),
      steps_of(3, is_first=never),
      steps_of(3, is_last=never),
      steps_of(3, is_terminal=np.array([False, True, True])),
    ]
    self.write_with_tfds({'train': [{'steps': e} for e in episodes]})
    got = relabel.load(self.path)
    self.assertEqual(
      got.fragments, {'lone_boundary': 1, 'no_head': 1, 'cut_short': 1}
    )
    self.assertEqual(got.discount.tolist(), [1] * 6 + [0, 0, 1])
    self.assertTrue(got.facts['unscored'].all())

  def test_last_rewards_and_irregular_features_are_named(self):
    steps = steps_of(
      2, pay=np.float32([0, 1]), seen=[[1], [2, 3]], pair=[[1, 2], [3, 4]]
    )
    features = {
      'pay': np.float32,
      'seen': F.Sequence(np.int32),
      'pair': F.Sequence(np.int32, length=2),
    }
    self.write_with_tfds({'train': [{'steps': steps}]}, features)
    with data.caught() as warnings:
      got = relabel.load(self.path, columns={'reward': 'pay'})
    self.assertIn('Left out steps/seen', warnings[0])
    self.assertIn('1 episodes have a reward on their last', warnings[1])
    self.assertEqual(got.reward.tolist(), [0, 1])
    self.assert_equal(got.extras['pair'], np.int32([[1, 2], [3, 4]]))

  def test_never_imports_a_custom_feature(self):
    relabel.save(data.line([0, 1]), self.path, format='rlds')
    self.assertNotIn('tabnanny', sys.modules)
    self.edit(
      'features.json',
      'tensorflow_datasets.core.features.tensor_feature',
      'tabnanny',
    )
    with self.assertRaisesRegex(relabel.InputError, 'tabnanny.*never imported'):
      relabel.load(self.path)
    self.assertNotIn('tabnanny', sys.modules)

  def test_refuses_other_folders(self):
    for name, old, new, message in [
      ('dataset_info.json', '{DATASET}', '../{DATASET}', 'outside the folder'),
      ('dataset_info.json', '"tfrecord"', '"array_record"', 'only tfrecord'),
      ('dataset_info.json', '["1"]', '["2"]', 'record 1 .* lists 2 records'),
      ('features.json', '"steps"', '"frames"', 'not RLDS'),
      ('features.json', '["2"]', '["3"]', 'record 0 .*number of steps'),
      ('features.json', '["2"]', '["9999999999"]', 'the limit is'),
    ]:
      relabel.save(data.line([0, 1]), self.path, format='rlds')
      self.edit(name, old, new)
      with data.caught(), self.assertRaisesRegex(relabel.InputError, message):
        relabel.load(self.path)

  def test_a_missing_shard_is_named_and_those_before_are_salvaged(self):
    self.write_with_tfds({'train': [{'steps': steps_of(2)}] * 3})
    last = max(self.path.glob('*.tfrecord-*'))
    last.unlink()
    with self.assertRaisesRegex(relabel.InputError, f'{last.name}.*missing'):
      relabel.load(self.path)
    with data.caught():
      self.assertLen(relabel.load(self.path, salvage=True), 2)


if __name__ == '__main__':
  absltest.main()
