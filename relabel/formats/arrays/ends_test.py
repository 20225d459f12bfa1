"""Episodes end where they end, however a file of arrays says so."""

import contextlib
import itertools
import os
import pathlib
import pickle
import struct
import tempfile

import gymnasium
import h5py
import numpy as np
import scipy.io
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import base, files
from relabel.testing import damage, data


@contextlib.contextmanager
def _caught():
  """Collects warnings, but for the one on a truncated last row's reward."""
  with data.caught() as texts:
    yield texts
  texts[:] = [text for text in texts if 'last row is left out' not in text]


def _states(episodes):
  """Each episode's real observations: a filler is none."""
  return [
    e.observation[: -1 if e.facts['filler'][0] else None].tolist()
    for e in episodes
  ]


def _moves(episodes):
  return [
    (tuple(a), tuple(b))
    for states in _states(episodes)
    for a, b in itertools.pairwise(states)
  ]


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    folder = self.enter_context(tempfile.TemporaryDirectory())
    self.path = pathlib.Path(folder, 'log.npz')

  def write_hdf5(self, arrays):
    with h5py.File(self.path, 'w') as file:
      for name, array in arrays.items():
        file[name] = array

  def load(self, arrays=None, warns=None, **options):
    """Loads, and checks the warnings, and that chunks change nothing."""
    if arrays:
      np.savez(self.path, **arrays)
    with _caught() as texts:
      whole = files.load(self.path, **options)
    with data.caught():
      small = base.Options(chunk_bytes=50, **options)
      chunks = [c.episodes for c in files.read(str(self.path), small)]
    damage.assert_same(Episodes.concatenate(chunks), whole)
    self.assertEqual(Episodes.concatenate(chunks).fragments, whole.fragments)
    if warns is None:
      self.assertEmpty(texts)
    else:
      self.assertRegex(' '.join(texts), warns)
    return whole

  def sample(self, name):
    if not os.environ.get('RELABEL_DATA'):
      self.skipTest('RELABEL_DATA is not set.')
    return pathlib.Path(os.environ['RELABEL_DATA'], name)


class MarksTest(_Case):
  @parameterized.product(seed=(0, 1, 2), has_next=(False, True), short=(0, 1))
  def test_every_way_gives_the_same_episodes(self, seed, has_next, short):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 7, size=rng.integers(2, 8))
    want = [
      (100 * i + rng.random(n + 1).cumsum()).tolist()
      for i, n in enumerate(sizes)
    ]
    index = np.repeat(rng.permutation(len(sizes)), sizes)
    first = np.diff(index, prepend=-1) != 0
    last = np.roll(first, -1)
    now, after = (('observations', 'next_observations'), ('obs', 'next_obs'))[
      short
    ]
    arrays = {
      now: [x for states in want for x in states[:-1]],
      'actions': index,
      'rewards': 1 + index,
    }
    if has_next:
      arrays[after] = [x for states in want for x in states[1:]]
    else:
      want = [states[:-1] for states in want]
    for target, spellings, values in (
      ('timeouts', ('truncated', 'dones', 'episode_terminals'), last),
      ('done', ('is_last', 'episode_ends'), last),
      ('episode_starts', ('is_first',), first),
      ('episode_index', ('episode_id',), index),
      ('episode_step', ('timesteps',), np.hstack(list(map(range, sizes)))),
      ('episode_sizes', ('episode_lengths',), sizes),
      ('episode_ends', (), sizes.cumsum()),
    ):
      for name in (target, *spellings):
        with self.subTest(name):
          got = self.load({**arrays, name: values})
          self.assertEqual(_states(got), want)
          self.assertTrue(got.discount.all())
      got = self.load({**arrays, 'x': values}, columns={target: 'x'})
      self.assertEqual(_states(got), want)

  def test_the_advice_for_an_unknown_mark(self):
    arrays = {'obs': range(4), 'acs': range(4), 'new_episode': [1, 0, 1, 0]}
    self.load(arrays, 'new_episode may mark.*first rows to episode_starts')
    got = self.load(columns={'episode_starts': 'new_episode'})
    self.assertEqual(_states(got), [[0, 1], [2, 3]])

  def test_a_counter_shows_the_time_limit_that_terminals_lacks(self):
    arrays = {'obs': range(6), 'acs': range(6), 'terminals': [0, 1, 0, 0, 0, 0]}
    got = self.load({**arrays, 'step': [1, 2, 1, 2, 1, 2]})
    self.assertEqual(_states(got), [[0, 1], [2, 3], [4, 5]])
    for other in (range(6), [0] * 6, [0, 0, 1, 1, 0, 0]):
      self.assertLen(self.load({**arrays, 'step': other}), 2)

  def test_the_dones_of_stable_baselines_3_include_timeouts(self):
    arrays = {'observations': range(6), 'actions': range(6)}
    arrays |= {'dones': [0, 1, 0, 1, 0, 0], 'timeouts': [0, 1, 0, 0, 0, 0]}
    got = self.load({**arrays, 'rewards': [0, 0, 0, 1, 0, 0]})
    self.assertEqual(_states(got), [[0, 1], [2, 3], [4, 5]])
    self.assertEqual(got.discount.tolist(), [1, 1, 1, 0, 1, 1, 1])

  def test_with_no_ends_it_says_why(self):
    arrays = {'observations': range(4), 'actions': range(4)}
    with self.assertRaisesRegex(errors.InputError, 'episode_ends must be'):
      self.load({**arrays, 'episode_ends': [1, 3]})
    with self.assertRaisesRegex(errors.InputError, 'unknown.*episode_rows='):
      self.load({**arrays, 'next_observations': [1, 7, 3, 9]})
    self.assertEqual(_states(self.load(episode_rows=2)), [[0, 1, 7], [2, 3, 9]])

  def test_the_advice_for_arrays_by_episode(self):
    mapping = {'obs': 'observations', 'acs': 'actions'}
    seen = np.arange(12).reshape(3, 4, 1)
    arrays = {'observations': seen, 'actions': seen}
    np.savez(self.path, **arrays, dones=np.eye(4)[[3, 3, 3]])
    for mode in (None, 'disabled'):
      with self.assertRaisesRegex(errors.InputError, 'observations to obs'):
        self.load(autoreset=mode)
    self.assertEqual(_states(self.load(columns=mapping)), seen.tolist())
    parts = [seen[0], seen[1, :2]]
    paths = [dict.fromkeys(arrays, p) | {'terminals': 0 * p} for p in parts]
    self.path.write_bytes(pickle.dumps(paths))
    with self.assertRaisesRegex(errors.InputError, 'observations to obs'):
      self.load()
    got = self.load(columns=mapping)
    self.assertEqual(_states(got), [part.tolist() for part in parts])

  def test_the_advice_for_a_folder(self):
    files.save(data.line([0, 1, 2, 3]), self.path)
    self.path.with_name('LICENSE').write_text('MIT')
    with self.assertRaisesRegex(errors.InputError, 'such as') as caught:
      files.load(self.path.parent)
    advised = str(caught.exception).split('such as ')[1].removesuffix('.')
    self.assertLen(files.load(advised), 1)

  def test_a_time_limit_with_no_marks(self):
    rng = np.random.default_rng(0)
    sizes = [1000, 300, 1000, 1000, 1000]
    walks = [
      rng.normal(size=3) * 30 + rng.normal(size=(n, 3)).cumsum(0) for n in sizes
    ]
    count = np.arange(sum(sizes))
    arrays = {'observations': np.concatenate(walks), 'terminals': count == 1299}
    np.savez(self.path, actions=count, rewards=count + 1, **arrays)
    with self.assertRaisesRegex(errors.InputError, 'episode_rows=1000'):
      files.load(self.path)
    with _caught() as texts:
      got = files.load(self.path, episode_rows=1000)
    self.assertEmpty(texts)
    self.assertEqual(_states(got), [walk.tolist() for walk in walks])

  def test_a_time_limit_with_no_jumps_to_show_it(self):
    count = np.arange(1500)
    arrays = {'observations': count, 'actions': count, 'rewards': count + 1}
    np.savez(self.path, terminals=0 * count, **arrays)
    with _caught() as texts:  # Nothing speaks for a time limit.
      self.assertLen(files.load(self.path), 1)
    self.assertEmpty(texts)
    got = files.load(self.path, episode_rows=1000)
    self.assertEqual(got.lengths.tolist(), [1000, 500])

  def test_a_time_limit_where_terminals_marks_success(self):
    marks = [0, 1, 1, 0, 0, 0, 1, 1]
    arrays = {'observations': range(8), 'actions': range(8), 'rewards': marks}
    self.load({**arrays, 'terminals': marks}, 'success.*episode_rows=')
    got = self.load(episode_rows=4)
    self.assertEqual(_states(got), [[0, 1, 2, 3], [4, 5, 6, 7]])
    self.assertTrue(got.discount.all())

  def test_options_that_play_no_part(self):
    arrays = {'obs': range(4), 'acs': range(4), 'episode_sizes': [4]}
    self.assertLen(self.load(arrays, 'play no part', episode_rows=2), 1)
    files.save(data.line([0, 1, 2, 3]), self.path, overwrite=True)
    self.assertLen(self.load(warns='play no part', episode_rows=2), 1)

  def test_the_advice_on_actions_of_one_number(self):
    arrays = {'obs': np.ones((2, 4, 1)), 'acs': np.ones((2, 3))}
    self.assertLen(self.load(arrays, 'a last axis of size 1'), 1)
    got = self.load({**arrays, 'acs': np.ones((2, 3, 1))})
    self.assertEqual(got.lengths.tolist(), [4, 4])

  def test_what_the_loader_of_ogbench_returns(self):
    regular = {
      'observations': [0, 1, 10, 11],
      'next_observations': [1, 2, 11, 12],
      'terminals': np.float32([0, 1, 0, 1]),
    }
    compact = {
      'observations': [0, 1, 2, 10, 11, 12],
      'terminals': [0, 1, 1, 0, 1, 1],
      'valids': [1, 1, 0, 1, 1, 0],
    }
    for arrays, warns in (
      (regular, 'read as OGBench'),
      ({**regular, 'valids': [1] * 4}, None),
      ({**compact, 'rewards': [-1] * 6}, None),
      ({**compact, 'next_observations': [1, 2, 10, 11, 12, 12]}, None),
    ):
      got = self.load({**arrays, 'actions': arrays['observations']}, warns)
      self.assertEqual(_states(got), [[0, 1, 2], [10, 11, 12]])
      self.assertTrue(got.discount.all())

  def test_whole_doubles_that_matlab_stored_as_bytes(self):
    arrays = {'obs': np.uint8([[1, 2], [3, 4]]), 'acs': [[1j], [2j]]}
    scipy.io.savemat(self.path, arrays, appendmat=False)
    held = bytearray(self.path.read_bytes())
    struct.pack_into('=I', held, 144, 6)  # The class of obs: double.
    self.path.write_bytes(held)
    got = self.load()
    self.assertEqual(got.observation.dtype, np.float64)
    self.assertEqual(got.action[0], 1j)


def _record(mode, steps=90, count=3):
  """Returns a log [time, environments], and the moves that really happened."""
  real = []

  class Witness(gymnasium.Wrapper):
    def reset(self, **options):
      self.seen, info = self.env.reset(**options)
      return self.seen, info

    def step(self, action):
      result = self.env.step(action)
      real.append((tuple(self.seen.tolist()), tuple(result[0].tolist())))
      self.seen = result[0]
      return result

  envs = gymnasium.vector.SyncVectorEnv(
    [lambda: Witness(gymnasium.make('CartPole-v1', max_episode_steps=17))]
    * count,
    autoreset_mode=gymnasium.vector.AutoresetMode[mode.upper()],
  )
  rng, log = np.random.default_rng(0), []
  seen, _ = envs.reset(seed=0)
  for _ in range(steps):
    action = rng.integers(2, size=count)
    after, reward, terminated, truncated, _ = envs.step(action)
    log.append((seen, action, after, reward, terminated, truncated))
    seen, done = after, terminated | truncated
    if mode == 'disabled' and done.any():
      seen, _ = envs.reset(options={'reset_mask': done})
  keys = ('obs', 'acs', 'next_obs', 'rewards', 'terminated', 'truncated')
  stacked = map(np.stack, zip(*log, strict=True))
  return dict(zip(keys, stacked, strict=True)), real


class AutoresetTest(_Case):
  @parameterized.product(mode=base.AUTORESETS, has_next=(True, False))
  def test_real_vector_environments(self, mode, has_next):
    log, real = _record(mode)
    ends = int((log['terminated'] | log['truncated']).sum())
    if not has_next:
      del log['next_obs']
    np.savez(self.path, **log)
    with self.assertRaisesRegex(errors.InputError, 'pass autoreset='):
      files.load(self.path)
    got = self.load(autoreset=mode)
    self.assertContainsSubset(_moves(got), real)
    if has_next and mode != 'same_step':
      self.assertCountEqual(_moves(got), real)
    self.assertGreaterEqual(len(_moves(got)), len(real) - ends - 3)
    self.assertEqual((got.discount == 0).sum(), log['terminated'].sum())

    one = {name: array[:, 0] for name, array in log.items()}
    shows = mode == 'next_step' or (has_next and mode == 'same_step')
    found = self.load(one, mode.replace('_', ' ') if shows else None)
    self.assertContainsSubset(_moves(found), real)
    damage.assert_same(found, self.load(autoreset=mode))

  @parameterized.parameters(
    ([0, 1, 100, 101, 200], [0, 1, 0, 1], 'same step', [[0, 1], [100, 101]]),
    ([0, 1, 2, 100, 101], [0, 1, 0, 0], 'next step', [[0, 1, 2], [100, 101]]),
    ([0, 1, 2, 3, 4], [0, 1, 0, 0], 'neither move', [[0, 1], [3, 4]]),
  )
  def test_small_logs(self, states, marks, warns, want):
    arrays = {'observations': states[:-1], 'next_observations': states[1:]}
    got = self.load({**arrays, 'actions': marks, 'terminals': marks}, warns)
    self.assertEqual(_states(got), want)
    self.assertEqual(got.fragments['no_step'], int(not marks[-1]))
    got = self.load(autoreset='disabled')
    self.assertEqual(_states(got), [states[:3], states[2:]])

  def test_a_vector_log_too_short_to_hold_an_end(self):
    log, real = _record('next_step', steps=4)
    np.savez(self.path, **log)
    with self.assertRaisesRegex(errors.InputError, 'pass autoreset='):
      files.load(self.path)
    del log['next_obs']
    self.load(log, 'marks no end.*pass autoreset=')
    got = self.load(autoreset='next_step')
    self.assertCountEqual(_moves(got), real[:-3])

  def test_environments_that_take_turns(self):
    log, real = _record('next_step')
    del log['next_obs']
    flat = {name: np.concatenate(array) for name, array in log.items()}
    self.load(flat, r'take turns.*\[time, 3, ...\]', autoreset='next_step')
    self.assertContainsSubset(
      _moves(self.load(log, autoreset='next_step')), real
    )

  def test_episodes_that_repeat_take_no_turns(self):
    noise = np.random.default_rng(0).normal(size=300) / 100
    place = np.arange(300) % 3
    self.load({'obs': place + noise, 'acs': place, 'done': place == 2})

  def test_a_lone_reward_of_zero_hints_at_a_reset(self):
    log = {'obs': range(6), 'acs': range(6), 'done': [0, 1, 0, 0, 0, 0]}
    self.load({**log, 'rewards': [-1, -1, 0, -1, -1, -1]}, 'may be a reset')

  def test_a_row_that_may_be_a_reset(self):
    count = np.arange(40)
    arrays = {'obs': count, 'acs': count, 'rewards': 0 * count}
    got = self.load({**arrays, 'done': count % 4 == 2}, 'may be a reset')
    damage.assert_same(got, self.load(autoreset='disabled'))
    got = self.load(autoreset='next_step')
    self.assertEqual(_states(got), count.reshape(10, 4).tolist())

  def test_one_end_is_enough_for_a_warning(self):
    log = {'obs': [0, 1, 2, 9, 10], 'acs': [0] * 5, 'done': [0, 1, 0, 0, 0]}
    self.load(log, 'may be a reset')
    got = self.load(autoreset='next_step')
    self.assertEqual(_states(got), [[0, 1, 2], [9, 10]])

  def test_qlearning_dataset(self):
    """It drops the row of a timeout, and shifts the observations."""
    got = self.load(
      {
        'observations': [0, 1, 100, 200, 201],
        'next_observations': [1, 100, 101, 201, 202],
        'actions': [0] * 5,
        'rewards': [1] * 5,
        'terminals': [0, 1, 0, 0, 0],
      },
      'same step',
    )
    self.assertEqual(_states(got), [[0, 1], [100, 101], [200, 201, 202]])


class ReadersTest(_Case):
  def test_d3rlpy_by_episode(self):
    arrays = {'columns': [b'observations'], 'num_episodes': 2, 'version': '2.1'}
    for i, size in enumerate((3, 2)):
      count = 10 * i + np.arange(size)
      arrays[f'observations_{i}_0'] = arrays[f'actions_{i}'] = count
      arrays[f'observations_{i}_1'] = arrays[f'rewards_{i}'] = -count[:, None]
      arrays[f'terminated_{i}'] = bool(i)
    self.write_hdf5(arrays)
    got = self.load()
    self.assertEqual(got.observation[0].tolist(), [0, 1, 2, 10, 11, 11])
    self.assertEqual(got.discount.tolist(), [1, 1, 1, 1, 0, 1])
    self.assertEqual(got.reward.tolist(), [0, -1, 0, -10, -11, 0])
    self.assertEqual(got.action.tolist(), [0, 1, 2, 10, 11, 11])

  def test_flat_d3rlpy(self):
    arrays = {'observations': range(5), 'actions': range(5), 'rewards': [1] * 5}
    arrays |= {'terminals': [0, 0, 0, 1, 1], 'discrete_action': True}
    arrays['episode_terminals'] = [0, 1, 0, 0, 1]
    self.write_hdf5(arrays)
    self.load(warns='no version')
    self.write_hdf5({**arrays, 'version': '1.0'})
    got = self.load()
    self.assertEqual(_states(got), [[0, 1], [2, 3, 4]])
    self.assertEqual(got.action.tolist(), [0, 1, 2, 3, 4, 4])
    self.assertEqual(got.discount.tolist(), [1, 1, 1, 1, 0, 1])

  def test_imitation(self):
    arrays = {'obs': range(7), 'acts': range(5), 'rews': range(5)}
    got = self.load({**arrays, 'indices': [2], 'terminal': [True, False]})
    self.assertEqual(_states(got), [[0, 1, 2], [3, 4, 5, 6]])
    self.assertEqual(got.discount.tolist(), [1, 0, 1, 1, 1, 1, 1])

  def test_stable_baselines(self):
    arrays = {
      'obs': range(5),
      'actions': range(5),
      'episode_returns': [7, 8, 9],
    }
    got = self.load({**arrays, 'episode_starts': [1, 0, 1, 1, 0]})
    self.assertEqual(got.action.tolist(), [0, 1, 3, 4])
    self.assertEqual(got.facts['episode_returns'].tolist(), [7, 9])
    with self.assertRaisesRegex(errors.InputError, 'episode_starts has shape'):
      self.load({**arrays, 'episode_starts': [1, 0, 1, 1, 0, 1]})

  def test_a_lively_first_step_is_no_reset(self):
    with _caught() as texts:
      files.load(self.sample('d4rl/*umaze*'))
    self.assertEmpty(texts)

  def test_d3rlpy_sample(self):
    with _caught() as texts:
      got = files.load(self.sample('d3rlpy/cartpole_random_v1.1.0.h5'))
    self.assertEmpty(texts)
    self.assertLen(got, 4512)
    self.assertEqual(got.num_frames - got.facts['filler'].sum(), 99_999)

  def test_stable_baselines_sample(self):
    self.path = self.sample('stable_baselines/expert_pendulum.npz')
    with _caught() as texts:
      got = files.load(self.path)
    self.assertEmpty(texts)
    self.assertEqual(got.lengths.tolist(), [200] * 100)
    with np.load(self.path) as file:
      np.testing.assert_array_equal(got.observation, file['obs'])
      np.testing.assert_array_equal(got.action, file['actions'])
      np.testing.assert_array_equal(
        got.facts['episode_returns'], file['episode_returns']
      )

  def test_imitation_sample(self):
    self.path = self.sample('imitation/pendulum.npz')
    got = self.load(warns='episode_rows=200')
    self.assertEqual(got.lengths.tolist(), [201] * 56)
    self.assertTrue(self.load(episode_rows=200).discount.all())


if __name__ == '__main__':
  absltest.main()
