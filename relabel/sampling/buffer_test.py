"""Tests of relabeling at sample time: against the loop, and in distribution."""

import collections
import subprocess
import sys

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from scipy import stats

import relabel
from relabel.episodes import archive
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import saving
from relabel.testing import data, reference

STRATEGIES = (
  relabel.Final(),
  relabel.Future(),
  relabel.Future(gamma=0.5),
  relabel.EveryState(),
  relabel.Visited(),
  relabel.SameEpisode(),
  relabel.AnyEpisode(),
  relabel.Current(),
  relabel.Mixture({relabel.Future(): 1, relabel.AnyEpisode(): 1}),
)


def make(
  episodes,
  strategy=STRATEGIES[1],
  capacity=1000,
  probability=1.0,
  exponent=None,
  layout=data.LINE,
  reward=data.MATCH,
  **options,
):
  hindsight = relabel.Hindsight(layout, reward, strategy, **options)
  buffer = buffer_lib.BufferCore(
    episodes[:0].frames, capacity, hindsight, probability, 0.5, exponent, 0
  )
  with data.caught():
    buffer.add([episodes])
  return buffer


def starts_and_goals(buffer, count=20_000):
  observation = buffer.sample(count, 2)[0].observation
  return observation[:, 0, 0], observation[:, 0, 1]


class BufferTest(parameterized.TestCase):
  def assert_distribution(self, values, weights):
    counts = collections.Counter(values.tolist())
    self.assertCountEqual(counts, weights)
    expected = np.array([weights[value] for value in counts], float)
    expected *= len(values) / expected.sum()
    if len(counts) > 1:
      found = list(counts.values())
      self.assertGreater(stats.chisquare(found, expected).pvalue, 1e-4)

  @data.examples(200)
  @hypothesis.given(
    st.integers(0, 9999),
    st.sampled_from(data.World.KINDS),
    st.sampled_from([np.float32, np.uint8]),
    st.sampled_from(STRATEGIES),
    st.integers(2, 5),
    st.tuples(*[st.booleans()] * 5),
    st.sampled_from([0.0, 0.6, 1.0]),
  )
  def test_agrees_with_loop(
    self, seed, kind, dtype, strategy, size, switches, probability
  ):
    unsafe, terminate, keep, only_failed, skip_trivial = switches
    world = data.World(seed, kind, dtype, unsafe)
    task = world.task
    episodes = world.episodes([*world.rng.integers(1, 7, 7), 4], damage=0.3)
    buffer = make(
      episodes,
      strategy,
      17,
      probability,
      layout=world.layout,
      reward=world.reward,
      terminate=terminate,
      keep_other_rewards=keep,
      only_failed=only_failed,
      skip_trivial=skip_trivial,
      unsafe_key=world.unsafe_key,
      audit='off',
    )
    steps = {
      frame['action']['move'].tobytes(): (episode, t, len(episode) - 1 - filler)
      for episode, filler in zip(
        reference.unpack(episodes), episodes.facts['filler'], strict=True
      )
      for t, frame in enumerate(episode[:-1])
    }
    windows, info = buffer.sample(12, size)
    for i in range(12):
      found = reference.rows(data.cut(windows, i))
      episode, t, usable = steps[found[0]['action']['move'].tobytes()]
      goal = task.desired(found[0]['observation'])
      allowed = []
      if (
        probability < 1 or unsafe or only_failed or skip_trivial or t == usable
      ):
        allowed.append(reference.window(episode, t, size, 0.5))
      here = task.achieved(episode[t]['observation'])
      if (
        probability
        and t < usable
        and not (only_failed and task.own_success(episode, usable - 1))
        and not (skip_trivial and task.judge(here, goal)[1])
      ):
        copy = reference.relabeled(
          task, episode, goal, t, usable, terminate, keep
        )
        copy[0]['step_type'] = episode[t]['step_type']
        allowed.append(reference.window(copy, 0, size, 0.5))
      self.assertIn(
        reference.plain([found, info.mask[i]]), reference.plain(allowed)
      )

  @data.examples(100)
  @hypothesis.given(
    st.integers(6, 20),
    st.lists(st.lists(st.integers(2, 6), min_size=1, max_size=5), max_size=8),
    st.sampled_from([None, 0.5]),
    st.sampled_from(STRATEGIES),
  )
  def test_ring_keeps_and_serves_only_the_newest(
    self, capacity, batches, exponent, strategy
  ):
    added = [[0, 1]]
    buffer = make(data.lines(*added), strategy, capacity, exponent=exponent)
    for lengths in batches:
      first = 100 * len(added)
      new = [
        list(range(first + 10 * i, first + 10 * i + n))
        for i, n in enumerate(lengths)
      ]
      added += new
      with data.caught():
        buffer.add([data.lines(*new, goal=-1)])
      kept = [e.observation[:, 0].tolist() for e in buffer.episodes()]
      self.assertEqual(kept, added[-len(kept) :])
      self.assertEqual(buffer.num_frames, sum(map(len, kept)))
      if len(kept) < len(added):  # Less than two episodes' room is unused.
        self.assertGreater(buffer.num_frames, capacity - 2 * 6)
      seen = set()
      for _ in range(8):
        windows, info = buffer.sample(64, 2)
        seen.update(windows.observation[:, 0, 0])
        self.assertContainsSubset(windows.observation.ravel(), np.hstack(kept))
      self.assertEqual(seen, {s for episode in kept for s in episode[:-1]})
      np.testing.assert_allclose(info.probabilities, 1 / len(seen), rtol=1e-6)

  def test_starts_are_uniform_over_steps(self):
    buffer = make(
      data.lines([0, 1], range(10, 16), [20, 21, 22]), probability=0.8
    )
    starts, goals = starts_and_goals(buffer)
    self.assert_distribution(
      starts, dict.fromkeys([0, *range(10, 15), 20, 21], 1)
    )
    self.assert_distribution(goals == 99, {True: 0.2, False: 0.8})

  @parameterized.parameters(
    (relabel.Final(), {14: 1}),
    (relabel.Current(), {11: 1}),
    (relabel.Future(), {12: 1, 13: 1, 14: 1}),
    (relabel.Visited(), {12: 1, 13: 1, 14: 1}),
    (relabel.EveryState(), {12: 1, 13: 1, 14: 1}),
    (relabel.Future(gamma=0.6), {12: 0.4, 13: 0.24, 14: 0.36}),
    (relabel.SameEpisode(), {11: 1, 12: 1, 13: 1, 14: 1}),
    (relabel.AnyEpisode(), {1: 1, 11: 1, 12: 1, 13: 1, 14: 1}),
    (relabel.Preset([5, 99, 6]), {5: 1, 6: 1}),
    (
      relabel.Mixture(
        {relabel.Current(): 2, relabel.Final(): 5, relabel.Preset([7]): 3}
      ),
      {11: 2, 14: 5, 7: 3},
    ),
  )
  def test_goals_of_a_step(self, strategy, weights):
    buffer = make(data.lines([0, 1], range(10, 15)), strategy)
    starts, goals = starts_and_goals(buffer)
    self.assert_distribution(goals[starts == 11], weights)

  @parameterized.parameters(*STRATEGIES)
  def test_unsafe_frames_are_never_goals(self, strategy):
    episodes = data.lines(range(10, 16), [20, 21])
    state = episodes.observation[:, 0]
    episodes = episodes.replace(
      observation=np.insert(episodes.observation, 1, state % 2, axis=1)
    )
    windows, _ = make(episodes, strategy, unsafe_key=1).sample(500, 2)
    goals = set(windows.observation[..., 2].ravel())
    self.assertContainsSubset(goals, [10, 12, 14, 20, 99])
    self.assertIn(14, goals)

  def test_priorities(self):
    buffer = make(data.lines(range(40), range(100, 103)), exponent=0.5)
    windows, info = buffer.sample(2000, 2)
    starts = windows.observation[:, 0, 0]
    buffer.update_priorities(info.ids, (starts % 7 + 1) ** 2)
    buffer.add([data.line([200, 201])])
    mass = {s: s % 7 + 1 for s in [*range(39), 100, 101]} | {200: 7}
    buffer.importance_exponent = 0.5
    windows, info = buffer.sample(50_000, 2)
    starts = windows.observation[:, 0, 0]
    self.assert_distribution(starts, mass)
    found = np.array([mass[s] for s in starts])
    np.testing.assert_allclose(
      info.probabilities, found / sum(mass.values()), rtol=1e-5
    )
    np.testing.assert_allclose(info.weights, found**-0.5, rtol=1e-5)

  def test_no_stale_priority_is_served(self):
    buffer = make(data.line(range(4)), exponent=1)
    for _ in range(20):
      _, info = buffer.sample(8, 2)
    buffer.update_priorities([0, 1, 2], [0, 1e6, 0])
    _, info = buffer.sample(8, 2)
    self.assertEqual(set(info.ids), {1})

  def test_evicted_ids_are_ignored(self):
    buffer = make(data.line([0, 1, 2]), capacity=4, exponent=1)
    _, old = buffer.sample(20, 2)
    for replace in (lambda: None, buffer.clear):
      replace()
      buffer.add([data.line([10, 11, 12])])
      buffer.update_priorities(old.ids, np.arange(20.0) + 5)
      _, old = buffer.sample(20, 2)
      self.assertEqual(set(old.probabilities), {0.5})

  def test_changing_reward_is_never_drawn_ahead(self):
    value = 0

    def reward(steps):
      return np.full(len(steps), value), np.zeros(len(steps), bool)

    buffer = make(data.line(range(4)), reward=reward, audit='off')
    for value in range(20):
      self.assertEqual(set(buffer.sample(4, 2)[0].reward[:, 0]), {value})

  @parameterized.parameters(True, False)
  def test_rescores_what_keeps_its_goal(self, relabels):
    scale = 1

    def reward(steps):
      return scale * steps.observation()[:, 0], np.zeros(len(steps), bool)

    ended = data.cut(data.line([10, 11, 12], discount=0).frames, slice(2))
    filler = relabel.Episodes.from_trajectory(ended)
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Preset([7]))
    buffer = buffer_lib.BufferCore(
      filler[:0].frames,
      20,
      hindsight if relabels else None,
      0.5,
      0.5,
      None,
      0,
      relabel.Rescore(reward),
    )
    buffer.add([data.line([0, 1, 2]), filler])
    for scale in (1, 3):
      windows, _ = buffer.sample(200, 3)
      found = {
        (*w[0], *r)
        for w, r in zip(windows.observation, windows.reward, strict=True)
      }
      stored = {
        (0, 99, scale, 2 * scale, 0),
        (1, 99, 2 * scale, 0, 0),
        (10, 99, 11 * scale, -1, 0),  # A step into filler keeps its reward.
        (11, 99, -1, 0, 0),
      }
      new = {(0, 7, -1, -1, 0), (1, 7, -1, 0, 0), (10, 7, -1, 0, 0)}
      self.assertEqual(found, stored | new if relabels else stored)

  def test_learned_beside_fixed_reward_warns(self):
    def model(steps):
      return steps.time, steps.time < 0

    model.learned = True
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())
    like, rescore = data.line([0, 1])[:0].frames, relabel.Rescore(model)
    with data.caught() as warned:
      buffer_lib.BufferCore(like, 9, hindsight, 0.5, None, None, 0, rescore)
    self.assertRegex(warned[0], 'two scales')

  def test_changed_settings_apply_at_once(self):
    reward = relabel.SparseReward(0)
    buffer = make(
      data.line(range(4)), relabel.Final(), reward=reward, audit='off'
    )
    for _ in range(40):
      buffer.sample(8, 2)
    reward.tolerance = 9
    self.assertEqual(set(buffer.sample(8, 2)[0].reward[:, 0]), {1})
    buffer.relabel_probability = 0
    self.assertEqual(set(buffer.sample(8, 2)[0].observation[:, 0, 1]), {99})

  def test_reward_that_reads_extras_is_refused(self):
    def reward(steps):
      return steps.extras().get('cost', steps.time), steps.time < 0

    with self.assertRaisesRegex(relabel.InputError, 'reads extras'):
      make(data.line([0, 1]), reward=reward, audit='off').sample(1, 2)

  def test_failing_reward_stores_only_what_would_be_lost(self):
    line = data.line([0, 1])
    buffer = make(
      line[:0], reward=relabel.ObservationReward(lambda obs: np.nan)
    )
    for only_copy, frames in ((False, 0), (True, 2)):
      with self.assertRaisesRegex(relabel.InputError, 'nan'):
        buffer.write(buffer.prepare([line]), only_copy=only_copy)
      self.assertEqual(buffer.num_frames, frames)

  def test_copies_warn(self):
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())
    buffer = make(data.line([0, 1]))
    with data.caught() as warned:
      buffer.add([relabel.apply(hindsight, data.line([0, 1]))])
    self.assertRegex(warned[0], 'relabel again')

  def test_text_and_own_layout(self):
    class Layout(relabel.ConcatLayout):
      def set_goal(self, observation, goal):
        return np.hstack([observation[:, :1], goal])

    episodes = data.line([0, 1])
    episodes = episodes.replace(policy_info=np.array([b'a\0', b'b'], object))
    buffer = make(episodes, layout=Layout(1))
    other = make(episodes[:0], layout=Layout(1))
    saving.restore(
      other, archive.loads(archive.dumps(saving.snapshot(buffer), 1), 1)
    )
    windows, _ = other.sample(1, 2)
    self.assertEqual(windows.observation.tolist(), [[[0, 1], [1, 1]]])
    self.assertEqual(windows.policy_info.tolist(), [[b'a\0', b'a\0']])

  def test_bad_input(self):
    line = data.line([0, 1, 2])
    buffer = make(line, capacity=3, exponent=1)
    for pattern, call in {
      '4 frames.*buffer of 3': lambda: buffer.add([line, data.line(range(4))]),
      'Collect a whole episode': lambda: make(line[:0]).sample(1, 2),
      'absolute': lambda: buffer.update_priorities([0], [-1]),
      'nan': lambda: buffer.update_priorities([0], [np.nan]),
      'one priority for each': lambda: buffer.update_priorities([0, 1], [1]),
      'priority_exponent': lambda: make(line).update_priorities([0], [1]),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        call()
    self.assertEqual(buffer.sample(5, 2)[1].ids.max(), 1)

  def test_loads_no_tensorflow(self):
    script = (
      'import sys; from relabel.sampling import buffer;'
      "assert 'tensorflow' not in sys.modules"
    )
    root = relabel.__path__[0] + '/..'
    result = subprocess.run([sys.executable, '-c', script], cwd=root)
    self.assertEqual(result.returncode, 0)


if __name__ == '__main__':
  absltest.main()
