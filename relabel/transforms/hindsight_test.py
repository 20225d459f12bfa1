"""Compares `Hindsight` with the reference loop, and with known answers."""

import types

import hypothesis
import numpy as np
import tree
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import relabel
from relabel.testing import data, reference
from relabel.transforms import runner

OPTIONS = st.fixed_dictionaries(
  dict.fromkeys(
    (
      'terminate',
      'only_failed',
      'keep_original',
      'skip_trivial',
      'keep_other_rewards',
    ),
    st.booleans(),
  )
)
WORLDS = st.builds(
  data.World,
  st.integers(0, 9999),
  st.sampled_from(data.World.KINDS),
  st.sampled_from([np.float32, np.float64, np.float16, np.uint8, np.int64]),
  st.booleans(),
)
LENGTHS = st.lists(st.integers(1, 7), min_size=1, max_size=5)
RANDOM = (
  relabel.Visited(3),
  relabel.Future(2),
  relabel.SameEpisode(2),
  relabel.AnyEpisode(2, capacity=5),
  relabel.Future(1, gamma=0.5),
  relabel.Current(),
  relabel.Mixture({relabel.AnyEpisode(1): 1, relabel.Future(1): 2}),
)


class Recorder:
  """Lets the reference loop relabel with the goals that a strategy drew."""

  def __init__(self, strategy):
    self.strategy = strategy

  def propose(self, pool):
    self.copies = self.strategy.propose(pool)
    return self.copies

  def replay(self, number, episode, steps):
    episodes, goal, start, stop = self.copies
    return [
      (
        goal[i],
        0 if start is None else start[i],
        steps if stop is None else stop[i],
      )
      for i in np.flatnonzero(episodes == number)
    ]


def copies(episodes, strategy, reward=data.MATCH, layout=data.LINE, **options):
  # The rules hold whether or not the stored rewards are those of `reward`.
  options = {'keep_original': False, 'audit': 'off', **options}
  with data.caught():
    hindsight = relabel.Hindsight(layout, reward, strategy, **options)
    return relabel.apply(hindsight, episodes, seed=0)


class PropertyTest(absltest.TestCase):
  @data.examples(500)
  @hypothesis.given(WORLDS, LENGTHS, OPTIONS, st.integers(0, 9))
  def test_agrees_with_loop(self, world, lengths, options, which):
    episodes = world.episodes(lengths, damage=0.3)
    before = reference.unpack(episodes)
    if which == 0:
      strategy, propose = relabel.Final(), reference.final(world.task)
    elif which == 1:
      strategy = relabel.EveryState()
      propose = reference.every_state(world.task)
    else:
      preset = relabel.Preset([world.goal() for _ in range(4)], 2)
      strategy = Recorder((preset, *RANDOM)[which - 2])
      propose = strategy.replay
    result = copies(
      episodes,
      strategy,
      world.reward,
      world.layout,
      unsafe_key=world.unsafe_key,
      **options,
    )
    expected = reference.hindsight(
      world.task, before, episodes.facts['filler'], propose, **options
    )
    reference.assert_same(reference.unpack(result), expected)
    reference.assert_same(reference.unpack(episodes), before)
    tree.assert_same_structure(result.frames, episodes.frames)
    self.assertEqual(
      [column.dtype for column in tree.flatten(result.frames)],
      [column.dtype for column in tree.flatten(episodes.frames)],
    )

  @data.examples(100)
  @hypothesis.given(
    WORLDS, LENGTHS, OPTIONS, st.sampled_from(RANDOM), st.integers(1, 900)
  )
  def test_chunk_size_changes_nothing(
    self, world, lengths, options, strategy, chunk_bytes
  ):
    episodes = world.episodes(lengths + lengths, damage=0.2)
    hindsight = relabel.Hindsight(
      world.layout,
      world.reward,
      strategy,
      unsafe_key=world.unsafe_key,
      audit='off',
      **options,
    )
    with data.caught():
      whole = relabel.apply(hindsight, episodes, seed=5)
      chunks = runner.Runner(hindsight, 5, chunk_bytes).feed(episodes)
      parts = relabel.Episodes.concatenate(chunks)
    self.assertEqual(
      [x.tobytes() for x in tree.flatten((parts.frames, parts.facts))],
      [x.tobytes() for x in tree.flatten((whole.frames, whole.facts))],
    )

  def test_many_episodes_at_once(self):
    world = data.World(0, unsafe=True)
    episodes = world.episodes([9] * 40)
    result = copies(
      episodes,
      relabel.EveryState(),
      world.reward,
      world.layout,
      keep_original=True,
      unsafe_key=0,
    )
    expected = reference.hindsight(
      world.task,
      reference.unpack(episodes),
      episodes.facts['filler'],
      reference.every_state(world.task),
    )
    reference.assert_same(reference.unpack(result), expected)


class KnownAnswersTest(parameterized.TestCase):
  @parameterized.parameters(
    (3, 2, True, [0, 1, 0], [1, 0, 1]),
    (3, 1, True, [1, 0], [0, 1]),
    (3, 9, True, [0, 0, 0, 0], [1, 1, 1, 1]),
    (3, 2, False, [0, 1, 0, 0], [1, 1, 1, 1]),
    (7, 9, True, [0, 0, 0, 0], [1, 1, 0, 1]),
  )
  def test_worked_example(self, own, goal, terminate, reward, discount):
    result = copies(
      data.line([0, 1, 2, 3], goal=own, discount=0),
      relabel.Preset([goal]),
      relabel.SparseReward(0),
      terminate=terminate,
    )
    self.assertEqual(result.reward.tolist(), reward)
    self.assertEqual(result.discount.tolist(), discount)
    self.assertEqual(result.observation[:, 1].tolist(), [goal] * len(reward))

  def test_final_goal_is_the_last_state(self):
    result = copies(data.line([0, 1, 2]), relabel.Final())
    self.assertEqual(result.observation[:, 1].tolist(), [2, 2, 2])
    self.assertEqual(result.reward.tolist(), [-1, 0, 0])

  def test_one_step_episode(self):
    result = copies(data.line([0, 1]), relabel.Future(1))
    self.assertEqual(result.observation.tolist(), [[0, 1], [1, 1]])
    self.assertEqual(result.reward.tolist(), [0, 0])

  def test_reward_belongs_to_the_move(self):
    result = copies(data.line([0, 1, 2]), relabel.Preset([1]), terminate=False)
    self.assertEqual(result.reward.tolist(), [0, -1, 0])

  def test_terminals_are_relabeled(self):
    result = copies(data.line([0, 1, 2]), relabel.Preset([1]))
    self.assertEqual(result.discount.tolist(), [0, 1])

  def test_reset_state_is_no_goal(self):
    result = copies(data.lines([0, 1], [10, 11, 12]), relabel.EveryState())
    goals = result.observation[result.starts, 1]
    self.assertEqual(goals.tolist(), [1, 11, 12])

  def test_second_copy_of_the_goal(self):
    episodes = data.line([0, 1, 2], goal=9)
    state, goal = episodes.observation.T
    episodes = episodes.replace(
      observation={'s': state, 'g': goal, 'policy': {'g': goal}}
    )
    layout = relabel.DictLayout('s', ['g', 'policy/g'])
    result = copies(episodes, relabel.Final(), layout=layout).observation
    self.assertEqual(result['g'].tolist(), [2, 2, 2])
    self.assertEqual(result['policy']['g'].tolist(), [2, 2, 2])

  def test_copies_inherit_extras_and_facts(self):
    episodes = data.lines([0, 1, 2], [10, 11]).replace(
      extras={'info': {'x': np.arange(5)}},
      facts={'task': [7, 8], 'text': ['a', 'b']},
    )
    result = copies(episodes, relabel.Future(1), keep_original=True)
    info = result.extras['info']['x']
    self.assertEqual(info.tolist(), [0, 1, 2, 0, 1, 1, 2, 3, 4, 3, 4])
    self.assertEqual(result.facts['task'].tolist(), [7, 7, 7, 8, 8])
    self.assertEqual(''.join(result.facts['text']), 'aaabb')
    self.assertEqual(result.facts['source_id'].tolist(), [0, 0, 0, 1, 1])
    self.assertEqual(result.facts['headless'].tolist(), [0, 0, 1, 0, 0])
    self.assertLen(set(result.facts['id']), 5)

  def test_every_state_comes_in_bounded_chunks(self):
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.EveryState())
    chunks = relabel.stream(hindsight, data.line(range(100, 2101)))
    sizes = [chunk.num_frames for chunk in chunks]
    self.assertEqual(sum(sizes), 2001 + sum(range(2, 2002)))
    self.assertLess(max(sizes), sum(sizes) / 10)


class PluginTest(absltest.TestCase):
  def test_layout_with_an_offset_to_the_goal(self):
    class Offset:
      def achieved(self, observation):
        return observation[:, :1]

      def desired(self, observation):
        return observation[:, :1] + observation[:, 1:]

      def set_goal(self, observation, goal):
        return np.hstack([observation[:, :1], goal - observation[:, :1]])

    result = copies(data.line([0, 1, 4]), relabel.Final(), layout=Offset())
    self.assertEqual(result.observation.tolist(), [[0, 4], [1, 3], [4, 0]])

  def test_layout_may_not_widen(self):
    class Wide(relabel.ConcatLayout):
      def set_goal(self, observation, goal):
        return super().set_goal(observation, goal).astype(np.float64)

    with self.assertRaisesRegex(relabel.InputError, 'Wide.*float64'):
      copies(data.line([0, 1]), relabel.Final(), layout=Wide(1))

  def test_strategy_in_any_order(self):
    class Backwards:
      def propose(self, pool):
        episode = pool.episodes[::-1]
        return relabel.Copies(episode, pool.achieved(episode, 1))

    result = copies(data.lines([0, 1, 2], [10, 11, 12]), Backwards())
    self.assertEqual(result.observation[:, 0].tolist(), [0, 1, 10, 11])

  def test_strategy_may_not_leave_the_episode(self):
    class TooFar:
      def propose(self, pool):
        return relabel.Copies(
          pool.episodes, pool.own_goal, stop=pool.num_steps + 1
        )

    with self.assertRaisesRegex(relabel.InputError, 'TooFar.*stop'):
      copies(data.lines([0, 1], [10, 11]), TooFar())

  def test_pool_never_reads_another_episode(self):
    for read in (
      lambda pool: pool.achieved(pool.episodes, -1),
      lambda pool: pool.frame(0, 2),
      lambda pool: pool.count(pool.episodes, after=5),
    ):
      strategy = types.SimpleNamespace(propose=read)
      with self.assertRaisesRegex(relabel.InputError, 'allows only'):
        copies(data.lines([0, 1, 2], [10, 11, 12]), strategy)

  def test_layout_may_change_the_goal_it_is_given(self):
    class Spoiler(relabel.ConcatLayout):
      def set_goal(self, observation, goal):
        super().set_goal(observation, goal)
        goal -= 1
        return observation

    def match(obs):
      return obs[0] == obs[1]

    reward = relabel.ObservationReward(match, match)
    result = copies(data.line([0, 1, 2]), relabel.Final(), reward, Spoiler(1))
    self.assertEqual(result.reward.tolist(), [0, 1, 0])


class BadInputTest(absltest.TestCase):
  def test_messages(self):
    line = data.line([0, 1, 2])
    whole = line.replace(reward=line.reward.astype(np.int32))
    for pattern, call in {
      'goal_size': lambda: copies(
        line, relabel.Final(), layout=relabel.ConcatLayout(2)
      ),
      'ConcatLayout': lambda: copies(
        line, relabel.Final(), layout=relabel.DictLayout()
      ),
      'NaN.*frame 1': lambda: copies(data.line([0, np.nan]), relabel.Final()),
      r'shape \(2,\)': lambda: copies(line, relabel.Preset([[1, 2]])),
      r'Final\(\.\.\.\)': lambda: copies(line, relabel.Final),
      'float32': lambda: copies(
        whole, relabel.Final(), relabel.SparseReward(0, None, 0.5)
      ),
      'holds 99': lambda: copies(line, relabel.Final(), unsafe_key=1),
      'ObservationReward': lambda: copies(
        line, relabel.Final(), lambda obs: obs[0]
      ),
      'from_trajectory': lambda: copies(line.frames, relabel.Final()),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        call()


class AuditTest(absltest.TestCase):
  def warnings(self, episodes, reward=data.MATCH, layout=data.LINE, **options):
    hindsight = relabel.Hindsight(
      layout, reward, relabel.Final(), audit='warn', **options
    )
    with data.caught() as warned:
      relabel.apply(hindsight, list(episodes))
    return warned

  def test_silent_when_all_agrees(self):
    self.assertEmpty(self.warnings(data.line([0, 1], goal=1, discount=0)))
    self.assertEmpty(self.warnings(data.line([0, 1, 2], 1), terminate=False))

  def test_other_reward_warns_once(self):
    episodes = data.lines([0, 1], [2, 3])
    (text,) = self.warnings(episodes, relabel.SparseReward(0))
    self.assertRegex(text, r'step 0 .*achieved \[1\.\].* -1 stored, but gets 0')

  def test_terminate_disagrees(self):
    (text,) = self.warnings(data.line([0, 1, 2], goal=1), terminate=True)
    self.assertIn('pass terminate=False', text)
    (text,) = self.warnings(data.line([0, 1], 1, discount=0), terminate=False)
    self.assertIn('pass terminate=True', text)

  def test_other_rewards_do_not_hide_missed_successes(self):
    episodes = data.line([0, 1, 2]).replace(reward=np.float32([-1, 0, 0]))
    (text,) = self.warnings(episodes, keep_other_rewards=True)
    self.assertIn('no audited step is a success', text)
    penalized = episodes.replace(reward=np.float32([-1, -6, 0]))
    self.assertEmpty(self.warnings(penalized, keep_other_rewards=True))

  def test_unsafe_labels_without_unsafe_key(self):
    line = data.line([0, 1])
    line = line.replace(observation=np.insert(line.observation, 1, [0, 1], 1))
    labelled = relabel.apply(relabel.UnsafeLabels(1), line)
    (text,) = self.warnings(labelled)
    self.assertIn('set unsafe_key to 1', text)
    self.assertEmpty(self.warnings(labelled, unsafe_key=1))

  def test_data_without_rewards(self):
    line = data.line([0, 1])
    line = line.replace(reward=0 * line.reward, facts={'unscored': [True]})
    self.assertEmpty(self.warnings(line))
    both = copies(line, relabel.Final(), keep_original=True)
    self.assertEqual(both.reward.tolist(), [-1, 0, 0, 0])
    scored = relabel.apply(relabel.Rescore(data.MATCH, layout=data.LINE), line)
    self.assertNoCommonElements(
      ['unscored', 'true_reward'], [*scored.facts, *scored.extras]
    )

  def test_learned_reward_only_needs_the_originals_rescored(self):
    def reward(steps):
      return steps.time + 0.5, steps.time == 0

    reward.learned = True
    line = data.line([0, 1, 2])
    self.assertRegex(self.warnings(line, reward)[0], 'Chain Rescore')
    self.assertEmpty(self.warnings(line, reward, keep_original=False))

  def test_layout_that_writes_nothing(self):
    class Idle(relabel.ConcatLayout):
      def set_goal(self, observation, goal):
        return observation

    (text,) = self.warnings(data.line([0, 1]), layout=Idle(1))
    self.assertIn("doesn't give the new goal", text)

  def test_stale_copy_of_the_goal(self):
    episodes = data.lines([0, 1], [1, 2])
    state = episodes.observation[:, :1]
    goal = np.float32([[3.1416, 4.6692], [5.4321, 6.2832]]).repeat(2, 0)
    episodes = episodes.replace(
      observation={'s': state.repeat(2, 1), 'g': goal, 'again': goal}
    )
    text = self.warnings(episodes, layout=relabel.DictLayout('s', 'g'))[-1]
    self.assertIn('observation/again', text)


if __name__ == '__main__':
  absltest.main()
