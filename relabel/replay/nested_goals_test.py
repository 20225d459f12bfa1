"""A goal of several arrays gives what the same goal gives as one array."""

import numpy as np
import tree
from absl.testing import absltest, parameterized

import relabel
from relabel import multitask
from relabel.testing import buffers, data, nested, reference, seeded_copies

_SWITCHES = ('terminate', 'only_failed', 'skip_trivial', 'keep_other_rewards')
# `Preset` numbers its goals by their bytes. These sort alike in either form.
_TABLE = np.float32([[0, 0], [2, 1], [1, 2], [2, 0], [0, 1]])
_NAMES = list(seeded_copies.strategies(_TABLE))


def _pair(form, name, seed):
  """Returns (episodes, hindsight) with flat goals, and then with nested."""
  world = data.World(seed)
  rng = world.rng
  flat = world.episodes([*rng.integers(1, 7, 7), 4], damage=0.3)
  options = {key: bool(rng.integers(2)) for key in _SWITCHES}
  unsafe = seed % 2 and not form.stacked
  reward = relabel.SparseReward(0), relabel.DistanceReward(tolerance=0)
  reward = reward[rng.integers(2)]
  return [
    (
      episodes,
      relabel.Hindsight(
        layout,
        reward,
        seeded_copies.strategies(table)[name],
        unsafe_key=key if unsafe else None,
        audit='warn',
        **options,
      ),
    )
    for episodes, layout, table, key in [
      (flat, world.layout, _TABLE, 0),
      (form.episodes(flat), form.layout, nested.goals(_TABLE), 'label'),
    ]
  ]


def _apply(transform, episodes):
  with data.caught():
    return relabel.apply(transform, [episodes[:3], episodes[3:]], seed=1)


class NestedGoalsTest(parameterized.TestCase):
  def assert_same(self, form, found, flat):
    expected = flat._replace(observation=form.observation(flat.observation))
    tree.assert_same_structure(found, expected)
    for a, b in zip(tree.flatten(found), tree.flatten(expected), strict=True):
      self.assertEqual(a.dtype, b.dtype)
      np.testing.assert_allclose(a, b, 1e-6, 1e-6)

  @parameterized.product(form=nested.FORMS, name=_NAMES)
  def test_stored_and_sampled(self, form, name):
    for seed in range(3):
      seed += 3 * _NAMES.index(name) + 100 * nested.FORMS.index(form)
      pair = _pair(form, name, seed)
      flat, found = [_apply(hindsight, x) for x, hindsight in pair]
      self.assert_same(form, found.frames, flat.frames)
      reference.assert_same(found.facts, flat.facts)
      batches = []
      for episodes, hindsight in pair:
        buffer = relabel.HindsightReplayBuffer(
          buffers.spec_of(episodes.frames),
          1,
          99,
          hindsight=hindsight,
          gamma=0.5,
          seed=0,
        )
        with data.caught():
          buffer.add_episodes(episodes)
        batches.append([buffer.sample(9, 3) for _ in range(5)])
      for (flat, flat_info), (found, info) in zip(*batches, strict=True):
        self.assert_same(form, found, flat)
        reference.assert_same(info, flat_info)

  @parameterized.parameters(*nested.FORMS)
  def test_copy_between_buffers(self, form):
    results = []
    for episodes, hindsight in _pair(form, 'mixtures', 0):
      source = buffers.fill(buffers.uniform(episodes.frames), episodes.frames)
      target = buffers.uniform(episodes.frames, length=999)
      with data.caught():
        relabel.copy_replay_buffer(source, target, hindsight, seed=0)
      results.append(tree.map_structure(np.asarray, target.gather_all()))
    self.assertGreater(results[0].reward.size, episodes.num_frames)
    self.assert_same(form, results[1], results[0])

  @parameterized.product(form=nested.FORMS, late=[False, True])
  def test_split_on_goal_change(self, form, late):
    (flat, a), (episodes, b) = _pair(form, 'final', 2)
    expected = _apply(relabel.SplitOnGoalChange(a.layout, late=late), flat)
    found = _apply(relabel.SplitOnGoalChange(b.layout, late=late), episodes)
    self.assertGreater(len(expected), len(flat))
    self.assertEqual(list(found.lengths), list(expected.lengths))
    for part in ('achieved', 'desired'):
      reference.assert_same(
        getattr(b.layout, part)(found.observation),
        nested.goals(getattr(a.layout, part)(expected.observation)),
      )

  @parameterized.parameters(*nested.FORMS)
  def test_preset_tasks(self, form):
    (flat, a), (episodes, b) = _pair(form, 'final', 4)
    tasks = multitask.PresetTasks(a.layout, a.reward, _TABLE, audit='warn')
    expected = _apply(tasks, flat)
    tasks = multitask.PresetTasks(
      b.layout, b.reward, nested.goals(_TABLE), audit='warn'
    )
    found = _apply(tasks, episodes)
    self.assert_same(form, found.frames, expected.frames)
    reference.assert_same(found.facts, expected.facts)

  @parameterized.product(
    [
      {'reward': relabel.SparseReward(0), 'terminate': False, 'warns': False},
      {'reward': relabel.SparseReward(0), 'terminate': True, 'warns': True},
      {'reward': data.MATCH, 'terminate': False, 'warns': True},
    ],
    form=nested.FORMS,
  )
  def test_audit(self, form, reward, terminate, warns):
    flat, texts = nested.sound(), []
    for x, layout in (flat, nested.FLAT), (form.episodes(flat), form.layout):
      hindsight = relabel.Hindsight(
        layout, reward, relabel.Final(), terminate=terminate, audit='warn'
      )
      with data.caught() as caught:
        relabel.apply(hindsight, x)
      texts.append([(text[:30], text[-30:]) for text in caught])
    self.assertEqual(texts[0], texts[1])
    self.assertEqual(bool(texts[0]), warns)

  @parameterized.parameters(
    (1, 1, 1),
    ({'arm': 1, 'door': 0}, 1, 0),
    ({'arm': 0, 'door': np.inf}, 0, 9),
  )
  def test_tolerances(self, tolerance, arm, door):
    form, flat = nested.FORMS[0], nested.sound()
    rescore = relabel.Rescore(
      relabel.SparseReward(tolerance), layout=form.layout
    )
    found = _apply(rescore, form.episodes(flat)).reward[:-1]
    gap = np.abs(flat.observation[1:, 1:3] - flat.observation[:-1, 3:])
    step = flat.step_type[:-1] != reference.LAST
    np.testing.assert_array_equal(found, (gap <= [arm, door]).all(1) & step)

  def test_refusals(self):
    form = nested.FORMS[0]
    episodes = form.episodes(nested.sound())
    for reward, text in [
      (relabel.SparseReward({'arm': 1}), 'one for each'),
      (relabel.SparseReward(1, dims=[0]), 'dims is for a goal of one array'),
    ]:
      with self.assertRaisesRegex(relabel.InputError, text):
        _apply(relabel.Rescore(reward, layout=form.layout), episodes)
    buffer = multitask.HierarchyBuffer(
      99, form.layout, data.MATCH, period=2, subgoal=lambda x: x.action
    )
    with self.assertRaisesRegex(relabel.InputError, "'arm'.*'door'"):
      buffer.add(episodes, 0)


if __name__ == '__main__':
  absltest.main()
