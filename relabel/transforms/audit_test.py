"""The audit names a fault's cause, and its advice gives right data."""

import contextlib
import io
import os
import re

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_goals
from relabel.episodes import archive
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.testing import data
from relabel.transforms import runner

_FLAT = relabel.ConcatLayout(2)
_DICT = relabel.DictLayout()
_REWARD = relabel.SparseReward(0.1, success_reward=0, failure_reward=-1)
_PAYS = relabel.SparseReward(0)
_ARRIVALS = parameterized.named_parameters(
  ('at_once', lambda episodes: episodes), ('one_by_one', list)
)


def _episode(observation, reward, discount=1):
  steps = len(reward)
  kinds = np.int32([FIRST] + [MID] * (steps - 1) + [LAST, FIRST])
  frames = Frames(
    kinds[:-1],
    observation,
    np.zeros(steps + 1, np.int32),
    (),
    kinds[1:],
    np.float32([*reward, 0]),
    np.float32([1] * (steps - 1) + [discount, 1]),
  )
  return relabel.Episodes(frames, [steps + 1])


def _join(parts):
  return relabel.Episodes.concatenate(parts).renumbered()


def _walks(
  view=lambda a, g, s: np.hstack([a, s, g]),
  *,
  won=(),
  lengths=(12,) * 6,
  discount=1,
  pay=lambda reward: reward,
):
  """Walks, of which those in `won` reach their goal at step 6 and stay."""
  rng, parts = np.random.default_rng(0), []
  for index, steps in enumerate(lengths):
    achieved, state = np.float32(rng.random((2, steps + 1, 2)))
    goal = np.float32(2 + rng.random((1, 2))).repeat(steps + 1, 0)
    if index in won:
      achieved[7:] = goal[7:]
    reward = (achieved == goal).all(1)[1:] - 1.0
    parts.append(_episode(view(achieved, goal, state), pay(reward), discount))
  return _join(parts)


def _keyed(achieved, goal, state):
  return {'achieved_goal': achieved, 'desired_goal': goal, 'state': state}


def _stack(column, mode='constant'):
  padded = np.pad(column, [(2, 0), (0, 0)], mode)
  return np.stack([padded[i : i + len(column)] for i in range(3)], axis=1)


def _line(states, goals, reward):
  return _episode(np.float32([states, goals]).T, reward)


def _run(episodes, layout=_FLAT, reward=_REWARD, first=(), **options):
  """Returns the originals and copies, and the warnings."""
  options = {'terminate': False, 'audit': 'warn', **options}
  hindsight = relabel.Hindsight(layout, reward, relabel.Final(), **options)
  with data.caught() as warned:
    result = relabel.apply(relabel.Chain(*first, hindsight), episodes, seed=0)
  return result, warned


def _named(text):
  """Returns the arguments that a warning says to set."""
  pairs = re.findall(r'(\w+)=(-?\d+(?:\.\d+)?)', text)
  return {name: float(x) if '.' in x else int(x) for name, x in pairs}


class AuditTest(parameterized.TestCase):
  def fault(self, *args, **options):
    """Returns a finding that raises, and that `audit='warn'` only words."""
    text = _run(*args, **options)[1][-1]
    with self.assertRaises(relabel.InputError) as raised:
      _run(*args, audit='error', **options)
    self.assertIn(str(raised.exception).split(" (audit='warn'")[0], text)
    return text

  def doubt(self, *args, **options):
    """Returns the one warning of a finding that sound data could give too."""
    (text,) = _run(*args, audit='error', **options)[1]
    return text

  def silent(self, *args, **options):
    result, warned = _run(*args, audit='error', **options)
    self.assertEmpty(warned)
    return result

  def assert_like(self, got, layout, want):
    """Compares with the result for the usual flat observations."""
    np.testing.assert_array_equal(got.lengths, want.lengths)
    np.testing.assert_array_equal(got.reward, want.reward)
    np.testing.assert_array_equal(got.discount, want.discount)
    for find in ('achieved', 'desired'):
      np.testing.assert_array_equal(
        getattr(layout, find)(got.observation),
        getattr(_FLAT, find)(want.observation),
      )

  @parameterized.parameters(False, True)
  def test_missing_rewards_are_no_other_rewards(self, keep_original):
    options = {'keep_other_rewards': True, 'keep_original': keep_original}
    true = _walks(won=[0])
    facts = {**true.facts, 'unscored': np.ones(len(true), bool)}
    bare = true.replace(reward=0 * true.reward, facts=facts)
    for first in ([], [relabel.Rescore(_REWARD, layout=_FLAT)]):
      got = self.silent(bare, first=first, **options)
      self.assert_like(got, _FLAT, self.silent(true, **options))

  @parameterized.product(
    view=[
      lambda a, g, s: np.hstack([a, g, s]),
      lambda a, g, s: np.hstack([a, 0 * s, 0 * s + 1, g, s]),
      lambda a, g, s: np.hstack([g, s, a]),
    ],
    won=[(), (0, 1)],
    arrive=[lambda episodes: episodes, list],
  )
  def test_the_goal_is_not_last(self, view, won, arrive):
    episodes, layout = _walks(view, won=won), _FLAT
    # In one failed episode, a constant looks just like a goal.
    if not won and episodes.observation.shape[1] > 6:
      arrive = lambda episodes: episodes  # noqa: E731
    text = self.fault(arrive(episodes), layout)
    self.assertIn('supposed goal changes at', text)
    layout = relabel.ConcatLayout(2, **_named(text))
    got = self.silent(arrive(episodes), layout)
    self.assert_like(got, layout, self.silent(_walks(won=won)))

  @_ARRIVALS
  def test_the_goal_is_not_last_and_the_object_never_moves(self, arrive):
    episodes = _walks(lambda a, g, s: np.hstack([g - 1, g, g - 1, s]))
    text = self.fault(arrive(episodes))
    self.assertEqual(_named(text), {'desired_start': 2})

  def test_the_rewards_tell_the_goal_from_a_constant(self):
    episodes = _walks(lambda a, g, s: np.hstack([a, g, 0 * s]), won=[2])
    self.assertEqual(_named(self.fault(episodes)), {'desired_start': 2})

  @_ARRIVALS
  def test_swapped_keys(self, arrive):
    swapped = relabel.DictLayout('desired_goal', 'achieved_goal')
    self.assertIn('Swap', self.fault(arrive(_walks(_keyed)), swapped))

  @parameterized.product(
    mode=['constant', 'edge'], keyed=[False, True], won=[(), (0,)]
  )
  def test_stacked_frames(self, mode, keyed, won):
    def view(*parts):
      parts = [_stack(part, mode) for part in parts]
      return _keyed(*parts) if keyed else np.dstack([parts[0], *parts[:0:-1]])

    episodes, layout = _walks(view, won=won), _DICT if keyed else _FLAT
    text = self.fault(list(episodes), layout)
    self.assertRegex(text, r'^Each .* last 3 frames.* in StackedLayout\.$')
    layout = relabel.StackedLayout(layout)
    got = self.silent(list(episodes), layout)
    self.assert_like(got, layout, self.silent(_walks(won=won)))

  def test_a_stack_that_was_flattened(self):
    episodes = _walks(lambda a, g, s: _stack(np.hstack([a, s, g])))
    flat = episodes.replace(observation=episodes.observation.reshape(-1, 18))
    self.assertIn('stack of shape (3, 6)', self.fault(flat))
    self.silent(episodes, relabel.StackedLayout(_FLAT))

  @parameterized.product(
    [
      {'scale': 10, 'shift': 0, 'words': '10 times yours:', 'won': ()},
      {'scale': 10, 'shift': 0, 'words': '10 times yours:', 'won': (0,)},
      {'scale': 0.1, 'shift': 0, 'words': '0.1 times yours:', 'won': (0,)},
      {'scale': 1, 'shift': 1, 'words': 'yours plus 1:', 'won': ()},
      {'scale': 1, 'shift': -2, 'words': 'yours minus 2:', 'won': (0,)},
      {'scale': 2, 'shift': 1, 'words': '2 times yours plus 1:', 'won': (0,)},
    ],
    keep_other_rewards=[False, True],
  )
  def test_scaled_rewards(self, scale, shift, words, won, **options):
    episodes = _walks(won=won, pay=lambda reward: scale * reward + shift)
    keeps, reward = options['keep_other_rewards'], _REWARD
    if not (keeps and won and scale == 1):  # A constant is a term to keep.
      find = self.doubt if keeps and not won else self.fault
      text = find(list(episodes), **options)
      self.assertStartsWith(text, f'The stored rewards are {words}')
      reward = relabel.SparseReward(0.1, **_named(text))
    got = self.silent(list(episodes), reward=reward, **options)
    want = self.silent(_walks(won=won))
    step = want.step_type != LAST
    np.testing.assert_allclose(
      got.reward[step], scale * want.reward[step] + shift, atol=1e-6
    )

  def test_a_scale_under_other_terms(self):
    costs = np.random.default_rng(0).random(12) / 10
    episodes = _walks(won=[0, 1], pay=lambda reward: 10 * reward - costs)
    text = self.doubt(episodes, keep_other_rewards=True)
    self.assertRegex(text, 'times yours, with other terms')
    reward = relabel.SparseReward(0.1, **_named(text))
    got = self.silent(episodes, reward=reward, keep_other_rewards=True)
    np.testing.assert_allclose(got[1::2].reward[11::13], -costs[-1], atol=0.1)

  def test_a_dense_reward_that_is_scaled(self):
    dense = relabel.DistanceReward()
    episodes = relabel.apply(relabel.Rescore(dense, layout=_FLAT), _walks())
    episodes = episodes.replace(reward=episodes.reward * 5)
    text = self.fault(episodes, reward=dense, keep_other_rewards=True)
    reward = eval(text.split('`')[1], {'r': dense})
    got = self.silent(episodes, reward=reward)
    want = self.silent(
      episodes.replace(reward=episodes.reward / 5), reward=dense
    )
    np.testing.assert_allclose(got.reward, 5 * want.reward, atol=1e-5)

  @_ARRIVALS
  def test_a_scale_under_large_other_terms(self, arrive):
    rng = np.random.default_rng(0)
    walks = lambda scale: _walks(  # noqa: E731
      won=range(20),
      lengths=[7] * 20,
      pay=lambda r: scale * (r + 1 - rng.random(7)),
    )
    options = {'keep_other_rewards': True, 'terminate': False}
    self.silent(arrive(walks(1)), reward=_PAYS, **options)
    episodes = walks(10)
    text = self.doubt(arrive(episodes), reward=_PAYS, **options)
    reward = relabel.SparseReward(0, **_named(text))
    self.silent(arrive(episodes), reward=reward, **options)
    failed = _walks(lengths=[7] * 20, pay=lambda r: -10 * rng.random(7))
    copies = self.silent(failed, reward=reward, **options)[1::2]
    self.assertAlmostEqual(
      copies.reward[6::8].mean(), episodes.reward[6::8].mean(), delta=2.5
    )

  @parameterized.parameters('edge', 'constant')
  def test_fields_that_were_stacked_and_then_flattened(self, mode):
    episodes = _walks(
      lambda *parts: np.hstack([_stack(x, mode).reshape(-1, 6) for x in parts])
    )
    for layout in (
      relabel.ConcatLayout(2, desired_start=8),
      relabel.ConcatLayout(2, 4, desired_start=10),
    ):
      self.assertRegex(
        self.fault(episodes, layout), r'observation\[.*of the goal'
      )
    episodes = _walks(lambda *parts: _stack(np.hstack(parts), mode))
    layout = relabel.StackedLayout(relabel.ConcatLayout(2, desired_start=2))
    self.assert_like(
      self.silent(episodes, layout), layout, self.silent(_walks())
    )

  def test_a_goal_that_changes_often(self):
    goals = np.array([3, 3, 3, 4, 5, 9, 9, 9, 9, 10, 11, 14, 14, 14, 14])
    episodes = _line(range(15), goals, goals[:-1] == np.arange(1, 15))
    text = self.doubt(episodes, data.LINE, _PAYS)
    self.assertIn('SplitOnGoalChange(layout) first', text)
    split = relabel.SplitOnGoalChange(data.LINE)
    got = self.silent(episodes, data.LINE, _PAYS, [split])[::2]
    self.assertEqual(got.reward[got.boundaries - 1].tolist(), [1] * 7)

  @parameterized.product(late=[False, True], keep_other_rewards=[False, True])
  def test_a_split_with_the_wrong_late(self, late, **options):
    goals = [2, 2, 2 if late else 4, 4, 4, 4]
    episodes = _line([0, 1, 2, 2, 3, 4], goals, [0, 1, 0, 0, 1])
    split = [relabel.SplitOnGoalChange(data.LINE, late=not late)]
    text = self.fault(episodes, data.LINE, _PAYS, split, **options)
    self.assertIn('a step off', text)
    self.assertEqual('late=True' in text, late)
    split = [relabel.SplitOnGoalChange(data.LINE, late=late)]
    got = self.silent(episodes, data.LINE, _PAYS, split, **options)[::2]
    self.assertEqual(got.reward.tolist(), [0, 1, 0, 0, 0, 1, 0])

  @_ARRIVALS
  def test_a_reused_transform_sees_new_data_and_warns_once(self, arrive):
    hindsight = relabel.Hindsight(
      _FLAT, _REWARD, relabel.Final(), terminate=False, audit='warn'
    )
    for scale, count in ((1, 0), (5, 1), (5, 0)):
      episodes = _walks(won=[0, 1], pay=lambda r, scale=scale: scale * r)
      calls = arrive(episodes) if arrive is list else [episodes]
      with data.caught() as warned:
        for part in calls * 7:
          relabel.apply(hindsight, part)
      self.assertLen(warned, count)

  @_ARRIVALS
  def test_a_scale_that_shows_with_a_late_first_success(self, arrive):
    episodes = _walks(won=[40], lengths=[8] * 42, pay=lambda r: 10 * r + 10)
    text = self.fault(arrive(episodes), reward=_PAYS)
    self.assertEqual(_named(text), {'success_reward': 10, 'failure_reward': 0})

  @parameterized.product(
    lengths=[(10,) * 3, (13,) * 5, (3, 13, 13, 7, 5) + (13,) * 6],
    arrive=[lambda episodes: episodes, list],
  )
  def test_time_limits(self, lengths, arrive):
    episodes, limit = _walks(lengths=lengths, discount=0), max(lengths)
    self.assertIn(f'Chain TimeLimits({limit}) ', self.doubt(arrive(episodes)))
    got = self.silent(arrive(episodes), first=[relabel.TimeLimits(limit)])
    np.testing.assert_array_equal(
      got.discount[got.boundaries - 1], np.repeat(lengths, 2) == limit
    )

  def test_a_success_at_the_limit_is_spared_only_where_successes_end(self):
    episodes = _walks(won=[1], lengths=[7] * 6, discount=0)
    self.assertRegex(self.doubt(episodes), r'TimeLimits\(7\) .*the time\.$')
    text = self.doubt(episodes, terminate=True)
    self.assertIn('TimeLimits(7, reward, layout=layout)', text)
    limits = relabel.TimeLimits(7, _REWARD, layout=_FLAT)
    got = self.silent(episodes, first=[limits], terminate=True)[::2]
    self.assertEqual(got.discount[6::8].tolist(), [1, 0, 1, 1, 1, 1])

  def test_evidence_is_checkpointed(self):
    state = None
    with data.caught() as warned:
      for episode in _walks(discount=0, lengths=[10] * 7):
        work = runner.Runner(relabel.Hindsight(_FLAT, _REWARD, relabel.Final()))
        if state:
          work.restore(archive.loads(state, 1))
        list(work.feed(episode))
        state = archive.dumps(work.snapshot(), 1)
    self.assertLen(warned, 1)

  def test_a_new_goal_mid_episode(self):
    episodes = _line([0, 1, 2, 3, 4], [2, 2, 4, 4, 4], [0, 1, 0, 1])
    options = {'layout': data.LINE, 'reward': _PAYS, 'terminate': True}
    text = self.doubt(episodes, **options)
    self.assertRegex(text, r'after step 1 .* SplitOnGoalChange\(layout\) first')
    self.assertNotIn('terminate', text)
    split = relabel.SplitOnGoalChange(data.LINE)
    got = self.silent(episodes, first=[split], **options)[::2]
    self.assertEqual(
      got.observation.T.tolist(), [[0, 1, 2, 2, 3, 4], [2, 2, 2, 4, 4, 4]]
    )
    self.assertEqual(got.reward.tolist(), [0, 1, 0] * 2)

  @parameterized.product(
    keep_other_rewards=[False, True], rescore=[False, True], scale=[1, 10]
  )
  def test_a_late_goal(self, rescore, scale, **options):
    paid = np.multiply([0, 1, 0, 0, 1], scale)
    episodes = _line([0, 1, 2, 2, 3, 4], [2, 2, 2, 4, 4, 4], paid)
    reward = relabel.SparseReward(0, success_reward=scale)
    first = [relabel.Rescore(reward, layout=data.LINE)] * rescore
    find = (
      self.fault
      if options['keep_other_rewards'] and not rescore
      else self.doubt
    )
    text = find(episodes, data.LINE, _PAYS, first, **options)
    self.assertRegex(text, r'late: step 2 .*\(layout, late=True\) first')
    first.insert(0, relabel.SplitOnGoalChange(data.LINE, late=True))
    got = self.silent(episodes, data.LINE, reward, first, **options)
    self.assertEqual(
      (got.reward / scale).tolist(), [0, 1, 0] * 2 + [0, 0, 1, 0] * 2
    )

  def test_rescore_warns_only_of_a_late_goal_and_once(self):
    timely = _line([0, 1, 2, 2, 3], [2, 2, 4, 4, 4], [0, 1, 0, 0])
    late = _line([0, 1, 2, 2, 3], [2, 2, 2, 4, 4], [0, 1, 0, 0])
    held = _line([0, 1, 2, 2, 3], [2, 2, 2, 4, 4], [0, 1, 1, 0])
    for reward in (_PAYS, relabel.DistanceReward()):
      for episodes, count in ((timely, 0), (held, 0), (late, 1)):
        rescore = relabel.Rescore(reward, layout=data.LINE)
        with data.caught() as warned:
          for _ in range(3):
            relabel.apply(rescore, episodes)
        self.assertLen(warned, count)

  @_ARRIVALS
  def test_sound_data_that_resembles_a_fault(self, arrive):
    clock = np.linspace(1, 0, 13, dtype=np.float32)[:, None]
    flat = lambda a, g, s: np.hstack([a, s, g])  # noqa: E731
    fine = lambda reward: reward - 5 * (np.arange(12) == 11)  # noqa: E731
    others = {'keep_other_rewards': True}
    for name, episodes, options in [
      ('clock', _walks(lambda a, g, s: flat(a, g, clock), discount=0), {}),
      ('last reward', _walks(pay=fine, discount=0), others),
      ('crashes', _walks(lengths=[9, 4, 9, 7, 9, 5, 6, 9], discount=0), {}),
      ('bandit', _walks(lengths=[1] * 20, discount=0), {}),
      ('moving', _walks(lambda a, g, s: flat(a, g + s, s)), {}),
      ('moving, padded', _walks(lambda a, g, s: flat(a, g + s, 0 * s)), {}),
      ('still', _walks(lambda a, g, s: flat(g - 1, g, s)), {}),
      ('all still', _walks(lambda a, g, s: flat(0 * g, g, 0 * s)), {}),
      ('zeros', _walks(pay=lambda reward: 0 * reward), {'reward': _PAYS}),
      ('costs', _walks(won=[1], pay=lambda r: r - clock[1:, 0] / 9), others),
      (
        'images',
        _walks(
          lambda a, g, s: (
            np.uint8(50 * np.hstack([a, g]))[:, None, None]
            .repeat(4, 1)
            .repeat(4, 2)
          )
        ),
        {},
      ),
    ]:
      with self.subTest(name):
        self.silent(arrive(episodes), **options)

  def test_the_advice_of_a_binary_names_flags_that_work(self):
    folder = self.create_tempdir().full_path
    source, output = (os.path.join(folder, f'{x}.npz') for x in 'ab')
    task = ['--goal_size=2', '--tolerance=0.1', '--failure_reward=-1']
    task += ['--success_reward=0', '--noterminate']

    def follow(episodes, *flags):
      """Adds the flags in each finding until there is none."""
      relabel.save(episodes, source, overwrite=True)
      flags, added = [*flags, '--overwrite'], []
      for _ in range(5):
        err = io.StringIO()
        with contextlib.redirect_stderr(err):
          status = relabel_goals.run(
            [f'--input={source}', f'--output={output}', *flags, *added]
          )
        if not err.getvalue():
          self.assertEqual(status, 0)
          return added, relabel.load(output)
        self.assertNotRegex(err.getvalue(), 'Chain|Layout|Buffer')
        added += re.findall(r'--(?!audit)\w+(?:=-?\d+)?', err.getvalue())
      self.fail(err.getvalue())

    wrapped = _walks(
      lambda *parts: _stack(np.hstack(parts)),
      won=[1],
      discount=0,
      pay=lambda reward: 10 * reward,
    )
    added, got = follow(wrapped, *task)
    self.assertEqual(
      ' '.join(added),
      '--stacked --desired_start=2 --success_reward=0 --failure_reward=-10 '
      '--time_limit=12',
    )
    layout = relabel.StackedLayout(relabel.ConcatLayout(2, desired_start=2))
    got = got.replace(reward=got.reward / 10)
    self.assert_like(got, layout, self.silent(_walks(won=[1])))
    for goals, flags in (
      ([2, 2, 4, 4, 4], ['--split_on_goal_change']),
      ([2, 2, 2, 4, 4], ['--split_on_goal_change', '--late_goal']),
    ):
      episodes = _line([0, 1, 2, 2, 4], goals, [0, 1, 0, 1])
      added, got = follow(episodes, '--goal_size=1', '--tolerance=0')
      self.assertEqual(added, flags)
      self.assertEqual(got.reward.tolist(), [0, 1, 0] * 4)
    # That goal is late, so a plain split is a step off.
    added, got = follow(episodes, '--goal_size=1', '--tolerance=0', flags[0])
    self.assertEqual((added, got.reward.tolist()), (flags, [0, 1, 0] * 4))


if __name__ == '__main__':
  absltest.main()
