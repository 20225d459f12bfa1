import collections
import os
import pathlib
import pickle
import tempfile
import tracemalloc
import warnings

import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames
from relabel.formats import base, files
from relabel.formats.arrays import trajectories

_V1 = pathlib.Path(__file__).parents[2] / 'testdata' / 'format_v1.npz'
Info = collections.namedtuple('Info', ['log_probability', 'state'])


def every_feature():
  """What testdata/format_v1.npz holds. Never change either."""
  count = np.arange(5)
  frames = Frames(
    step_type=np.int32([0, 1, 2, 0, 2]),
    observation=collections.OrderedDict(
      position=np.arange(10, dtype=np.float64).reshape(5, 2),
      image=np.arange(20, dtype=np.uint8).reshape(5, 2, 2),
      order=np.array([b'', b'go\0', b'\xff\0\0', b'stop', b'x'], object),
      nothing={},
    ),
    action=(count.astype(np.int8), [count > 2, np.zeros((5, 0), np.float16)]),
    policy_info=Info(count.astype(ml_dtypes.bfloat16), ()),
    next_step_type=np.int32([1, 2, 0, 2, 0]),
    reward=np.float32([0.5, -1, 0, 1, -0.0]),
    discount=np.float32([1, 1, 1, 0, 1]),
  )
  extras = {
    'note': np.array(['a', 'é', '', 'b\0', 'long'], object),
    'by_id': {7: count * 1j, 3: np.array(['a', 'bb', 'c', 'd', 'ü'])},
  }
  facts = {
    'id': [10, 2**62],
    'source_id': [3, 4],
    'task': [0, -1],
    'filler': [False, True],
    'headless': [True, False],
    'imagined': [False, True],
    'latent': np.float32([[1, 2], [3, 4]]),
    'name': np.array([b'one', b'two']),
  }
  return Episodes(frames, [3, 2], extras=extras, facts=facts)


def _plain(step_type, next_step_type, discount):
  count = np.arange(step_type.size, dtype=np.float32).reshape(step_type.shape)
  return Frames(
    step_type, {'x': count}, -count, (), next_step_type, count, discount
  )


def _transitions(rng, steps=40):
  observations = rng.normal(size=(steps + 1, 2))
  after = observations[1:].copy()
  after[rng.random(steps) < 0.1] += 1
  return {
    'observations': observations[:-1],
    'actions': rng.integers(5, size=steps),
    'rewards': rng.random((steps, 1)),
    'terminals': rng.random((steps, 1)) < 0.1,
    'timeouts': rng.random(steps) < 0.1,
    'next_observations': after,
  }


class _Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.path = self.folder / 'data.npz'

  def assert_same(self, got, want):
    got, want = trajectories.as_fields(got), trajectories.as_fields(want)

    def content(array):
      data = array.tolist() if array.dtype.kind in 'OSU' else array.tobytes()
      return f'{array.dtype.kind} {nest.row_types(array, 0)} {data}'

    for name in want:  # `repr` shows the kind and the order of containers.
      self.assertEqual(
        repr(nest.map(content, got[name])), repr(nest.map(content, want[name]))
      )

  def in_chunks(self, chunk_bytes, **more):
    options = base.Options(chunk_bytes=chunk_bytes, **more)
    chunks = files.read(str(self.path), options)
    return Episodes.concatenate(chunk.episodes for chunk in chunks)

  def save_plain(self, frames, **more):
    np.savez(self.path, **nest.named(frames), **more)


class OwnFormatTest(_Case):
  def test_version_1_is_read_and_written_for_ever(self):
    self.assert_same(files.load(_V1), every_feature())
    files.save(every_feature(), self.path)
    with np.load(self.path) as new, np.load(_V1) as old:
      self.assertEqual(list(new), list(old))
      self.assertEqual(old['format_version'], 1)
      self.assertEqual(old['observation/position'].shape, (5, 2))
      for name in old:
        np.testing.assert_array_equal(new[name], old[name], strict=True)

  def test_chunks_change_nothing(self):
    episodes = every_feature()
    files.save(episodes, self.path)
    whole = self.path.read_bytes()
    files.save([episodes[:0], episodes[:1], episodes[1:]], self.path)
    self.assertEqual(self.path.read_bytes(), whole)
    self.assert_same(self.in_chunks(1), episodes)

  def test_no_episodes(self):
    files.save(every_feature()[:0], self.path)
    self.assert_same(files.load(self.path), every_feature()[:0])

  @parameterized.parameters([((60,),), ((4, 15),)])
  def test_plain_files_follow_the_fragment_rules(self, shape):
    for seed in range(10):
      rng = np.random.default_rng(seed)
      kind, after = rng.choice(3, (2, *shape), p=[0.2, 0.6, 0.2])
      frames = _plain(kind, after, np.float32(rng.random(shape) < 0.7))
      self.save_plain(frames)
      want = Episodes.from_trajectory(frames)
      for chunk_bytes in (1, 200, 10**6):
        got = self.in_chunks(chunk_bytes)
        self.assert_same(got, want)
        self.assertEqual(got.fragments, want.fragments)

  def test_savez_of_a_whole_trajectory(self):
    frames = _plain(np.int32([0, 2]), np.int32([2, 0]), np.float32([1, 0]))
    np.savez_compressed(
      self.path, **frames._asdict(), cost=np.asfortranarray([[1, 2], [3, 4]])
    )
    got = files.load(self.path, boundary_terminates=True)
    self.assertEqual(got.observation['x'].tolist(), [0, 1])
    self.assertEqual(got.extras['cost'].tolist(), [[1, 2], [3, 4]])
    self.assertEqual(got.discount.tolist(), [0, 1])

  @parameterized.parameters(
    ({'format_version': 99}, 'version 99.*Upgrade'),
    ({'reward': np.zeros(3)}, r'reward has shape \(3,\)'),
    ({'discount': None}, 'no discount'),
    ({'step_type': np.float32([0, 2])}, 'step_type must hold one integer'),
    ({'facts/task': [1, 2]}, 'facts/task'),
    ({'facts/id': [0.5]}, "'id'"),
    ({'structure': '{}'}, 'structure'),
  )
  def test_bad_fields(self, changes, message):
    frames = _plain(np.int32([0, 2]), np.int32([2, 0]), np.ones(2))
    arrays = {**nest.named(frames), **changes}
    np.savez(self.path, **{k: v for k, v in arrays.items() if v is not None})
    with self.assertRaisesRegex(errors.InputError, f'data.npz: .*{message}'):
      files.load(self.path)

  def test_damage_gives_an_error_or_the_right_data(self):
    data = _V1.read_bytes()
    rng = np.random.default_rng(0)
    for at in rng.integers(len(data), size=300):
      self.path.write_bytes(data[:at])
      self.assertRaises(errors.InputError, files.load, self.path)
      self.path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
      try:
        got = files.load(self.path)
      except errors.InputError:
        continue
      self.assert_same(got, every_feature())

  def test_memory_is_bounded_on_both_sides(self):
    frames = _plain(np.int32([0, 2]), np.int32([2, 0]), np.ones(2))
    chunk = Episodes(frames._replace(observation=np.ones((2, 1 << 15))), [2])
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    files.save((chunk for _ in range(100)), self.path)
    chunks = files.read(str(self.path), base.Options(chunk_bytes=1 << 19))
    self.assertEqual(sum(len(chunk.episodes) for chunk in chunks), 100)
    peak = tracemalloc.get_traced_memory()[1]
    self.assertLess(peak, self.path.stat().st_size / 8)


class SaveTest(_Case):
  def test_failure_leaves_what_was_there(self):
    self.path.write_text('old')
    episodes = every_feature()
    odd = episodes.replace(extras={'a': np.array([None] * 5)})
    for bad, message in (
      ([episodes, episodes.replace(extras={})], 'differs from the first'),
      (odd, 'extras/a holds a Python NoneType'),
      ([], 'nothing to save'),
      (episodes.frames, 'Expected Episodes'),
    ):
      with self.assertRaisesRegex(errors.InputError, message):
        files.save(bad, self.path, overwrite=True)
      self.assertEqual(self.path.read_text(), 'old')
      self.assertEqual(os.listdir(self.folder), ['data.npz'])

  @parameterized.parameters(
    ('data.npz', 'exists'), ('a/b.npz', 'no folder'), ('b.pkl', 'in .npz')
  )
  def test_the_name_is_checked_before_the_work(self, name, message):
    self.path.write_text('old')
    chunks = iter([every_feature()])
    with self.assertRaisesRegex(errors.InputError, message):
      files.save(chunks, self.folder / name, overwrite=False)
    self.assertLen(list(chunks), 1)

  def test_replacing_keeps_link_and_mode(self):
    self.path.touch(0o600)
    (self.folder / 'link.npz').symlink_to(self.path)
    files.save(every_feature(), self.folder / 'link.npz')
    self.assertLen(files.load(self.path), 2)
    self.assertEqual(self.path.stat().st_mode & 0o777, 0o600)


class TransitionsTest(_Case):
  @parameterized.product(
    seed=(0, 1, 2, 3, 4), pickled=(False, True), autoreset=(None, 'disabled')
  )
  def test_agrees_with_a_plain_loop(self, seed, pickled, autoreset):
    data = _transitions(np.random.default_rng(seed))
    if not autoreset:  # Ends that lead on to the next row would be autoresets.
      data['next_observations'][data['terminals'][:, 0] | data['timeouts']] += 1
    if pickled:
      self.path.write_bytes(pickle.dumps(data))  # The name plays no part.
    else:
      np.savez(self.path, **data)
    rows, lengths, jumps = [], [], 0
    for t, (now, action, reward, terminal, timeout, after) in enumerate(
      zip(*data.values(), strict=True)
    ):
      marked = terminal[0] or timeout
      jump = t < 39 and (after != data['observations'][t + 1]).any()
      end = marked or jump or t == 39
      jumps += jump and not marked
      kind = int(len(rows) > sum(lengths))
      rows.append((kind, now, action, 1 + end, reward[0], 1 - terminal[0]))
      if end:
        rows.append((2, after, action, 0, 0, 1))
        lengths.append(len(rows) - sum(lengths))
    dtypes = (np.int32, float, int, np.int32, np.float32, np.float32)
    want = list(map(np.array, zip(*rows, strict=True), dtypes))
    want = Episodes(Frames(*want[:3], (), *want[3:]), lengths)
    for chunk_bytes in (1, 300, 10**6):
      got = self.in_chunks(chunk_bytes, autoreset=autoreset)
      self.assert_same(got, want)
      self.assertEqual(got.fragments['jump'], jumps)

  def test_dictionaries_and_infos(self):
    states = [{'a': np.float32([x]), 'b': np.nan} for x in range(3)]
    data = {
      'observations': states[:2],
      'next_observations': {'a': np.float32([[1], [2]]), 'b': [np.nan] * 2},
      'actions': [0, 1],
      'rewards': [0, 1],
      'terminals': [0, 1],
      'infos': [{'won': False}, {'won': True, 'score': 3}],
    }
    self.path.write_bytes(pickle.dumps(data))
    with self.assertWarnsRegex(errors.RelabelWarning, 'Left out infos/score'):
      got = files.load(self.path)
    self.assertEqual(got.observation['a'].tolist(), [[0], [1], [2]])
    self.assertEqual(got.extras['infos']['won'].tolist(), [False, True, True])
    np.savez(self.path, **{**data, 'infos': []})
    with warnings.catch_warnings():
      warnings.simplefilter('error')
      self.assert_same(files.load(self.path), got.replace(extras={}))

  def test_no_steps(self):
    np.savez(self.path, **_transitions(np.random.default_rng(0), 0))
    self.assertEmpty(files.load(self.path))

  @parameterized.parameters(
    ({'actions': np.zeros(39)}, r'actions has shape \(39,\)'),
    ({'actions': [[1], [1, 2]] * 20}, 'actions has no regular shape'),
    ({'rewards': np.zeros((40, 2))}, 'rewards must hold one number'),
    ({'terminals': np.full(40, 0.5)}, 'terminals holds 0.5'),
    ({'next_observations': np.zeros((40, 3))}, r'float64\[3\]'),
    ({'terminals': {}, 'timeouts': {}}, 'no terminals'),
    ({'observations': {}}, 'format is unknown .it holds actions'),
  )
  def test_bad_fields(self, changes, message):
    data = {**_transitions(np.random.default_rng(0)), **changes}
    self.path.write_bytes(pickle.dumps(data))
    with self.assertRaisesRegex(errors.InputError, f'data.npz: .*{message}'):
      files.load(self.path)

  def test_objects_in_an_npz_are_restricted_too(self):
    np.savez(self.path, observations=np.array([pathlib.PurePath('a')]))
    with self.assertRaisesRegex(errors.InputError, 'pathlib'):
      files.load(self.path)


if __name__ == '__main__':
  absltest.main()
