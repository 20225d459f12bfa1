"""Entries that depend on the goal are found, and no others."""

import collections
import itertools

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import nest
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.setups import dependents
from relabel.testing import data

_FLAT = relabel.ConcatLayout(2)


def _norm(x):
  return np.linalg.norm(x, axis=1, keepdims=True)


def _episodes(observations):
  parts = []
  for observation in observations:
    count = len(nest.flatten(observation)[0])
    kinds = np.int32([FIRST] + [MID] * (count - 2) + [LAST, FIRST])
    zeros = np.zeros(count, np.float32)
    frames = Frames(kinds[:-1], observation, zeros, (), kinds[1:], zeros, zeros)
    parts.append(relabel.Episodes(frames, [count]))
  return relabel.Episodes.concatenate(parts).renumbered()


def _walks(count=6, seed=0, size=2):
  """Yields each episode's achieved goals, its goal, and a hand's position."""
  rng = np.random.default_rng(seed)
  for _ in range(count):
    achieved, hand = np.float32(rng.normal(size=(2, 13, size)).cumsum(1))
    hand[0] = 0.3
    yield achieved, np.float32(rng.normal(size=(1, size))).repeat(13, 0), hand


def _flat(middle):
  return lambda a, g, h: np.hstack([a, middle(a, g, h), g], dtype=np.float32)


def _stack(column, mode='constant'):
  padded = np.pad(column, [(2, 0), (0, 0)], mode)
  return np.stack([padded[i : i + len(column)] for i in range(3)], axis=1)


def _one_by_one(episodes, layout):
  seen = collections.Counter()
  return [dependents.find(x, layout, seen) for x in episodes]


def _keyed(a, g, **more):
  return {'achieved_goal': a, 'desired_goal': g, **more}


class FindTest(parameterized.TestCase):
  def assert_follows(self, view, layout, **options):
    """The layout that is found shows what the environment would have."""
    walks = list(_walks(**options))
    episodes = _episodes(view(*x) for x in walks)
    want = _episodes(view(a, 1 - g, h) for a, g, h in walks).observation
    for found in (
      dependents.find(episodes, layout),
      _one_by_one(episodes, layout)[-1],
    ):
      self.assertEqual({x.certain for x in found}, {True})
      better = dependents.following(layout, found)
      copy = nest.map(np.copy, episodes.observation)
      got = better.set_goal(copy, layout.desired(want))
      for pair in zip(*map(nest.flatten, (got, want)), strict=True):
        np.testing.assert_allclose(*pair, atol=2e-5)
      self.assertEmpty(dependents.find(episodes, better))
    return better

  @parameterized.parameters(
    (lambda a, g, h: g,),
    (lambda a, g, h: g / 3,),
    (lambda a, g, h: g - a,),
    (lambda a, g, h: 2.5 * (a - g),),
    (lambda a, g, h: (g - a)[:, 1:],),
    (lambda a, g, h: np.hstack([g[:, ::-1], h, a - g]),),
    (lambda a, g, h: np.hstack([h, g - h]),),
    (lambda a, g, h: np.hstack([g - h, h]),),
    (lambda a, g, h: np.hstack([h, h - g]),),
    (lambda a, g, h: np.hstack([np.ones_like(h), a, g - a]),),
  )
  def test_affine_entries_follow_the_goal(self, middle):
    view = _flat(middle)
    for seed in range(5):
      self.assert_follows(view, _FLAT, seed=seed)
    stacked = relabel.StackedLayout(_FLAT)
    self.assert_follows(lambda *x: _stack(view(*x)), stacked)

  def test_a_position_that_starts_anywhere(self):
    view = _flat(lambda a, g, h: np.hstack([g - h[::-1] / 8, h[::-1] / 8]))
    self.assert_follows(view, _FLAT, count=20)

  def test_a_goal_of_several_arrays(self):
    def view(a, g, h):
      return _keyed(
        *[{'x': x[:, :2], 'y': x[:, 2]} for x in (a, g)],
        state={'gap': g[:, 2] - a[:, 2], 'rest': np.hstack([h, g[:, :2]])},
      )

    self.assert_follows(view, relabel.DictLayout(), size=3)

  def test_a_wrong_scale_is_made_up_for(self):
    wrong = relabel.OffsetLayout(_FLAT, 2, scale=-1)
    self.assert_follows(_flat(lambda a, g, h: g - a), wrong)

  def test_the_layout_prints_round_scales(self):
    layout = self.assert_follows(_flat(lambda a, g, h: 0.1 * (a - g)), _FLAT)
    self.assertEqual(
      repr(layout), repr(relabel.OffsetLayout(_FLAT, 2, scale=-0.1))
    )

  @parameterized.parameters(
    (lambda a, g, h: _norm(g - a), '[2] (the distance'),
    (lambda a, g, h: -(_norm(g - a) ** 2), '[2] (the squared distance'),
    (lambda a, g, h: (g - a) / _norm(g - a), '[2:4] (the direction'),
    (lambda a, g, h: _stack(g).reshape(-1, 6)[:, :4], '[2:6] (a copy'),
  )
  def test_other_functions_are_named(self, middle, words):
    episodes = _episodes(_flat(middle)(*x) for x in _walks())
    for found in (
      dependents.find(episodes, _FLAT),
      _one_by_one(episodes, _FLAT)[-1],
    ):
      self.assertEqual({x.certain for x in found}, {True})
      with self.assertRaisesRegex(relabel.InputError, 'extending.md') as error:
        dependents.following(_FLAT, found)
      self.assertIn(f'observation{words}', str(error.exception))

  @parameterized.parameters('edge', 'constant')
  def test_fields_that_were_stacked_and_then_flattened(self, mode):
    episodes = _episodes(
      np.hstack([_stack(x, mode).reshape(-1, 6) for x in parts])
      for parts in _walks()
    )
    for layout, columns in [
      (relabel.ConcatLayout(2, desired_start=8), [6, 7, 10, 11]),
      (relabel.ConcatLayout(2, 4, desired_start=10), [6, 7, 8, 9]),
    ]:
      found = dependents.find(episodes, layout)
      self.assertEqual([x.column for x in found if x.certain], columns)

  @parameterized.parameters([(40, 40, 3)], [(5000,)], [(2000,)], [(30,)])
  def test_a_field_that_copies_a_goal_of_any_size(self, shape):
    rng = np.random.default_rng(0)
    goals = rng.integers(2, size=(4, 1, *shape), dtype=np.uint8).repeat(5, 1)
    episodes = _episodes(
      _keyed(rng.integers(2, size=g.shape, dtype=np.uint8), g, again=g)
      for g in goals
    )
    found = dependents.find(episodes, relabel.DictLayout())
    self.assertEqual({(x.key, x.certain) for x in found}, {('again', True)})
    layout = dependents.following(relabel.DictLayout(), found)
    new = episodes.observation['achieved_goal']
    got = layout.set_goal(episodes.observation, new)
    np.testing.assert_array_equal(got['again'], new)

  def test_one_goal_is_not_certain_and_a_refutation_lasts(self):
    view = _flat(lambda a, g, h: g - a)
    episodes = _episodes(view(*x) for x in _walks())
    found = _one_by_one(episodes[[0, 0, 1]], _FLAT)
    self.assertEqual(
      [[x.certain for x in each] for each in found],
      [[False] * 2, [False] * 2, [True] * 2],
    )
    episodes.observation[:13, 2:4] += 0.5
    self.assertFalse(any(_one_by_one(episodes, _FLAT)))

  def test_an_offset_to_one_round_goal_is_uncertain(self):
    view = _flat(lambda a, g, h: g - a)
    episodes = _episodes(view(a, 0 * g + 0.8, h) for a, g, h in _walks())
    found = dependents.find(episodes, _FLAT)
    self.assertEqual([x.column for x in found if not x.certain], [2, 3])

  @parameterized.parameters(
    (lambda x: np.arctan2(x[:, 1:], x[:, :1]), [2]),
    (lambda x: _norm(x) < 2, [2]),
    (lambda x: np.abs(x).sum(1, keepdims=True), [2]),
    (lambda x: x.clip(-0.5, 0.5), [2, 3]),
    (np.sign, [2, 3]),
  )
  def test_monotone_functions_of_the_gap(self, function, columns):
    def episodes(gap, seed=0):
      view = _flat(lambda *x: function(gap(*x)))
      return _episodes(view(*x) for x in _walks(24, seed))

    stale, seen = episodes(lambda a, g, h: g - a), collections.Counter()
    self.assertEqual(
      [(x.column, x.weights, x.certain) for x in dependents.find(stale, _FLAT)],
      [(column, None, True) for column in columns],
    )
    for seed in range(5):
      for gap in (lambda a, g, h: 0.3 - a, lambda a, g, h: h - a):
        self.assertEmpty(dependents.find(episodes(gap, seed), _FLAT))
    dependents.find(episodes(lambda a, g, h: h - a), _FLAT, seen)
    self.assertEmpty(dependents.find(stale, _FLAT, seen))

  def test_the_counter_stops_growing(self):
    view = _flat(lambda a, g, h: np.hstack([g, h, g - h]))
    seen, sizes = collections.Counter(), []
    for walk in _walks(30):
      dependents.find(_episodes([view(*walk)]), _FLAT, seen)
      sizes.append(len(seen))
    self.assertEqual(sizes[15], sizes[-1])
    self.assertEqual({type(x) for x in seen.values()}, {int})
    self.assertEqual({key[:6] for key in seen}, {'audit_'})

  def assert_none(self, episodes, layout):
    self.assertEmpty(dependents.find(episodes, layout))
    self.assertFalse(any(_one_by_one(episodes, layout)))

  @parameterized.product(relative=[False, True], fixed=[False, True])
  def test_landmarks(self, relative, fixed):
    rng = np.random.default_rng(0)
    for seed in range(10):
      observations, marks = [], np.float32(rng.normal(size=(3, 2)))
      for a, g, _ in _walks(5, seed):
        marks = marks if fixed else np.float32(rng.normal(size=(3, 2)))
        shown = [mark - relative * a for mark in marks]
        observations.append(np.hstack([a, *shown, 0 * g + rng.choice(marks)]))
      self.assert_none(_episodes(observations), _FLAT)

  def test_constants_that_equal_an_entry_of_the_goal(self):
    height = np.full((13, 1), 0.4247, np.float32)
    episodes = _episodes(
      np.hstack([a, height, 2 * height, 0 * h, g[:, :1], height])
      for a, g, h in _walks()
    )
    self.assert_none(episodes, _FLAT)

  def test_small_grids(self):
    for seed, kind in itertools.product(range(25), data.World.KINDS):
      world = data.World(seed, kind, [np.float32, np.uint8][seed % 2])
      self.assert_none(world.episodes([1, 2, 5, 3]), world.layout)

  def test_bit_vectors(self):
    rng = np.random.default_rng(0)
    for size in (1, 2, 4, 8, 20) * 4:
      bits = rng.integers(2, size=(6, 3, 1, size)).repeat(6, 2)
      bits[:, 0] ^= rng.random((6, 6, size)) < 0.1
      episodes = _episodes(np.hstack([a, 1 - a, x, g]) for a, x, g in bits)
      self.assert_none(episodes, relabel.ConcatLayout(size))

  def test_columns_that_hold_no_numbers(self):
    def view(a, g, h):
      return _keyed(a, g, text=np.full(13, 'x'), odd=h * [np.nan, np.inf])

    episodes = _episodes(view(*x) for x in _walks())
    self.assert_none(episodes, relabel.DictLayout())


if __name__ == '__main__':
  absltest.main()
