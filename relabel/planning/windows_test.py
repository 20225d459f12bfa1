"""Compares windows with a plain loop."""

import hypothesis
import numpy as np
import tree
from absl.testing import absltest
from hypothesis import strategies as st

import relabel
from relabel import planning
from relabel.episodes import nest
from relabel.testing import data


def _stack(rows):
  return tree.map_structure(lambda *xs: np.stack(xs), *rows)


def _by_loop(episodes, horizon, history):
  for position, episode in enumerate(episodes):
    seen = list(nest.rows(episode.observation))
    done = list(nest.rows(episode.action))
    nothing = tree.map_structure(np.zeros_like, done[0])
    last = len(seen) - 1 - episode.facts['filler'][0]
    for t in range(last - horizon + 1):
      past = range(t - history, t)
      yield {
        'observation': seen[t],
        'past_observations': _stack([seen[max(k, 0)] for k in past]),
        'past_actions': _stack([done[k] if k >= 0 else nothing for k in past]),
        'past_mask': np.array([k >= 0 for k in past]),
        'actions': _stack(done[t : t + horizon]),
        'next_observations': _stack(seen[t + 1 : t + horizon + 1]),
        'task': episode.facts['task'][0],
        'episode': np.int64(position),
        'time': np.int64(t),
      }


class WindowsTest(absltest.TestCase):
  @data.examples(40)
  @hypothesis.given(
    st.integers(0, 99),
    st.sampled_from(data.World.KINDS),
    st.lists(st.integers(1, 7), max_size=4),
    st.integers(1, 4),
    st.integers(1, 5),
  )
  def test_agrees_with_loop(self, seed, kind, lengths, horizon, history):
    episodes = data.World(seed, kind).episodes([*lengths, 9], damage=0.4)
    episodes = episodes.replace(
      facts={**episodes.facts, 'task': np.arange(len(episodes)) % 3}
    )
    expected = _stack(list(_by_loop(episodes, horizon, history)))
    windows = planning.Windows(episodes, horizon, history)
    rows = np.random.default_rng(seed).integers(len(windows), size=80)
    for chosen in (slice(None), rows):
      want = nest.named(nest.map(lambda x, at=chosen: x[at], expected))
      got = nest.named({k: getattr(windows[chosen], k) for k in expected})
      self.assertEqual(nest.row_types(got), nest.row_types(want))
      np.testing.assert_equal(got, want)

  def test_samples_are_uniform_and_seeded(self):
    windows = planning.Windows(data.lines([0, 1], [10, 11, 12, 13]), history=0)
    drawn = windows.sample(4000, seed=0).observation[:, 0]
    states, counts = np.unique(drawn, return_counts=True)
    self.assertEqual(states.tolist(), [0, 10, 11, 12])
    np.testing.assert_allclose(counts, 1000, rtol=0.1)
    again = windows.sample(4000, seed=0)
    np.testing.assert_array_equal(again.observation[:, 0], drawn)
    self.assertEqual(again.past_actions.shape, (4000, 0))

  def test_statistics_skip_resets_and_survive_constants(self):
    episodes = data.lines([0, 1, 3], [100, 104, 105], goal=0.1)
    for horizon in (1, 2):
      stats = planning.Windows(episodes, horizon).statistics()
      states, changes = [0, 1, 100, 104], [1, 2, 4, 1]
      np.testing.assert_allclose(
        stats,
        [
          [np.mean(states), 0.1],
          [np.std(states), 1],
          [np.mean(changes), 0],
          [np.std(changes), 1],
        ],
      )

  def test_changes_of_unsigned_numbers_do_not_wrap(self):
    episodes = data.lines([5, 4, 1])
    episodes = episodes.replace(observation=episodes.observation.astype('u1'))
    stats = planning.Windows(episodes).statistics()
    self.assertEqual(stats.change_mean.tolist(), [-2, 0])

  def test_tasks_come_from_the_latent_of_flight_data(self):
    episodes = data.lines([0, 1, 2], [5, 6])
    column = np.array([[2.0], [3], [3], [-1], [-1]])
    for changes, tasks in (
      ({}, [-1, -1, -1]),
      ({'extras': {'latent': column}}, [2, 3, -1]),
      ({'facts': {'latent': [1, 0]}}, [1, 1, 0]),
      ({'facts': {'latent': [1, 0], 'task': [5, -1]}}, [5, 5, 0]),
    ):
      windows = planning.Windows(episodes.replace(**changes))
      self.assertEqual(windows.task.tolist(), tasks)
    for bad in (column / 2, column.repeat(2, 1), column * np.nan):
      with self.assertRaisesRegex(relabel.InputError, 'number the tasks'):
        _ = planning.Windows(episodes.replace(extras={'latent': bad})).task

  def test_bad_input(self):
    episodes = data.lines([0, 1, 2])
    with self.assertRaisesRegex(relabel.InputError, 'longest has 2'):
      planning.Windows(episodes, horizon=3)
    with self.assertRaisesRegex(relabel.InputError, 'Expected Episodes'):
      planning.Windows(episodes.frames)
    with self.assertRaisesRegex(relabel.InputError, 'NaN .* at frame 1'):
      planning.Windows(data.lines([0, np.nan, 2])).statistics()


if __name__ == '__main__':
  absltest.main()
