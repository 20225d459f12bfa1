"""Tests Minari datasets against the library of that name."""

import json
import os
import pathlib
import sys

import gymnasium
import h5py
import minari
import numpy as np
import tree
from absl.testing import absltest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import relabel
from relabel.episodes import nest
from relabel.formats import base
from relabel.jobs import file_job
from relabel.testing import damage, data

BOX = spaces.Box(-9, 9, (2,), np.float64)


def buffer(steps, terminated=False, **changes):
  last = np.arange(steps) == steps - 1
  fields = {
    'observations': np.arange(2.0 * steps + 2).reshape(-1, 2),
    'actions': np.arange(steps),
    'rewards': np.arange(steps) / 2,
    'terminations': last & terminated,
    'truncations': last & (not terminated),
    'infos': {},
  }
  return EpisodeBuffer(**{**fields, **changes})


class MinariTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.path = pathlib.Path(self.create_tempdir().full_path)
    self.data = self.path / 'data'

  def write_with_minari(self, buffers, space=BOX, storage='hdf5'):
    new = MinariStorage.new(
      self.data, space, spaces.Discrete(9), data_format=storage
    )
    new.update_episodes(buffers)
    self.edit(dataset_id='walk-v0', minari_version=minari.__version__)

  def edit(self, **changes):
    file = self.data / 'metadata.json'
    content = {**json.loads(file.read_text()), **changes}
    file.write_text(json.dumps({k: v for k, v in content.items() if v}))

  def assert_equal(self, got, want):
    want = np.array(want, object) if isinstance(want, list) else want
    np.testing.assert_array_equal(got, want, strict=True)

  def assert_as_minari_reads(self, episodes, path):
    dataset = minari.MinariDataset(path / 'data')
    self.assertEqual(dataset.total_steps, episodes.num_frames - len(episodes))
    for ours, theirs in zip(episodes, dataset.iterate_episodes(), strict=True):
      actions = nest.map(lambda column: column[:-1], ours.action)
      for a, b in [
        (ours.observation, theirs.observations),
        (actions, theirs.actions),
      ]:
        tree.map_structure_up_to(a, self.assert_equal, a, b)
      self.assert_equal(ours.reward[:-1], theirs.rewards.astype(np.float32))
      self.assert_equal(ours.discount[:-1] == 0, theirs.terminations)
      self.assertEqual(ours.discount[-2] != 0, theirs.truncations[-1])
      for name, column in ours.extras.get('infos', {}).items():
        self.assert_equal(column[:-1], theirs.infos[name][1:])
        reset = ours.facts.get(f'reset_infos/{name}', np.zeros_like(column[:1]))
        self.assert_equal(reset, theirs.infos[name][:1])
    return dataset

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'no public data')
  def test_door(self):
    path = pathlib.Path(os.environ['RELABEL_DATA'], 'minari/door/human-v2')
    got = relabel.load(path)
    self.assertEqual((len(got), got.num_frames - len(got)), (25, 6729))
    self.assert_as_minari_reads(got, path)
    self.assertIn('options/initial_state_dict/qpos', got.facts)
    with data.caught() as warnings:
      relabel.save(got, self.path, format='minari')
    self.assertEmpty(warnings)
    self.assert_as_minari_reads(got, self.path)

  def test_reads_what_minari_writes(self):
    rng = np.random.default_rng(0)
    space = spaces.Dict(
      image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
      text=spaces.Text(9),
      pair=spaces.Tuple([BOX, spaces.MultiBinary(3)]),
    )
    buffers = []
    for i, seed in enumerate([1, 2**64 - 1, *range(10)]):
      size = i % 3 + 2
      observations = {
        'image': rng.integers(256, size=(size, 32, 32, 3), dtype=np.uint8),
        'text': [f'é{t}' for t in range(size)],
        'pair': (rng.random((size, 2)), np.ones((size, 3), np.int8)),
      }
      buffers.append(
        buffer(
          size - 1,
          terminated=i % 2 == 0,
          observations=observations,
          infos={'success': rng.random(size) < 0.5},
          seed=seed,
          options={'task': 'open' * i},
        )
      )
    self.write_with_minari(buffers, space)
    with data.caught() as warnings:
      got = relabel.load(self.path)
    self.assertEmpty(warnings)
    self.assert_as_minari_reads(got, self.path)
    self.assertEqual(got.facts['seed'][:2].tolist(), [1, 2**64 - 1])
    self.assertEqual(got.facts['options/task'][2], 'openopen')
    for path in (self.data, self.data / 'main_data.hdf5'):
      damage.assert_same(relabel.load(path), got)

  def test_minari_reads_what_we_write(self):
    want = data.World(3, 'dict').episodes([2, 3, 1, 4])
    rng, size = np.random.default_rng(0), want.num_frames
    observation = {
      f'image{shape}': rng.integers(256, size=(size, *shape), dtype=np.uint8)
      for shape in [(32, 32, 3), (32, 32), (32, 32, 1), (32, 32, 6), (3, 3)]
    }
    observation['text'] = np.array([f'é {t}' for t in range(size)], object)
    want = want.replace(
      observation={**want.observation, **observation},
      extras={'infos': {'cost': rng.random(size)}},
      facts={'task': np.arange(4), 'options/goal': rng.random((4, 9000))},
    )
    with data.caught() as warnings:
      relabel.save(want, self.path / 'my walk', format='minari')
    self.assertEmpty(warnings)
    dataset = self.assert_as_minari_reads(want, self.path / 'my walk')
    self.assertEqual(dataset.spec.dataset_id, 'my_walk-v0')
    first = next(nest.rows(want.observation))
    self.assertTrue(dataset.observation_space.contains(first))
    self.assert_equal(dataset[1].infos['discount'][1:], want[1].discount[:-1])
    (facts,) = dataset.storage.get_episode_metadata([2])
    self.assertEqual(facts['task'], 2)
    self.assert_equal(facts['options']['goal'], want.facts['options/goal'][2])

  def test_missing_final_observations_are_fragments(self):
    short = np.zeros((3, 2))
    self.write_with_minari(
      [buffer(3, end, observations=short) for end in (False, True)]
    )
    got = relabel.load(self.path)
    self.assertEqual(got.fragments, {'cut_short': 1, 'filler': 1})
    self.assertEqual(got.lengths.tolist(), [3, 4])

  def test_names_irregular_infos_and_attributes(self):
    infos = {'a': np.ones(2), 'b': np.ones(3), 'c': np.ones(7)}
    self.write_with_minari(
      [buffer(2, infos=infos, seed=1), buffer(2, infos={'a': np.zeros(2)})]
    )
    with data.caught() as warnings:
      got = relabel.load(self.path)
    self.assertIn('Left out infos/b, infos/c, seed:', warnings[0])
    self.assertEqual(got.extras['infos']['a'].tolist(), [1, 1, 1, 0, 0, 0])

  def test_reads_episodes_that_minari_added_to_ours(self):
    relabel.save(data.line([0, 1]), self.path, format='minari')
    added = buffer(
      2,
      observations=np.ones((3, 2), np.float32),
      actions=np.ones(2, np.int32),
      truncations=np.ones(2, bool),
    )
    minari.MinariDataset(self.data).update_dataset_from_buffer([added])
    with data.caught() as warnings:
      self.assertEqual(relabel.load(self.path).lengths.tolist(), [2, 3])
    self.assertIn('infos/discount', warnings[0])
    self.assertIn('1 episodes go on after a truncation', warnings[1])

  def test_maps_columns(self):
    self.write_with_minari([buffer(2, infos={'true': np.array([4, 5])})])
    names = {'rewards': 'infos/true', 'extras/shaped': 'rewards'}
    got = relabel.load(self.path, columns=names)
    self.assertEqual(got.reward.tolist(), [4, 5, 0])
    self.assertEqual(got.extras['shaped'].tolist(), [0, 0.5, 0.5])

  def test_a_step_gets_the_info_that_it_returned(self):
    infos = {'at': np.array([9, 1, 2]), 'arm': {'load': np.eye(3)}}
    self.write_with_minari([buffer(2, infos=infos)])
    got = relabel.load(self.path)
    self.assertEqual(got.extras['infos']['at'].tolist(), [1, 2, 2])
    self.assertEqual(got.facts['reset_infos/at'].tolist(), [9])
    relabel.save(got, self.path / 'via.npz')
    copy = self.path / 'copy'
    relabel.save(relabel.load(self.path / 'via.npz'), copy, format='minari')
    damage.assert_same(relabel.load(copy), got)
    theirs = minari.MinariDataset(copy / 'data')[0].infos
    del theirs['discount']
    tree.map_structure(self.assert_equal, theirs, infos)

  def test_mapped_infos_line_up_with_their_target(self):
    self.write_with_minari([buffer(2, infos={'x': np.array([9, 1, 2])})])
    got = relabel.load(
      self.path, columns={'rewards': 'infos/x', 'extras/r': 'rewards'}
    )
    self.assertEqual(got.reward.tolist(), [1, 2, 0])
    names = {'observations': 'infos/x', 'extras/seen': 'observations'}
    got = relabel.load(self.path, columns=names)
    self.assertEqual(got.observation.tolist(), [9, 1, 2])

  def test_names_reset_rows_that_only_some_episodes_have(self):
    rows = [np.array([9, 1, 2]), np.array([3, 4])]
    self.write_with_minari([buffer(2, infos={'x': x}) for x in rows])
    with data.caught() as warnings:
      got = relabel.load(self.path)
    self.assertEqual(got.extras['infos']['x'].tolist(), [1, 2, 2, 3, 4, 4])
    self.assertIn('Left out reset_infos/x:', warnings[0])

  def test_never_makes_the_environment(self):
    self.write_with_minari([buffer(2)])
    want = relabel.load(self.path)
    spec = json.dumps({'id': 'Walk-v0', 'entry_point': 'tabnanny:Walk'})
    self.edit(env_spec=spec, observation_space=None, action_space=None)
    got = relabel.load(self.path)
    relabel.save(got, self.path / 'copy', format='minari')
    self.assertIn('tabnanny', got.facts.pop('minari_metadata')[0])
    del want.facts['minari_metadata']
    damage.assert_same(got, want)
    self.assertNotIn('tabnanny', sys.modules)

  def write_described(self):
    space = spaces.Box(-1, 1, (2,), np.float64)
    seen = np.linspace(-1, 1, 6).reshape(3, 2)
    self.write_with_minari([buffer(2, observations=seen)] * 2, space)
    spec = gymnasium.spec('MountainCar-v0').to_json()
    self.edit(env_spec=spec, ref_max_score=7.5, author=['Ada'])
    return minari.MinariDataset(self.data)

  def copy(self, episodes):
    with data.caught() as warnings:
      relabel.save(episodes, self.path / 'copy', format='minari')
    return minari.MinariDataset(self.path / 'copy/data'), warnings

  def test_a_copy_keeps_spaces_and_metadata(self):
    want, episodes = self.write_described(), relabel.load(self.path)
    self.assertEmpty(self.copy(episodes)[1])
    damage.assert_same(relabel.load(self.path / 'copy'), episodes)
    for source, name in [('copy', 'via.npz'), ('via.npz', 'again')]:
      file_job.run(
        [str(self.path / source)],
        str(self.path / name),
        options=base.Options(),
        format='minari' if name == 'again' else None,
      )
    for name in ('copy', 'again'):
      got = minari.MinariDataset(self.path / name / 'data')
      self.assertEqual(got.action_space, spaces.Discrete(9))
      self.assertEqual(got.observation_space, want.observation_space)
      self.assertEqual(got.storage.metadata['ref_max_score'], 7.5)
      self.assertCountEqual(got.storage.metadata['author'], ['Ada'])
      self.assertEqual(got.recover_environment().spec.id, 'MountainCar-v0')

  def test_what_is_no_longer_true_is_left_out(self):
    want, episodes = self.write_described(), relabel.load(self.path)
    got, warnings = self.copy(episodes.replace(action=episodes.action + 8))
    self.assertIn('space of actions:', warnings[0])
    self.assertIsInstance(got.action_space, spaces.Box)
    self.assertEqual(got.observation_space, want.observation_space)
    nested = episodes.replace(observation={'x': episodes.observation})
    got, warnings = self.copy(nested)
    self.assertIn('env_spec, ref_max_score:', warnings[0])
    self.assertIsNone(got.env_spec)
    self.assertEqual(got.action_space, want.action_space)
    self.edit(ref_max_score=1)
    got, warnings = self.copy([episodes, relabel.load(self.path)])
    self.assertIn("source's ref_max_score:", warnings[0])
    self.assertNotIn('ref_max_score', got.storage.metadata)

  def test_is_saved_over_only_when_told_to(self):
    self.write_described()
    episodes = relabel.load(self.path)
    with self.assertRaisesRegex(relabel.InputError, 'overwrite=True'):
      relabel.save(episodes[0], self.path, format='minari')
    self.assertLen(relabel.load(self.path), 2)
    relabel.save(episodes[0], self.path, format='minari', overwrite=True)
    damage.assert_same(relabel.load(self.path), episodes[0])

  def test_refuses_links(self):
    self.write_with_minari([buffer(2)])
    with h5py.File(self.data / 'main_data.hdf5', 'a') as file:
      file['episode_0/infos/x'] = h5py.ExternalLink('other.hdf5', 'x')
    with self.assertRaisesRegex(relabel.InputError, 'infos/x .* is a link'):
      relabel.load(self.path)

  def test_refuses_a_heap_on_which_hdf5_would_hang(self):
    self.write_with_minari([buffer(2, options={'task': 'open'})])
    file = self.data / 'main_data.hdf5'
    content = bytearray(file.read_bytes())
    content[content.index(b'GCOL') + 25] ^= 1  # The first object's size.
    file.write_bytes(content)
    with self.assertRaisesRegex(relabel.InputError, 'heap at byte'):
      relabel.load(self.path)

  def test_cut_and_altered_files_from_minari(self):
    self.write_with_minari([buffer(2, options={'task': 'open'})] * 2)
    outcomes = damage.check(self.path, count=60, unguarded=['*'])
    self.assertGreater(outcomes['error'], 100)

  def test_refuses_other_storage(self):
    self.write_with_minari([buffer(2)], storage='arrow')
    with self.assertRaisesRegex(relabel.InputError, "'arrow' storage"):
      relabel.load(self.path)

  def test_names_the_damaged_episode_and_salvages_those_before(self):
    self.write_with_minari([buffer(2), buffer(2), buffer(2)])
    with h5py.File(self.data / 'main_data.hdf5', 'a') as file:
      del file['episode_2/actions']
    with self.assertRaisesRegex(relabel.InputError, 'episode_2 .* no actions'):
      relabel.load(self.path)
    with data.caught():
      self.assertLen(relabel.load(self.path, salvage=True), 2)

  def test_refuses_what_minari_cannot_hold(self):
    for change, message in [
      ({'reward': np.zeros((2, 2))}, 'one reward'),
      ({'observation': np.array([b'\xff'] * 2)}, 'UTF-8'),
      ({'extras': {'x': np.array([b'\0'] * 2, object)}}, 'zero byte'),
    ]:
      with self.assertRaisesRegex(relabel.InputError, message):
        episodes = data.line([0, 1]).replace(**change)
        relabel.save(episodes, self.path, format='minari')


if __name__ == '__main__':
  absltest.main()
