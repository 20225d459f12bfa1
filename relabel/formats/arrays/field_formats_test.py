"""The formats that other projects write: D4RL, OGBench, Baselines, MATLAB."""

import os
import pathlib
import pickle
import tempfile

import h5py
import numpy as np
import scipy.io
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import base, files
from relabel.testing import damage, data

_V1 = pathlib.Path(__file__).parents[3] / 'testdata' / 'format_v1.npz'


def _d4rl(seed, steps=60):
  rng = np.random.default_rng(seed)
  return {
    'observations': rng.normal(size=(steps, 2)).astype(np.float32),
    'actions': rng.integers(5, size=steps),
    'rewards': rng.random(steps).astype(np.float32),
    'terminals': rng.random(steps) < 0.15,
    'timeouts': rng.random(steps) < 0.15,
    'infos/row': np.arange(steps),
  }


def _boxed(items):
  result = np.empty(len(items), object)
  for i, item in enumerate(items):
    result[i] = item
  return result


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    folder = self.enter_context(tempfile.TemporaryDirectory())
    self.path = pathlib.Path(folder, 'data.npz')  # The name plays no part.

  def write_hdf5(self, arrays, **options):
    with h5py.File(self.path, 'w') as file:
      for name, array in arrays.items():
        file.create_dataset(name, data=array, **options)

  def load(self):
    """Loads, and checks that the size of the chunks changes nothing."""
    whole = files.load(self.path)
    for size in (1, 200):
      chunks = files.read(str(self.path), base.Options(chunk_bytes=size))
      joined = Episodes.concatenate(chunk.episodes for chunk in chunks)
      damage.assert_same(joined, whole)
      self.assertEqual(joined.fragments, whole.fragments)
    return whole

  def sample(self, name):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    return files.load(pathlib.Path(os.environ['RELABEL_DATA'], name))


class D4rlTest(_Case):
  @parameterized.parameters(range(4))
  def test_agrees_with_a_plain_loop(self, seed):
    arrays = _d4rl(seed)
    want, rows = [], []
    for t in range(60):
      rows.append(t)
      if arrays['terminals'][t]:
        want.append(([*rows, t], 0))
      elif (arrays['timeouts'][t] or t == 59) and len(rows) > 1:
        want.append((rows, 1))
      if arrays['terminals'][t] or arrays['timeouts'][t]:
        rows = []
    self.write_hdf5(arrays)
    got = self.load()
    for episode, (rows, discount) in zip(got, want, strict=True):
      np.testing.assert_array_equal(
        episode.observation, arrays['observations'][rows], strict=True
      )
      np.testing.assert_array_equal(
        episode.reward, [*arrays['rewards'][rows[:-1]], 0]
      )
      self.assertEqual(episode.extras['infos']['row'].tolist(), rows)
      self.assertEqual(episode.discount[-2], discount)
      self.assertEqual(episode.facts['filler'][0], not discount)
    np.savez(self.path, **arrays)
    damage.assert_same(self.load(), got)

  def test_next_observations_and_metadata(self):
    states = np.arange(5.0)[:, None]
    after = np.array([[1.0], [9], [3], [4]])
    arrays = {'observations': states[:-1], 'next_observations': after}
    arrays.update(actions=[0] * 4, terminals=[0, 1, 0, 0])
    self.write_hdf5({**arrays, 'metadata/algorithm': 'SAC'})
    with self.assertWarnsRegex(errors.RelabelWarning, 'metadata/algorithm'):
      got = self.load()
    self.assertEqual(got.observation[:, 0].tolist(), [0, 1, 9, 2, 3, 4])
    self.assertEqual(got.discount.tolist(), [1, 0, 1, 1, 1, 1])
    self.assertEqual(got.facts['unscored'].tolist(), [True, True])

  def test_runs_of_terminals_mark_success(self):
    marks = [0, 1, 1, 0, 0, 0, 1, 0]
    arrays = {'observations': np.arange(8), 'actions': np.arange(8)}
    arrays.update(rewards=marks, terminals=marks)
    self.write_hdf5({**arrays, 'timeouts': np.arange(8) == 4})
    got = self.load()
    self.assertEqual(got.lengths.tolist(), [5, 3])
    self.assertEqual(got.extras['terminals'].tolist(), marks)
    self.assertTrue(got.discount.all())
    self.write_hdf5(arrays)
    with self.assertWarnsRegex(errors.RelabelWarning, 'marks success'):
      self.assertEqual(self.load().lengths.tolist(), [4, 5])

  def test_salvage(self):
    arrays = {**_d4rl(0), 'timeouts': np.arange(60) % 6 == 5}
    arrays['terminals'][:] = False
    arrays['observations'] = arrays['observations'][:, 0]
    self.write_hdf5(arrays, chunks=(10,), compression='gzip')
    whole = files.load(self.path)
    with h5py.File(self.path) as file:
      at = file['observations'].id.get_chunk_info(4).byte_offset
    with open(self.path, 'r+b') as file:
      file.seek(at + 8)
      file.write(b'broken')
    with self.assertRaisesRegex(errors.InputError, 'row 40 of obs.*salvage'):
      files.load(self.path)
    with self.assertWarnsRegex(errors.RelabelWarning, 'Kept the 6 episodes'):
      damage.assert_same(files.load(self.path, salvage=True), whole[:6])

  def test_damage(self):
    self.write_hdf5(_d4rl(0), compression='gzip')
    outcomes = damage.check(self.path, count=40, unguarded=['*'])
    self.assertGreaterEqual(outcomes['error'], 80)

  def test_other_files_and_unwritten_giants_are_refused(self):
    with h5py.File(self.path, 'w') as file:
      file['observations'] = h5py.ExternalLink('other.h5', 'x')
    with self.assertRaisesRegex(errors.InputError, 'another file'):
      files.load(self.path)
    with h5py.File(self.path, 'w') as file:
      file.create_dataset('observations', (10**12,), 'f4', chunks=(8,))
    with self.assertRaisesRegex(errors.InputError, 'limit'):
      files.load(self.path)

  def test_samples(self):
    umaze = self.sample('d4rl/antmaze-umaze-v0.hdf5')
    self.assertEqual(umaze.lengths.tolist(), [701, 701])
    self.assertTrue(umaze.discount.all())
    self.assertEqual(umaze.extras['infos']['goal'].shape, (1402, 2))
    medium = self.sample('d4rl/antmaze-medium-diverse-v0.hdf5')
    self.assertEqual(medium.lengths.tolist(), [67])


class OgbenchTest(_Case):
  @parameterized.parameters(
    {'terminals': [0, 0, 1, 0, 1]},
    {'terminals': [0, 1, 1, 1, 1], 'valids': [1, 1, 0, 1, 0]},
  )
  def test_the_marked_row_is_the_boundary(self, **marks):
    count = np.arange(5)
    np.savez(self.path, observations=count, actions=count, qpos=-count, **marks)
    got = self.load()
    self.assertEqual(got.step_type.tolist(), [0, 1, 2, 0, 2])
    self.assertEqual(got.observation.tolist(), count.tolist())
    self.assertEqual(got.extras['qpos'].tolist(), (-count).tolist())
    self.assertTrue(got.discount.all())
    self.assertEmpty(got.fragments)
    self.assertIn('error', damage.check(self.path, count=20))


class BaselinesTest(_Case):
  @parameterized.product(steps=([3, 3], [4, 2]), more=(0, 1), pickled=(0, 1))
  def test_episodes(self, steps, more, pickled):
    arrays = {
      'obs': [[{'x': np.ones(2) * t} for t in range(n + more)] for n in steps],
      'acs': [[np.float32([t]) for t in range(n)] for n in steps],
      'info': [[{'is_success': t == 1} for t in range(n)] for n in steps],
    }
    if pickled:
      self.path.write_bytes(pickle.dumps(arrays))
    else:
      np.savez(self.path, **{k: _boxed(v) for k, v in arrays.items()})
    got = files.load(self.path)
    want = [t for n in steps for t in range(n + more)]
    self.assertEqual(got.observation['x'][:, 0].tolist(), want)
    self.assertEqual(got.action.dtype, np.float32)
    self.assertEqual(got.fragments['cut_short'], 0 if more else 2)
    self.assertTrue(got.extras['info']['is_success'][got.starts + 1].all())
    self.assertTrue(got.facts['unscored'].all() and got.discount.all())
    unguarded = ['*'] if pickled else []
    self.assertIn(
      'error', damage.check(self.path, count=15, unguarded=unguarded)
    )

  def test_plain_arrays_with_rewards(self):
    np.savez(
      self.path,
      obs=np.ones((2, 4, 5)),
      acs=np.ones((2, 3, 1)),
      rews=np.ones((2, 3)),
      ep_rets=[3, 3],
    )
    got = files.load(self.path)
    self.assertEqual(got.reward.tolist(), [1, 1, 1, 0] * 2)
    self.assertEqual(got.facts['ep_rets'].tolist(), [3, 3])

  def test_misfit(self):
    arrays = {'obs': [[[0]] * 5, [[0]] * 2], 'acs': [[0] * 2, [0]]}
    self.path.write_bytes(pickle.dumps(arrays))
    with self.assertRaisesRegex(errors.InputError, "observations doesn't fit"):
      files.load(self.path)

  def test_sample(self):
    got = self.sample('fetch/data_fetch_random_10.npz')
    self.assertEqual(got.lengths.tolist(), [51] * 10)
    flags = np.delete(got.extras['info']['is_success'], got.boundaries)
    self.assertEqual(flags.sum(), 211)


class EpisodicTest(_Case):
  @parameterized.parameters(
    ({'done': [0, 0, 1, 0, 1]}, [3, 2]),
    ({'done': [0, 1, 0, 0, 0]}, [2, 3]),
    ({'done': [0] * 5}, [5]),
    ({}, [5]),
    ({'obs': np.arange(6)}, [6]),
    ({'episode_sizes': [2, 3]}, [2, 3]),
    ({'done': [0, 1, 0, 0, 0], 'next_obs': [1, 9, 3, 4, 5]}, [3, 4]),
  )
  def test_lengths(self, more, lengths):
    count = np.arange(5)
    np.savez(self.path, **{'obs': count, 'act': count, 'wind': count, **more})
    got = self.load()
    self.assertEqual(got.lengths.tolist(), lengths)
    self.assertEqual(list(got.extras), ['wind'])
    self.assertTrue(got.discount.all())
    self.assertIn('error', damage.check(self.path, count=10))

  def test_terminations_need_a_column_of_their_own(self):
    count = np.arange(4)
    marks = {'done': [0, 1, 0, 1], 'terminated': [0, 1, 0, 0]}
    np.savez(self.path, obs=count, acs=count, reward=count + 1, **marks)
    got = self.load()
    self.assertEqual(got.discount.tolist(), [1, 0, 1, 1, 1])
    self.assertEqual(got.reward.tolist(), [1, 2, 0, 3, 0])


class MatTest(_Case):
  def setUp(self):
    super().setUp()
    self.path = self.path.with_suffix('')

  def flight(self, **changes):
    arrays = {
      'obs': np.arange(10.0).reshape(5, 2),
      'acs': np.ones((5, 3)),
      'episode_sizes': np.array([3.0, 2.0]),
      'latent': np.array([[0], [0], [0], [1], [1]]),
      'mass': np.array([7, 8]),
    }
    with open(self.path, 'wb') as file:
      scipy.io.savemat(file, {**arrays, **changes})

  def test_flight_data(self):
    self.flight()
    got = files.load(self.path)
    self.assertEqual(got.lengths.tolist(), [3, 2])
    self.assertEqual(got.observation.ravel().tolist(), list(range(10)))
    self.assertEqual(got.facts['mass'].tolist(), [7, 8])
    self.assertIn(
      'error',
      damage.check(self.path, count=150, unguarded=['*'], cuts=False),
    )
    files.save(got, self.path, format='mat', overwrite=True)
    theirs = scipy.io.loadmat(self.path, appendmat=False)
    np.testing.assert_array_equal(theirs['obs'], got.observation, strict=True)
    self.assertEqual(theirs['episode_sizes'].tolist(), [[3, 2]])
    self.assertEqual(theirs['latent'].tolist(), [[0], [0], [0], [1], [1]])

  def test_a_false_complex_flag_does_not_reach_scipy(self):
    self.flight()
    held = bytearray(self.path.read_bytes())
    held[145] ^= 8  # SciPy would read the next variable as numbers, and crash.
    self.path.write_bytes(held)
    with self.assertRaisesRegex(errors.InputError, 'variable at byte 128'):
      files.load(self.path)

  def test_wrong_sizes(self):
    self.flight(episode_sizes=[3, 3])
    with self.assertRaisesRegex(errors.InputError, 'add up to the 5 rows'):
      files.load(self.path)

  def test_round_trip_names_its_losses(self):
    episodes = files.load(_V1)
    with data.caught() as texts:
      files.save(episodes, self.path, format='mat')
    self.assertLen(texts, 1)
    self.assertIn(
      'extras/note, observation/order, policy_info/log_probability:', texts[0]
    )
    want = episodes.replace(
      observation={**episodes.observation, 'order': ()},
      policy_info=(),
      extras={'by_id': episodes.extras['by_id']},
    )
    damage.assert_same(files.load(self.path), want)
    self.assertIn('error', damage.check(self.path, count=100))

  def test_text_chunks_and_no_episodes(self):
    task = np.array(['öffne', ''], object)
    episodes = data.lines([0, 1], [2, 3, 4]).replace(facts={'language': task})
    files.save(episodes, self.path, format='mat')
    whole = self.path.read_bytes()
    damage.assert_same(files.load(self.path), episodes)
    files.save(iter(episodes), self.path, format='mat')
    self.assertEqual(self.path.read_bytes(), whole)
    files.save(episodes[:0], self.path, format='mat')
    damage.assert_same(files.load(self.path), episodes[:0])


if __name__ == '__main__':
  absltest.main()
