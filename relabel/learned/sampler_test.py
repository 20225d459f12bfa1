import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.episodes import nest
from relabel.learned import pools, sampler, view
from relabel.testing import buffers, data


def _sampler(discretize=None, **options):
  names = ('layout', 'keys', 'columns', 'use_action', 'goal_index', 'num_goals')
  seen = view.View(**{**dict.fromkeys(names), **options})
  return sampler.Sampler(seen, discretize, np.random.default_rng(0))


def _episode(observation):
  """One episode through these observations. Frame t has the action -t."""
  count = len(nest.flatten(observation)[0])
  return data.line(range(count)).replace(
    observation=observation, action=-np.arange(count, dtype=np.float32)
  )


def _draw(draws, observation, examples=None, count=200):
  """Returns the inputs of each goal's positives and negatives, in turn."""
  replay = pools.of_episodes(_episode(observation))
  draws.meet(replay)
  classes = draws.classes(draws.examples(examples), replay)
  draws.check(classes, 'the data', 'Add some')
  inputs, labels = draws.batch(classes, count)
  np.testing.assert_array_equal(
    labels, ([1] * count + [0] * count) * len(classes)
  )
  return [
    nest.take(inputs, np.arange(start, start + count))
    for start in range(0, len(labels), count)
  ]


def _rows(*columns):
  return set(map(tuple, np.concatenate(columns, axis=1).tolist()))


class SamplerTest(parameterized.TestCase):
  def test_negatives_are_next_observations_with_the_action_before(self):
    examples = np.array([[7.0], [8.0]]), np.array([70.0, 80.0])
    yes, no = _draw(
      _sampler(use_action=True), np.arange(4.0)[:, None], examples
    )
    self.assertEqual(
      _rows(yes['observation'], yes['action']), {(7, 70), (8, 80)}
    )
    self.assertEqual(
      _rows(no['observation'], no['action']), {(1, 0), (2, -1), (3, -2)}
    )

  def test_subsets(self):
    images = np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3)
    yes, no = _draw(
      _sampler(keys=['image'], columns=[2]),
      {'image': images, 'joints': np.zeros((3, 5))},
      {'image': images[:1]},
    )
    self.assertEqual(list(no), ['observation/image'])
    self.assertEqual(no['observation/image'].dtype, np.uint8)
    self.assertEqual(
      _rows(yes['observation/image'].reshape(200, -1)), {(2, 5, 8, 11)}
    )

  @parameterized.parameters(((),), ((2, 2),))
  def test_goal_conditioned_positives_pair_a_goal_with_itself(self, picture):
    rows = np.array([[0, 9, 5], [1, 9, 6], [2, 9, 7]], np.uint8)
    shape = (3, *[1] * len(picture), 3)
    observation = np.broadcast_to(rows.reshape(shape), (3, *picture, 3))
    draws = _sampler(layout=relabel.ConcatLayout(1))
    yes, no = _draw(draws, observation)
    self.assertEqual(yes['goals'].shape, (200, *picture, 2))
    self.assertEqual(_rows(yes['goals'].reshape(-1, 2)), {(5, 5), (6, 6)})
    self.assertEqual(_rows(no['goals'].reshape(-1, 2)), {(1, 5), (2, 6)})
    yes, _ = _draw(draws, observation, observation[2:])
    self.assertEqual(_rows(yes['goals'].reshape(-1, 2)), {(2, 2)})

  @parameterized.parameters('goal', 1)
  def test_each_goal_has_its_own_examples_and_negatives(self, key):
    def pool(states, goals):
      if key == 'goal':
        return {'x': np.array(states), 'goal': np.array(goals)}
      return np.stack([states, goals], axis=1)

    draws = _sampler(goal_index=key, num_goals=2)
    examples = [pool([10], [0]), pool([20], [0])]
    parts = _draw(draws, pool(range(5), [0, 1, 1, 0, 0]), examples)
    self.assertEqual(
      [_rows(*part.values()) for part in parts],
      [{(10,)}, {(1,), (4,)}, {(20,)}, {(2,), (3,)}],
    )
    with self.assertRaisesRegex(relabel.InputError, 'no negatives for goal 1'):
      _draw(draws, pool(range(3), [0, 0, 0]), examples)
    with self.assertRaisesRegex(relabel.InputError, 'holds 2'):
      _draw(draws, pool(range(3), [0, 1, 2]), examples)
    with self.assertRaisesRegex(relabel.InputError, 'list of 2 pools'):
      draws.examples(examples[:1])

  def test_first_states_are_positives_and_never_negatives(self):
    draws, example = _sampler(lambda x: x // 10), np.array([[99.0]])
    states = np.array([0.0, 3, 1, 15, 3, 12])[:, None]
    yes, no = _draw(draws, states, example)
    self.assertEqual(_rows(yes['observation']), {(99,), (3,), (15,)})
    self.assertEqual(_rows(no['observation']), {(1,), (12,)})
    yes, no = _draw(draws, np.array([0.0, 4, 15, 21])[:, None], example)
    self.assertEqual(_rows(yes['observation']), {(99,), (3,), (15,), (21,)})
    self.assertEqual(_rows(no['observation']), {(4,)})

  def test_buffers_give_only_real_steps_as_stored(self):
    episodes = data.lines([0, 1, 2], [10, 11], [20, 21, 22])
    hindsight = relabel.Hindsight(
      relabel.ConcatLayout(1),
      relabel.SparseReward(0, None, 0, -1),
      relabel.Future(),
    )
    uniform = buffers.uniform(episodes.frames)
    spec = buffers.spec_of(episodes.frames)
    # The last episode wraps round the end of this one.
    wrapped = relabel.HindsightReplayBuffer(spec, 1, 7, hindsight=hindsight)
    for buffer, kept in ((uniform, episodes), (wrapped, episodes[1:])):
      for episode in episodes:
        relabel.add_episodes(buffer, episode)
      got = pools.of_buffer(buffer, 200, np.random.default_rng(0)).gather()
      want = pools.of_episodes(kept).gather()
      self.assertEqual(_rows(got[0], got[2]), _rows(want[0], want[2]))

  def test_mixup_is_the_plain_loop(self):
    random = np.random.default_rng(0)
    shapes = {'image': (3, 3, 2), 'state': (6,), 'action': (2,), 'label': ()}
    rows = {k: random.random((6, *s), np.float32) for k, s in shapes.items()}
    weights, partners = sampler.draw_mixup(1, 6, 1.0, random)
    mixed = sampler.mixup(rows, weights, partners)
    for name, x in rows.items():
      for i, (weight, j) in enumerate(zip(weights, partners, strict=True)):
        want = weight * x[i] + (1 - weight) * x[j]
        np.testing.assert_allclose(mixed[name][i], want, atol=1e-6)

  def test_mixup_draws_a_weight_a_row_and_partners_within_a_goal(self):
    weights, partners = sampler.draw_mixup(2, 2000, 1, np.random.default_rng(0))
    self.assertCountEqual(partners[:2000], range(2000))
    self.assertCountEqual(partners[2000:], range(2000, 4000))
    self.assertLess((partners == np.arange(4000)).mean(), 0.01)
    self.assertAlmostEqual(weights.var(), 1 / 12, delta=0.005)


if __name__ == '__main__':
  absltest.main()
