import os
import tempfile
import warnings

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.formats import base, conventions, files
from relabel.formats.robots import steps


def _steps(episodes):
  """Returns (observation, action, reward, discount) for each step."""
  frames = episodes.frames
  fields = (frames.observation, frames.action, frames.reward, frames.discount)
  table = np.stack([np.ravel(field) for field in fields], 1)
  return np.delete(table, episodes.boundaries, 0).tolist()


def _random(seed):
  """Returns the observations, actions, rewards and termination of each."""
  rng = np.random.default_rng(seed)
  return [
    (
      rng.permutation(99)[: size + 1].astype(float),
      rng.integers(1, 9, size).astype(float),
      rng.integers(-2, 3, size).astype(float),
      bool(rng.integers(2)),
    )
    for size in rng.integers(1, 6, rng.integers(1, 7))
  ]


def _expected(made):
  return [
    [seen[t], acts[t], paid[t], float(not (fell and t == len(acts) - 1))]
    for seen, acts, paid, fell in made
    for t in range(len(acts))
  ]


def _rows(name, seen, acts, paid, fell):
  rows = {
    'LEAVES': (seen[:-1], acts, paid),
    'BOUNDARY_LAST': (seen, [*acts, 0], [*paid, 0]),
    'LEADS_IN': (seen, [0, *acts], [0, *paid]),
    'LEADS_IN_NO_HEAD': (seen, [7, *acts], [0, *paid]),
    'REWARD_LEADS_IN': (seen, [*acts, 0], [0, *paid]),
  }[name]
  keys = ('observations', 'actions', 'rewards')
  arrays = {k: np.array(v, float) for k, v in zip(keys, rows, strict=True)}
  is_last = np.arange(len(rows[0])) == len(rows[0]) - 1
  arrays.update(terminals=is_last & fell, timeouts=is_last & (not fell))
  if name == 'LEAVES':
    arrays['next_observations'] = seen[1:]
  return arrays


def _joined(parts):
  return {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}


def _chunks(parts, chunk_bytes, *args, **kwargs):
  options = base.Options(chunk_bytes=chunk_bytes)
  given = ((part, {}) for part in parts)
  chunks = steps.chunks(given, len(parts), options, *args, **kwargs)
  return episodes_lib.join(chunk.episodes for chunk in chunks)


def _paid(*rewards):
  """Returns episodes with no final observations, and ends of no stated kind."""
  return [
    {
      'observations': np.arange(len(paid), dtype=float),
      'actions': np.ones(len(paid)),
      'rewards': np.array(paid, float),
    }
    for paid in rewards
  ]


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = self.enter_context(tempfile.TemporaryDirectory())
    self.enter_context(warnings.catch_warnings())
    warnings.simplefilter('error', errors.RelabelWarning)

  def write(self, name='a.npz', **arrays):
    path = os.path.join(self.folder, name)
    np.savez_compressed(path, **arrays)
    return path

  def read(self, path, **options):
    chunks = files.read_all([path], base.Options(**options))
    return episodes_lib.join(chunk.episodes for chunk in chunks)


class ConventionsTest(_Case):
  @parameterized.parameters(
    'LEAVES', 'BOUNDARY_LAST', 'LEADS_IN', 'LEADS_IN_NO_HEAD', 'REWARD_LEADS_IN'
  )
  def test_random_episodes_come_back(self, name):
    for seed in range(20):
      made = _random(seed)
      parts = [_rows(name, *one) for one in made]
      size = (1, 1 << 20)[seed % 2]
      loaded = [_chunks(parts, size, getattr(conventions, name))]
      if name in ('LEAVES', 'LEADS_IN', 'LEADS_IN_NO_HEAD'):
        path = self.write(**_joined(parts))
        shifted = name != 'LEAVES'
        loaded.append(
          self.read(path, chunk_bytes=size, previous_actions=shifted)
        )
      for episodes in loaded:
        self.assertEqual(_steps(episodes), _expected(made))
        self.assertEqual(episodes.reward.sum(), sum(m[2].sum() for m in made))
        np.testing.assert_array_equal(
          episodes.observation[episodes.boundaries], [m[0][-1] for m in made]
        )

  def roads(self, parts, size):
    """Returns functions that each read the episodes in another way."""
    table = _joined(parts)
    lengths = [len(part['actions']) for part in parts]
    done = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    marked = self.write(**table, done=done)
    table['obs'] = table.pop('observations')
    sized = self.write('b.npz', **table, episode_sizes=lengths)
    return (
      lambda: _chunks(parts, size),
      lambda: _chunks(
        parts, size, rewards=lambda: [p['rewards'] for p in parts]
      ),
      lambda: self.read(marked, chunk_bytes=size),
      lambda: self.read(sized),
    )

  @parameterized.parameters(1, 1 << 20)
  def test_paid_last_rows_are_terminal_steps(self, size):
    for road in self.roads(_paid([0, 0, 1], [0, 0, 0], [0, 2]), size):
      paid = [step[2:] for step in _steps(road())]
      self.assertEqual(paid, [[0, 1]] * 2 + [[1, 0]] + [[0, 1]] * 3 + [[2, 0]])

  @parameterized.parameters(1, 1 << 20)
  def test_a_later_inner_reward_decides_for_the_whole_file(self, size):
    for road in self.roads(_paid([0, 0, 1], [0, 0, 1], [5, 0]), size):
      with self.assertWarnsRegex(errors.RelabelWarning, 'last row is left out'):
        episodes = road()
      self.assertEqual(episodes.reward.sum(), 5)
      self.assertTrue(episodes.discount.all())

  def test_advice_keeps_the_reward_of_a_truncated_episode(self):
    table = {**_paid([0, 0, 1])[0], 'timeouts': [0, 0, 1]}
    with self.assertWarnsRegex(errors.RelabelWarning, 'next_observations'):
      self.assertEqual(files.load(self.write(**table)).reward.sum(), 0)
    mapped = files.load(self.write(**table), columns={'terminals': 'timeouts'})
    closed = files.load(self.write(**table, next_observations=[1.0, 2, 3]))
    self.assertEqual([mapped.reward.sum(), closed.reward.sum()], [1, 1])

  def test_advice_keeps_the_reward_of_a_first_row(self):
    path = self.write(obs=[1.0, 3], acs=[1, 2], reward=[4, 1])
    with self.assertWarnsRegex(errors.RelabelWarning, 'first row is left out'):
      files.load(path, previous_actions=True)
    path = self.write(obs=[0.0, 1, 3], acs=[0, 1, 2], reward=[0, 4, 1])
    self.assertEqual(files.load(path, previous_actions=True).reward.sum(), 5)

  def test_the_option_is_refused_where_rows_have_a_known_meaning(self):
    path = self.write(**_rows('LEAVES', *_random(0)[0]))
    with self.assertRaisesRegex(errors.InputError, 'has next observations'):
      files.load(path, previous_actions=True)
    files.save(files.load(path), own := os.path.join(self.folder, 'own.npz'))
    with self.assertRaisesRegex(errors.InputError, 'known meaning'):
      files.load(own, previous_actions=True)

  @parameterized.parameters('npz', 'mat', 'minari', 'rlds', 'tfrecord')
  def test_a_column_that_is_not_there_is_an_error(self, name):
    episodes = files.load(self.write(**_rows('LEAVES', *_random(0)[0])))
    path = os.path.join(self.folder, 'out-v0')
    warnings.simplefilter('ignore')
    files.save(episodes, path, format=name)
    with self.assertRaisesRegex(errors.InputError, "typo|can't be mapped"):
      files.load(path, columns={'rewards': 'typo'})


class EpisodeFilesTest(_Case):
  def test_drq_and_exorl_from_a_folder_or_a_glob(self):
    made = [one for seed in range(5) for one in _random(seed)]
    self.assertGreater(len(made), 10)
    for i, one in enumerate(made):
      rows = _rows('LEADS_IN', *one)
      self.write(
        f'20210101T000000_{i}_{len(one[1])}.npz',
        observation=rows['observations'][:, None],
        action=rows['actions'][:, None].astype(np.float32),
        reward=rows['rewards'][:, None],
        discount=1.0 - rows['terminals'][:, None],
        physics=rows['observations'],
      )
    for path in (self.folder, os.path.join(self.folder, '*.npz')):
      episodes = files.load(path)
      self.assertEqual(_steps(episodes), _expected(made))
      np.testing.assert_array_equal(
        episodes.extras['physics'], episodes.observation[:, 0]
      )

  def test_a_folder_of_plain_episodes(self):
    for i in (10, 2):
      self.write(f'{i}.npz', obs=[i, 0], acs=[0, i])
    episodes = files.load(self.folder, previous_actions=True)
    self.assertEqual(_steps(episodes), [[2, 2, 0, 1], [10, 10, 0, 1]])

  def dreamer(self, name, one):
    rows = _rows(name, *one)
    return {
      'state': rows['observations'],
      'log_score': rows['rewards'],
      'action': rows['actions'],
      'reward': rows['rewards'],
      'is_first': np.arange(len(one[0])) == 0,
      'is_last': rows['terminals'] | rows['timeouts'],
      'is_terminal': rows['terminals'],
    }

  def test_dreamer_v2(self):
    made = _random(0)
    for i, one in enumerate(made):
      self.write(f'{i}.npz', **self.dreamer('LEADS_IN', one))
    self.assertEqual(list(files.load(self.folder).observation), ['state'])
    for name in ('observation', 'observations'):
      episodes = files.load(self.folder, columns={name: 'state'})
      self.assertEqual(_steps(episodes), _expected(made))

  def test_dreamer_v3_with_unset_rows(self):
    made = _random(0)
    table = _joined([self.dreamer('REWARD_LEADS_IN', one) for one in made])
    count = len(table['action'])
    table = _joined([table, table])
    name = f'20250101T000000F000000-a1-b2-{count}.npz'
    self.write(name, **table, stepid=np.zeros((2 * count, 20), np.uint8))
    episodes = files.load(self.folder, columns={'observation': 'state'})
    self.assertEqual(_steps(episodes), _expected(made))

  @parameterized.parameters(
    {'discount': [1, 1, 0, 1, 1, 0]},
    {'discount': [1] * 6, 'episode_id': [0, 0, 0, 1, 1, 1]},
  )
  def test_two_episodes_with_the_names_of_drq(self, **marks):
    seen, acts = [0, 1, 3, 10, 11, 13], [0.0, 1, 2] * 2
    path = self.write(observation=seen, action=acts, reward=[0] * 6, **marks)
    self.assertEqual([s[0] for s in _steps(files.load(path))], [0, 1, 10, 11])

  def test_discrete_actions_are_ambiguous(self):
    path = self.write(
      observation=[5, 6, 7],
      action=[0, 2, 3],
      reward=[0, 4, 9],
      discount=[1, 1, 0],
    )
    with self.assertRaisesRegex(errors.InputError, 'previous_actions=False'):
      files.load(path)
    self.assertEqual(
      _steps(files.load(path, previous_actions=False)),
      [[5, 0, 0, 1], [6, 2, 4, 1], [7, 3, 9, 0]],
    )
    self.assertEqual(
      _steps(files.load(path, previous_actions=True)),
      [[5, 2, 4, 1], [6, 3, 9, 0]],
    )

  def test_last_rewards_are_judged_for_all_files(self):
    arrays = {'obs': [0.0, 1, 3], 'acs': [1, 2, 3]}
    for name in ('0.npz', '1.npz'):
      self.write(name, **arrays, reward=[0, 0, 1])
    self.assertEqual(files.load(self.folder).reward.sum(), 2)
    self.write('2.npz', **arrays, reward=[0, 5, 0])
    with self.assertWarnsRegex(errors.RelabelWarning, 'last row is left out'):
      self.assertTrue(files.load(self.folder).discount.all())

  def test_a_saved_file_with_added_arrays_is_not_replaced(self):
    episodes = files.load(self.write(obs=[0.0, 1, 3], acs=[1, 2]))
    path = os.path.join(self.folder, 'out.npz')
    files.save(episodes, path)
    files.save(episodes, path)
    np.savez(path, **dict(np.load(path)), notes=[1])
    with self.assertRaisesRegex(errors.InputError, 'overwrite'):
      files.save(episodes, path)
    self.assertIn('notes', np.load(path))

  def test_a_first_action_that_is_no_dummy_is_ambiguous(self):
    path = self.write(
      observation=[0.0, 1, 3],
      action=[1, 2, 3],
      reward=[0] * 3,
      discount=[1] * 3,
    )
    with self.assertRaisesRegex(errors.InputError, 'previous_actions=True'):
      files.load(path)
    shifted = files.load(path, previous_actions=True)
    np.testing.assert_array_equal(shifted.action[:-1], [2, 3])
    with self.assertWarnsRegex(errors.RelabelWarning, 'discount'):
      plain = files.load(path, columns={'obs': 'observation', 'acs': 'action'})
    np.testing.assert_array_equal(plain.action[:-1], [1, 2])


if __name__ == '__main__':
  absltest.main()
