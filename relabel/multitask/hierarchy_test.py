import concurrent.futures
import copy
import operator
import pathlib

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from scipy import stats

import relabel
from relabel import multitask
from relabel.testing import data, reference

ROOT = pathlib.Path(__file__).parents[2]
GIVEN = operator.attrgetter('policy_info')


def make(**options):
  options = {'period': 2, 'subgoal': GIVEN, 'seed': 0, **options}
  return multitask.HierarchyBuffer(30, data.LINE, data.MATCH, **options)


def walk(first, steps, **options):
  """Its subgoal is always one step on from where a period of 2 began."""
  episodes = data.line(range(first, first + steps + 1), **options)
  time = np.arange(steps + 1)[:, None]
  return episodes.replace(policy_info=first + time // 2 * 2 + 1)


def checkpointed():
  """Returns the buffer that testdata/hierarchy_buffer_v1.npz was saved from."""
  buffer = make()
  buffer.add(walk(0, 5), 0)
  buffer.add(walk(10, 2, discount=0), 3)
  return buffer


def loop(task, frames, filler, period, swap, terminate, gamma):
  """Returns the low-level and the high-level transitions of one episode."""
  task = copy.copy(task)
  task.own_success = lambda *_: False  # Every termination stays one.
  low, high, steps = [], [], len(frames) - 1
  for first in range(0, steps, period):
    end = min(first + period, steps)
    real_end = min(end, steps - filler)
    given = frames[first]['policy_info']
    achieved = task.achieved(frames[real_end]['observation'])
    for t in range(first, real_end):
      goal = achieved if swap else given
      a, b = reference.relabeled(
        task, copy.deepcopy(frames), goal, t, t + 1, terminate
      )
      step = [a[key] for key in multitask.Transitions._fields[:4]]
      low.append([*step, b['observation']])
    reward, discount = 0.0, 1.0
    for frame in frames[first:end]:
      reward += discount * frame['reward']
      discount *= gamma * frame['discount']
    goal = achieved if swap and end == real_end else given
    states = frames[first]['observation'], frames[end]['observation']
    high.append([states[0], goal, reward, discount, states[1]])
  return low, high


class HierarchyBufferTest(parameterized.TestCase):
  def assert_draws(self, batch, expected):
    found = [data.cut(batch, i) for i in range(len(batch.reward))]
    self.assertEqual(
      *[{str(reference.plain(x)) for x in side} for side in (found, expected)]
    )

  @data.examples(40)
  @hypothesis.given(
    st.integers(0, 1000),
    st.sampled_from(data.World.KINDS),
    st.lists(st.integers(2, 6), min_size=1, max_size=3),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 0.5]),
  )
  def test_against_the_loop(
    self, seed, kind, lengths, period, swap, stop, gamma
  ):
    world = data.World(seed, kind)
    episodes = world.episodes(lengths, damage=0.4)
    episodes = episodes[~episodes.facts['headless']]
    hypothesis.assume((episodes.lengths - episodes.facts['filler'] > 1).any())
    given = []
    for length in episodes.lengths:
      for t in range(length):
        given.append(given[-1] if t % period else world.goal())
    episodes = episodes.replace(policy_info=np.array(given))
    buffer = multitask.HierarchyBuffer(
      30,
      world.layout,
      world.reward,
      period=period,
      subgoal=GIVEN,
      terminate=stop,
      gamma=gamma,
      seed=0,
    )
    buffer.add(episodes, 0)
    low, high = [], []
    for frames, filler in zip(
      reference.unpack(episodes), episodes.facts['filler'].tolist(), strict=True
    ):
      steps, periods = loop(
        world.task, frames, filler, period, swap, stop, gamma
      )
      low += steps
      high += periods
    for step in low + high:
      step[2:4] = np.float32(step[2:4]) + 0
    chance = {'relabel_probability': float(swap)}
    self.assert_draws(buffer.sample_low(200, **chance), low)
    self.assert_draws(data.cut(buffer.sample_high(0, 200, **chance), 0), high)

  def test_draws_are_uniform_after_a_wrap_and_swapped_by_chance(self):
    buffer = make()
    for first, steps, task in ((200, 24, 0), (0, 3, 0), (10, 6, 0), (50, 2, 1)):
      buffer.add(walk(first, steps), task)
    low = buffer.sample_low(8000, relabel_probability=0.25).observation
    for half in np.split(low, 2):  # The tasks are mixed.
      states, counts = np.unique(half[:, 0], return_counts=True)
      self.assertEqual(states.tolist(), [0, 1, 2, *range(10, 16), 50, 51])
      self.assertGreater(stats.chisquare(counts).pvalue, 1e-4)
    high = buffer.sample_high([0, 1], 4000, relabel_probability=0.25)
    states, counts = np.unique(high.observation[0, :, 0], return_counts=True)
    self.assertEqual(states.tolist(), [0, 2, 10, 12, 14, *range(200, 224, 2)])
    self.assertGreater(stats.chisquare(counts).pvalue, 1e-4)
    for goals in (low[low[:, 0] >= 10, 1], high.action[1, :, 0]):
      swapped = int((goals % 2 == 0).sum())
      self.assertGreater(
        stats.binomtest(swapped, len(goals), 0.25).pvalue, 1e-4
      )

  @parameterized.parameters((0, 0), (1, 0.5))
  def test_a_short_period_keeps_its_ending(self, discount, expected):
    buffer = make(gamma=0.5, visible=lambda observation: observation[:, 0])
    buffer.add(walk(0, 3, discount=discount), 0)
    self.assertEqual(buffer.num_periods(), {0: 2})
    self.assert_draws(
      data.cut(buffer.sample_high(0), 0),
      [[0.0, [1.0], -1.5, 0.25, 2.0], [2.0, [3.0], -1.0, float(expected), 3.0]],
    )

  @parameterized.parameters(
    ({'period': 3}, {}, 'changes at step 2'),
    ({}, {'facts': {'headless': [True]}}, 'lacks its first steps'),
    ({}, {'policy_info': ()}, 'a row for each'),
    ({}, {'policy_info': np.zeros((5, 2))}, 'shape'),
    ({}, {'policy_info': np.full((5, 1), np.nan)}, 'NaN'),
  )
  def test_a_bad_add_stores_nothing(self, options, changes, message):
    buffer = make(**options)
    with self.assertRaisesRegex(relabel.InputError, message):
      buffer.add(walk(0, 4).replace(**changes), 0)
    with self.assertRaisesRegex(relabel.InputError, 'every task'):
      buffer.sample_low()
    with self.assertRaisesRegex(relabel.InputError, 'task 0'):
      buffer.sample_high(0)

  def test_another_thread_may_add_while_the_reward_runs(self):
    firsts = iter(range(1000, 10**6, 100))

    def reward(steps):
      # Each call evicts the episode whose steps it is about to read.
      pool.submit(buffer.add, walk(next(firsts), 6), 0).result(timeout=20)
      return steps.achieved_goal[:, 0], np.zeros(len(steps), bool)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
      buffer = multitask.HierarchyBuffer(
        8, data.LINE, reward, period=2, subgoal=GIVEN, seed=0
      )
      buffer.add(walk(0, 6), 0)
      batch = buffer.sample_low(64)
    state, goal = batch.observation.T
    np.testing.assert_equal(batch.next_observation[:, 0], state + 1)
    np.testing.assert_equal(batch.reward, state + 1)
    np.testing.assert_equal(goal, state // 2 * 2 + 1)

  def test_a_restored_buffer_draws_alike(self):
    stored = (ROOT / 'testdata/hierarchy_buffer_v1.npz').read_bytes()
    for saved in (checkpointed().serialize(), stored):
      buffers = checkpointed(), make(seed=1)
      buffers[1].deserialize(saved)
      np.testing.assert_equal(
        *[(b.sample_low(), b.sample_high([3, 0])) for b in buffers]
      )
    with self.assertRaisesRegex(relabel.InputError, 'period is 2 against 3'):
      make(period=3).deserialize(stored)


if __name__ == '__main__':
  absltest.main()
