"""Tests that a failed episode leaves no goal in a large reservoir."""

import tracemalloc

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import archive
from relabel.testing import data
from relabel.transforms import runner


def wide(first, steps, width=10_000):
  """An episode whose goals take 40 kB each."""
  states = range(first, first + steps + 1)
  goal = np.float32(states)[:, None].repeat(width, axis=1)
  observation = {'achieved_goal': goal, 'desired_goal': 0 * goal - 1}
  return data.line(states).replace(observation=observation).renumbered(first)


def no_large_goals(steps):
  if (steps.desired_goal[:, 0] >= 5000).any():
    raise ValueError('A bad goal.')
  return -np.ones(len(steps)), np.zeros(len(steps), bool)


def make(strategy):
  hindsight = relabel.Hindsight(
    relabel.DictLayout(), no_large_goals, strategy, terminate=False, audit='off'
  )
  return runner.Runner(hindsight, seed=0)


def goals(job, episodes):
  chunks = job.feed(episodes)
  return np.concatenate([x.observation['desired_goal'][:, 0] for x in chunks])


class ReservoirTest(parameterized.TestCase):
  @parameterized.product(mixed=[False, True], saved=[None, 'before', 'after'])
  def test_only_the_bad_episode_is_refused(self, mixed, saved):
    strategy = relabel.AnyEpisode(4, capacity=40)
    if mixed:
      strategy = relabel.Mixture({strategy: 1})
    job, spared = make(strategy), make(strategy)
    for each in (job, spared):
      goals(each, wide(0, 40))

    def save_and_load():
      job.restore(archive.loads(archive.dumps(job.snapshot(), 1), 1))

    if saved == 'before':
      save_and_load()
    before = job.snapshot()  # As an observer does round each batch.
    goals(job, wide(50, 10))
    with self.assertRaisesRegex(ValueError, 'A bad goal'):
      goals(job, wide(5000, 90))
    job.restore(before)
    if saved == 'after':
      save_and_load()
    for first in range(100, 220, 10):
      np.testing.assert_equal(
        goals(job, wide(first, 2)), goals(spared, wide(first, 2))
      )

  def test_an_episode_copies_no_reservoir_and_leaves_no_log(self):
    job = make(relabel.AnyEpisode(1, capacity=1000))
    goals(job, wide(0, 1000, 1000))  # 4 MB.
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    for number in range(100):
      before = job.snapshot()
      goals(job, wide(1001 + number, 10, 1000))
      if number % 10 == 0:
        job.restore(before)
    self.assertLess(tracemalloc.get_traced_memory()[1], 1_500_000)


if __name__ == '__main__':
  absltest.main()
