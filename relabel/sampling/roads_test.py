"""Every road to a batch gives the loop's windows, and calls users in time."""

import itertools

import numpy as np
import tree
from absl.testing import absltest, parameterized

import relabel
from relabel.sampling import buffer as buffer_lib
from relabel.testing import data, reference

_PIXELS = (20, 20, 3)
_TOLERANCE = 3


def _images(rng, count):
  """Returns images that are equal, near or far, in any part of the picture."""
  images = np.full((count, np.prod(_PIXELS)), 9, np.uint8)
  for image in images:
    image[rng.choice([0, 1, 605, 1199], 2)] = rng.choice([6, 9, 11, 200], 2)
  return images.reshape(count, *_PIXELS)


def _vectors(rng, count):
  return rng.integers(6, size=(count, 2)).astype(np.float32)


def _judge(a, b):
  success = np.linalg.norm(a.astype(float) - b) <= _TOLERANCE
  return float(success), success


def _own_reward(steps):
  pairs = list(map(_judge, steps.achieved_goal, steps.desired_goal))
  return tuple(map(np.array, zip(*pairs, strict=True)))


class _OwnLayout:
  def __init__(self, layout):
    self.achieved, self.desired = layout.achieved, layout.desired
    self.set_goal = lambda *args: layout.set_goal(*args)


class _OwnStrategy:
  """The last candidate, gathered or by position."""

  def __init__(self, method):
    self._method = method

  def propose(self, pool):
    episode = pool.count(pool.episodes).nonzero()[0]
    frame = pool.frame(episode, pool.count(episode) - 1)
    return relabel.Copies(episode, getattr(pool, self._method)(episode, frame))

  def draw(self, pool, step):
    return self.propose(pool)


def _case(form, make, rng):
  """Returns episodes, their layout, and the loop's task."""
  episodes = data.World(0).episodes([*rng.integers(1, 7, 7), 4], damage=0.3)
  achieved = make(rng, episodes.num_frames)
  goal = make(rng, len(episodes)).repeat(episodes.lengths, axis=0)
  observation = {'a': achieved, 'd': goal, 'e': goal.copy()}
  keys = ['d', 'e'] if 'twice' in form else ['d']
  layout, newest = relabel.DictLayout('a', keys), ...
  if 'stacked' in form:
    observation = {
      key: np.stack([np.roll(x, 1, 0), x], 1) for key, x in observation.items()
    }
    layout, newest = relabel.StackedLayout(layout), -1

  def with_goal(observation, goal):
    new = np.broadcast_to(goal, observation['d'].shape)
    return {**observation, **dict.fromkeys(keys, new)}

  task = reference.Task(
    lambda x: x['a'][newest], lambda x: x['d'][newest], with_goal, _judge
  )
  return episodes.replace(observation=observation), layout, task


def _buffer(episodes, hindsight, probability=0.8):
  buffer = buffer_lib.BufferCore(
    episodes[:0].frames, 100, hindsight, probability, 0.5, None, 0
  )
  with data.caught():
    buffer.add([episodes])
  return buffer


def _numbers(window):
  return np.concatenate([*map(np.ravel, tree.flatten(window))], dtype=float)


class RoadsTest(parameterized.TestCase):
  @parameterized.product(
    form=['plain', 'twice', 'stacked', 'stacked twice'],
    make=[_vectors, _images],
    own=['nothing', 'reward', 'layout', 'both'],
  )
  def test_consecutive_batches_agree_with_loop(self, form, make, own):
    rng = np.random.default_rng(list(f'{form}{own}'.encode()))
    episodes, layout, task = _case(form, make, rng)
    reward, table = relabel.SparseReward(_TOLERANCE), make(rng, 4)
    reward = _own_reward if own in ('reward', 'both') else reward
    layout = _OwnLayout(layout) if own in ('layout', 'both') else layout
    steps = {
      frame['action']['move'].tobytes(): (episode, t, len(episode) - 1 - filler)
      for episode, filler in zip(
        reference.unpack(episodes), episodes.facts['filler'], strict=True
      )
      for t, frame in enumerate(episode[:-1])
    }
    preset, future = relabel.Preset(table), relabel.Future()
    candidates = {
      future: lambda later: later,
      preset: lambda later: list(table),
      relabel.Mixture({future: 1, preset: 1}): lambda later: [*later, *table],
      _OwnStrategy('at'): lambda later: later[-1:],
      _OwnStrategy('achieved'): lambda later: later[-1:],
    }
    for strategy, goals_of in candidates.items():
      size, terminate = int(rng.integers(2, 5)), bool(rng.integers(2))
      hindsight = relabel.Hindsight(
        layout, reward, strategy, terminate=terminate, audit='off'
      )
      buffer = _buffer(episodes, hindsight)
      batches = [buffer.sample(2, size) for _ in range(8)]
      changed = 0
      for (windows, info), i in itertools.product(batches, range(2)):
        found = reference.rows(data.cut(windows, i))
        episode, t, usable = steps[found[0]['action']['move'].tobytes()]
        goal = task.desired(found[0]['observation'])
        later = [
          task.achieved(x['observation']) for x in episode[t + 1 : usable + 1]
        ]
        allowed = [reference.window(episode, t, size, 0.5)]
        if later and any((goal == x).all() for x in goals_of(later)):
          copy = reference.relabeled(task, episode, goal, t, usable, terminate)
          copy[0]['step_type'] = episode[t]['step_type']
          allowed.append(reference.window(copy, 0, size, 0.5))
        found = _numbers((found, info.mask[i]))
        matches = [np.array_equal(found, _numbers(x)) for x in allowed]
        self.assertIn(True, matches)
        changed += not matches[0]
      self.assertGreater(changed, 3)


_PARTS = {
  'layout': (relabel.ConcatLayout, 1),
  'reward': (relabel.SparseReward, 0),
  'strategy': (relabel.Final,),
}


def _line_buffer(**classes):
  parts = {
    name: classes.get(name, kind)(*args)
    for name, (kind, *args) in _PARTS.items()
  }
  hindsight = relabel.Hindsight(**parts, audit='off')
  return _buffer(data.lines(range(5), range(7, 13)), hindsight, 1), hindsight


class CallsTest(parameterized.TestCase):
  @parameterized.parameters(*_PARTS)
  def test_a_bare_subclass_gives_the_same_batches(self, name):
    bare = type('Bare', _PARTS[name][:1], {})
    buffers = _line_buffer(**{name: bare})[0], _line_buffer()[0]
    np.testing.assert_equal(*(x.sample(64, 2) for x in buffers))

  @parameterized.product(
    [
      {'name': 'layout', 'method': 'set_goal'},
      {'name': 'reward', 'method': '__call__'},
      {'name': 'strategy', 'method': 'draw'},
      {'name': 'strategy', 'method': 'propose'},
    ],
    mixed=[False, True],
  )
  def test_an_override_is_called_for_each_batch(self, name, method, mixed):
    parent, now = _PARTS[name][0], 20

    def override(self, *args):
      if name == 'layout':
        return parent.set_goal(self, args[0], np.full_like(args[1], now))
      result = getattr(parent, method)(self, *args)
      if name == 'reward':
        return result[0] * 0 + now, result[1]
      return result._replace(goal=np.full_like(result.goal, now))

    own = type('Own', (parent,), {method: override})
    buffer, hindsight = _line_buffer(**{name: own})
    if mixed:
      hindsight.strategy = relabel.Mixture({hindsight.strategy: 1})
    for now in range(20, 60):
      windows, _ = buffer.sample(4, 2)
      seen = windows.reward if name == 'reward' else windows.observation[..., 1]
      self.assertEqual(seen[:, 0].tolist(), [now] * 4)

  def test_a_layout_sees_only_stored_frames(self):
    seen = set()

    class Own(relabel.ConcatLayout):
      def set_goal(self, observation, goal):
        seen.update(map(tuple, observation.tolist()))
        return super().set_goal(observation, goal)

    buffer, _ = _line_buffer(layout=Own)
    for _ in range(9):
      buffer.sample(16, 9)
    stored = buffer.episodes().observation.tolist()
    self.assertEqual(seen, set(map(tuple, stored)))

  def test_a_reward_gets_plain_arrays(self):
    goal = {'a': np.uint8(range(4)), 'b': np.ones((4, 3))}
    observation = {'achieved_goal': goal, 'desired_goal': goal}
    flags = set()

    def reward(steps):
      for x in tree.flatten([steps.achieved_goal, steps.desired_goal]):
        flags.add(x.flags.aligned and x.flags.c_contiguous)
      return steps.time * 0.0, steps.time < 0

    hindsight = relabel.Hindsight(
      relabel.DictLayout(), reward, relabel.Final(), audit='off'
    )
    episode = data.line(range(4)).replace(observation=observation)
    _buffer(episode, hindsight, 1).sample(7, 3)
    self.assertEqual(flags, {True})

  def test_sizes_are_checked_at_every_batch(self):
    buffer, _ = _line_buffer()
    _, info = buffer.sample(np.uint64(4), np.uint64(3))
    self.assertEqual(info.mask.shape, (4, 2))
    for sizes in ((4.0, 3), (4, 3.0)):
      self.assertRaises(relabel.InputError, buffer.sample, *sizes)

  def test_a_changed_setting_holds_from_the_next_batch(self):
    buffer, hindsight = _line_buffer()
    for now in range(40):
      hindsight.reward.failure_reward = -(now // 9)
      self.assertEqual(buffer.sample(64, 2)[0].reward[:, 0].min(), -(now // 9))


if __name__ == '__main__':
  absltest.main()
