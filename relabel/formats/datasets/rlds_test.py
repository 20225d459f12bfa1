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

  def write_with_tfds(self, splits, steps=None, **facts):
    steps = {'observation': np.float32, **FLAGS, **(steps or {})}
    features = F.FeaturesDict({'steps': F.Dataset(steps), **facts})
    identity = tfds.core.DatasetIdentity(
      'walk', tfds.core.Version('1.0.0'), str(self.path), __name__
    )
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=2)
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
