import collections
import copy

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import relabel
from relabel.testing import data, reference
from relabel.transforms import runner, unsafe

_KEY = 'task_agn_rew'
_LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=6)
_OPTIONS = st.fixed_dictionaries(
  {
    'horizon': st.sampled_from([1, 2, 3, 5, 10**30]),
    'mode': st.sampled_from(unsafe.MODES),
    'decay': st.sampled_from([0, 0.5, 0.99, 1]),
    'every_violation': st.booleans(),
  }
).map(lambda o: o if o['mode'] == 'exp' else {**o, 'decay': 0.99})


def plain_loop(episodes, key, horizon, mode, decay, every_violation):
  """Returns the labeled episodes as lists of frames."""
  result = reference.unpack(episodes)
  for frames, filler in zip(result, episodes.facts['filler'], strict=True):
    raw = [frame['observation'][key] for frame in frames]
    last = len(frames) - 1
    for end in range(last + 1) if every_violation else [last]:
      if raw[end] != 1 or (filler and end == last):
        continue
      h = min(horizon, end + 1)
      for i in range(1, h + 1):
        weight = {'constant': 1, 'exp': decay ** (h - i), 'linear': i / h}[mode]
        observation = frames[end - h + i]['observation']
        observation[key] = max(observation[key], np.float32(weight))
  return result


def walks(*labels, dtype=np.float32):
  """Episodes through the states 0, 1, 2, ... with these labels."""
  episodes = data.lines(*[range(len(row)) for row in labels], discount=0)
  observation = {
    'achieved_goal': episodes.observation[:, :1],
    'desired_goal': episodes.observation[:, 1:],
    _KEY: np.concatenate(labels).astype(dtype),
  }
  return episodes.replace(observation=observation)


def labeled(episodes, **options):
  return relabel.apply(relabel.UnsafeLabels(**options), episodes)


def rows(episodes):
  return [episode.observation[_KEY].tolist() for episode in episodes]


def hindsight(strategy):
  return relabel.Hindsight(
    relabel.DictLayout(),
    data.MATCH,
    strategy,
    keep_original=False,
    unsafe_key=_KEY,
  )


class PropertyTest(parameterized.TestCase):
  @parameterized.parameters('flat', 'dict')
  @data.examples(150)
  @hypothesis.given(st.integers(0, 9999), _LENGTHS, _OPTIONS, st.booleans())
  def test_equals_the_plain_loop(self, kind, seed, lengths, options, chunked):
    world = data.World(seed, kind)
    episodes = world.episodes(lengths, damage=0.4)
    before = copy.deepcopy(reference.unpack(episodes))
    transform = relabel.UnsafeLabels(world.label_key, **options)
    feeder = runner.Runner(transform, 0, 1 if chunked else 1 << 20)
    with data.caught():
      result = relabel.Episodes.concatenate(feeder.feed(episodes))
    reference.assert_same(
      reference.unpack(result), plain_loop(episodes, world.label_key, **options)
    )
    reference.assert_same(result.facts, episodes.facts)
    reference.assert_same(reference.unpack(episodes), before)
    self.assertEmpty(episodes.extras)

  @parameterized.parameters('flat', 'dict')
  @data.examples(60)
  @hypothesis.given(st.integers(0, 9999), _LENGTHS, _OPTIONS, _OPTIONS)
  def test_a_second_pass_forgets_the_first(self, kind, seed, lengths, a, b):
    world = data.World(seed, kind)
    episodes, key = world.episodes(lengths), world.label_key
    want = labeled(episodes, key=key, **b)
    for first in (a, b):
      got = labeled(labeled(episodes, key=key, **first), key=key, **b)
      reference.assert_same(reference.unpack(got), reference.unpack(want))
      reference.assert_same(got.extras, want.extras)

  @parameterized.parameters('flat', 'dict')
  @data.examples(60)
  @hypothesis.given(st.integers(0, 9999), _LENGTHS, _OPTIONS)
  def test_hindsight_obeys_the_raw_labels(self, kind, seed, lengths, options):
    world = data.World(seed, kind, unsafe=True)
    episodes, key = world.episodes(lengths, damage=0.3), world.label_key
    hypothesis.assume(len(episodes))
    source = plain_loop(episodes, key, **options)
    for frames, stored in zip(source, reference.unpack(episodes), strict=True):
      for frame, old in zip(frames, stored, strict=True):
        frame['observation'] = (frame['observation'], old['observation'])
    # The loop sees each observation beside the raw one, and relabels the first.
    inner = world.task
    task = reference.Task(
      lambda pair: inner.achieved(pair[0]),
      lambda pair: inner.desired(pair[0]),
      lambda pair, goal: (inner.with_goal(pair[0], goal), pair[1]),
      inner.judge,
      lambda pair: inner.unsafe(pair[1]),
    )
    want = reference.hindsight(
      task, source, episodes.facts['filler'], reference.every_state(task)
    )
    want = [
      [{**f, 'observation': f['observation'][0]} for f in e] for e in want
    ]
    chain = relabel.Chain(
      relabel.UnsafeLabels(key, **options),
      relabel.Hindsight(
        world.layout,
        world.reward,
        relabel.EveryState(),
        unsafe_key=key,
        audit='off',
      ),
    )
    with data.caught():
      got = relabel.apply(chain, episodes)
    reference.assert_same(reference.unpack(got), want)


class WeightsTest(parameterized.TestCase):
  @parameterized.parameters(
    ({}, [0, 0, 0, 0, 1, 1]),
    ({'horizon': 3}, [0, 0, 0, 1, 1, 1]),
    ({'horizon': 3, 'mode': 'exp'}, [0, 0, 0, 0.9801, 0.99, 1]),
    ({'horizon': 3, 'mode': 'linear'}, [0, 0, 0, 1 / 3, 2 / 3, 1]),
    ({'horizon': 50, 'mode': 'linear'}, np.arange(1, 7) / 6),
  )
  def test_the_table_of_the_manual(self, options, want):
    result = labeled(walks([0, 0], [0, 0, 0, 0, 0, 1], [0, 0]), **options)
    self.assertEqual(rows(result), [[0, 0], np.float32(want).tolist(), [0, 0]])

  def test_a_label_is_only_raised(self):
    episodes = walks([0.125, 1, 0, 0.875, 0.25, 1], [0, 1, 0, 0.5])
    self.assertEqual(
      rows(labeled(episodes, horizon=4, mode='linear')),
      [[0.125, 1, 0.25, 0.875, 0.75, 1], [0, 1, 0, 0.5]],
    )

  def test_a_long_episode_with_many_violations_and_a_long_horizon(self):
    # Overlapping windows would hold five billion frames.
    episodes = walks(np.arange(200_000) % 4 == 3)
    result = labeled(
      episodes, horizon=10**6, mode='exp', decay=0.5, every_violation=True
    )
    self.assertEqual(rows(result), [[0.125, 0.25, 0.5, 1] * 50_000])

  @parameterized.parameters(bool, np.uint8, np.int64, np.float16, np.float64)
  def test_dtypes_stay(self, dtype):
    result = labeled(walks([0, 0, 1], dtype=dtype))
    self.assertEqual(rows(result), [[0, 1, 1]])
    self.assertEqual(result.extras[f'raw_{_KEY}'].tolist(), [0, 0, 1])
    self.assertEqual(result.observation[_KEY].dtype, dtype)
    self.assertEqual(result.extras[f'raw_{_KEY}'].dtype, dtype)

  def test_a_nested_label_that_shares_its_array(self):
    column = np.float32([[0], [0], [1]])
    observation = collections.OrderedDict(twin=column, cost={'hit': column})
    episodes = data.line([0, 1, 2]).replace(
      observation=observation, extras={'note': np.arange(3)}
    )
    result = labeled(episodes, key='cost/hit')
    self.assertIsInstance(result.observation, collections.OrderedDict)
    self.assertEqual(list(result.observation), ['twin', 'cost'])
    self.assertEqual(
      result.observation['cost']['hit'].tolist(), [[0], [1], [1]]
    )
    self.assertEqual(result.observation['twin'].tolist(), [[0], [0], [1]])
    self.assertEqual(list(result.extras), ['note', 'raw_cost_hit'])

  def test_a_column_has_one_raw_label_from_either_end(self):
    episodes = data.line([0, 0, 0, 1])
    result = labeled(labeled(episodes, key=0, horizon=4), key=-2)
    self.assertEqual(result.observation[:, 0].tolist(), [0, 0, 1, 1])
    self.assertEqual(list(result.extras), ['raw_column_0'])

  @parameterized.product(mode=unsafe.MODES, every_violation=[False, True])
  def test_an_empty_chunk_joins_the_others(self, **options):
    episodes = walks([0, 1])
    parts = [labeled(part, **options) for part in (episodes[:0], episodes)]
    self.assertEqual(rows(relabel.Episodes.concatenate(parts)), rows(parts[1]))

  @parameterized.parameters((False, [0, 0, 1, 1]), (True, [0, 0.5, 1, 1]))
  def test_a_filler_boundary_is_no_violation(self, every_violation, want):
    frames = data.cut(walks([0, 0, 1, 1]).frames, slice(3))
    episodes = relabel.Episodes.from_trajectory(frames)
    transform = relabel.UnsafeLabels(
      mode='linear', every_violation=every_violation
    )
    with data.caught() as warnings:
      result = relabel.apply(transform, [episodes, episodes])
    self.assertEqual(rows(result), [want, want])
    self.assertLen(warnings, 1)
    self.assertRegex(warnings[0], 'final observation is missing.*last_step')


class ChainTest(parameterized.TestCase):
  def test_a_weight_of_one_is_still_a_goal(self):
    chain = relabel.Chain(
      relabel.UnsafeLabels(horizon=3), hindsight(relabel.Final())
    )
    with data.caught() as warnings:
      result = relabel.apply(chain, walks([0, 0, 0, 0, 1]))
    self.assertEqual(result.observation['desired_goal'].tolist(), [[3]] * 4)
    self.assertEqual(rows(result), [[0, 0, 1, 1]])
    self.assertEmpty(warnings)

  def test_the_wrong_order_warns_once(self):
    chain = relabel.Chain(
      hindsight(relabel.Final()), relabel.UnsafeLabels(horizon=3)
    )
    with data.caught() as warnings:
      result = relabel.apply(chain, [walks([0, 0, 0, 0, 1])] * 2)
    self.assertEqual(rows(result), [[0, 0, 0, 0]] * 2)
    self.assertLen(warnings, 1)
    self.assertIn('Chain(UnsafeLabels(...), Hindsight(...))', warnings[0])


class BadInputTest(parameterized.TestCase):
  @parameterized.parameters(
    ({'key': None}, 'key must be a key'),
    ({'key': True}, 'key must be a key'),
    ({'horizon': 0}, 'horizon must be a whole number'),
    ({'horizon': 2.5}, 'horizon must be a whole number'),
    ({'mode': 'exponential'}, 'constant, exp, linear'),
    ({'decay': 1.5}, 'decay must be a number from 0 to 1'),
    ({'decay': np.nan}, 'decay must be a number from 0 to 1'),
  )
  def test_arguments(self, options, message):
    with self.assertRaisesRegex(relabel.InputError, message):
      relabel.UnsafeLabels(**options)

  @parameterized.product(mode=['exp', 'linear'], dtype=[bool, np.int32])
  def test_fractions_need_floats(self, mode, dtype):
    with self.assertRaisesRegex(
      relabel.InputError, f'{mode}.*{np.dtype(dtype)}.*float32'
    ):
      labeled(walks([0, 0], dtype=dtype), mode=mode)

  @parameterized.parameters(
    (walks([0, 1]), 'crashed', f'no array .crashed.*{_KEY}'),
    (walks([0, 1]), 0, 'no column 0'),
    (walks([0, 2]), _KEY, 'holds 2'),
    (walks([-1, 0]), _KEY, 'holds -1'),
    (walks([np.nan, 1]), _KEY, 'holds nan'),
    (walks([0, 1], dtype=bytes), _KEY, 'numbers or booleans'),
    (data.line([0, 1]), _KEY, 'one flat array'),
    (data.line([0, 1]), 2, 'no column 2'),
  )
  def test_fields_that_are_no_label(self, episodes, key, message):
    with self.assertRaisesRegex(relabel.InputError, message):
      labeled(episodes, key=key)


if __name__ == '__main__':
  absltest.main()
