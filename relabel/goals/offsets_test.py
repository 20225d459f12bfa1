"""`OffsetLayout` shows what the environment would have under the new goal."""

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import nest
from relabel.goals import layouts
from relabel.sampling import buffer as buffer_lib
from relabel.testing import data

_FLAT = relabel.ConcatLayout(2)
_OFFSET = relabel.OffsetLayout(_FLAT, 2)
_MATRIX = np.array([[1, -2], [0, 0], [3, 1]])


def _offset(a, g):
  return np.hstack([a, g - a, g])


def _keyed(a, g):
  return {
    'achieved_goal': {'x': a[:, :1], 'y': a[:, 1]},
    'desired_goal': {'x': g[:, :1], 'y': g[:, 1]},
    'state': {'gap': a[:, 1] - g[:, 1]},
  }


def _stacked(a, g):
  frame = _offset(a, g)
  return np.stack([0 * frame, _offset(a + 1, g), frame], axis=1)


_CASES = [
  (_offset, _OFFSET),
  (
    lambda a, g: np.hstack([a, 2 * (a - g), a[:, :1], g @ _MATRIX.T, g]),
    relabel.OffsetLayout(
      relabel.OffsetLayout(_FLAT, 2, scale=-2), 5, scale=_MATRIX
    ),
  ),
  (
    _keyed,
    relabel.OffsetLayout(
      relabel.DictLayout(), 0, key='state/gap', scale=[[0, -1]]
    ),
  ),
  (_stacked, relabel.StackedLayout(_OFFSET)),
]


class OffsetLayoutTest(parameterized.TestCase):
  @parameterized.product(case=_CASES, dtype=[np.float32, np.int16])
  def test_entries_follow_the_goal(self, case, dtype):
    view, layout = case
    a, *goals = np.random.default_rng(0).integers(1, 9, (3, 300, 2))
    old, new = (nest.map(lambda x: x.astype(dtype), view(a, g)) for g in goals)
    for each in (layout, eval(repr(layout))):
      got = each.set_goal(nest.map(np.copy, old), each.desired(new))
      np.testing.assert_equal(got, new)
    rows = np.arange(0, 300, 2)
    layouts.put_goals(layout, old, rows, layout.desired(nest.take(new, rows)))
    np.testing.assert_equal(nest.take(old, rows), nest.take(new, rows))

  def test_the_same_goal_changes_no_byte(self):
    observation = np.float32([[0.1, 0.2, -0.0, np.nan, 0.3, 0.7]])
    got = _OFFSET.set_goal(observation.copy(), observation[:, 4:])
    self.assertEqual(got.tobytes(), observation.tobytes())

  @parameterized.parameters(False, True)
  def test_stored_copies_and_samples(self, stacked):
    episodes = data.lines(range(1, 9), range(11, 17))
    a, g = episodes.observation.T[..., None]
    view = _stacked if stacked else _offset
    episodes = episodes.replace(observation=view(a, g))
    layout = relabel.OffsetLayout(data.LINE, 1)
    layout = relabel.StackedLayout(layout) if stacked else layout
    hindsight = relabel.Hindsight(layout, data.MATCH, relabel.Future(2))
    buffer = buffer_lib.BufferCore(
      episodes[:0].frames, 100, hindsight, 0.8, 0.5, None, 0
    )
    buffer.add([episodes])
    windows, _ = buffer.sample(64, 2)
    for got in (
      relabel.apply(hindsight, episodes, seed=0).observation,
      np.concatenate(windows.observation),
    ):
      goal = layout.desired(got)
      self.assertGreater(len(np.unique(goal)), 4)
      np.testing.assert_array_equal(got, view(layout.achieved(got), goal))

  def test_mistakes_are_named(self):
    flat, goal = np.ones((1, 6), np.uint8), np.zeros((1, 2), np.uint8)
    for words, start, options in [
      ('Correct its start', 5, {}),
      ('a column for each', 2, {'scale': [[1, 2, 3]]}),
      ('finite number', 2, {'scale': [1, 2]}),
      ('finite number', 2, {'scale': 'one'}),
      ("can't hold -1", 2, {'scale': 2}),
      ("can't hold 0.5", 2, {'scale': 0.5}),
      ('one flat array', 2, {'key': 'state'}),
    ]:
      with self.assertRaisesRegex(relabel.InputError, words):
        relabel.OffsetLayout(_FLAT, start, **options).set_goal(flat, goal)
    with self.assertRaisesRegex(relabel.InputError, 'inside the Stacked'):
      relabel.OffsetLayout(relabel.StackedLayout(_FLAT), 2)


if __name__ == '__main__':
  absltest.main()
