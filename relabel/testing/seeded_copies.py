"""Digests of seeded stored copies, over strategies, options, layouts, dtypes.

It uses only what release d49eaf9 has. Run as a script with that release on the
path, it prints the digests that `transforms/released_test.py` holds.
"""

import hashlib
import itertools

import numpy as np
import tree

import relabel
from relabel.testing import data

_SWITCHES = (
  'terminate',
  'only_failed',
  'keep_original',
  'skip_trivial',
  'keep_other_rewards',
)


class _Halfway:
  def propose(self, pool):
    episode = pool.episodes[pool.count(pool.episodes) > 0]
    frame = pool.frame(episode, pool.count(episode) // 2)
    return relabel.Copies(episode, pool.achieved(episode, frame), stop=frame)


class _Mirrored(relabel.Future):
  def propose(self, pool):
    copies = super().propose(pool)
    return copies._replace(goal=copies.goal[..., ::-1])


class _Shifted:
  """Changes another strategy's goals in place, and reverses its copies."""

  def __init__(self, inner):
    self._inner = inner

  def propose(self, pool):
    episode, goal, start, stop = self._inner.propose(pool)
    goal[::2] += 1
    spans = [None if x is None else x[::-1] for x in (start, stop)]
    return relabel.Copies(episode[::-1], goal[::-1].tolist(), *spans)


class _Remembering:
  def propose(self, pool):
    before = pool.state.get('goal', pool.own_goal[:1])
    goals = np.concatenate([before, pool.own_goal])
    pool.state['goal'] = goals[-1:]
    return relabel.Copies(pool.episodes, goals[:-1])


class _OwnLayout:
  def __init__(self, layout):
    self.achieved = lambda observation: layout.achieved(observation) * 1.0
    self.desired, self._layout = layout.desired, layout

  def set_goal(self, observation, goal):
    return self._layout.set_goal(observation, goal)


def _subclassed(layout):
  class Layout(type(layout)):
    def __init__(self):
      vars(self).update(vars(layout))

    def achieved(self, observation):
      return super().achieved(observation)[..., ::-1]

  return Layout()


def _own_reward(steps):
  gap = np.abs(steps.achieved_goal.astype(float) - steps.desired_goal)
  gap = gap.reshape(len(steps), -1).sum(axis=1)
  seen = [x for k in (-1, 0, 2) for x in tree.flatten(steps.observation(k))]
  cost = sum(x.reshape(len(steps), -1).sum(axis=1) for x in seen)
  return steps.time - gap - cost - steps.action['move'][:, 0], gap == 0


class _Doubled(relabel.SparseReward):
  def __call__(self, steps):
    reward, success = super().__call__(steps)
    return 2 * reward, success


def strategies(goals):
  """Returns each strategy by name. `goals` are those for `Preset`."""
  preset = relabel.Preset(goals, 3)
  mixture = relabel.Mixture(
    {relabel.Future(2): 2, relabel.AnyEpisode(2): 1, preset: 1}
  )
  return {
    'final': relabel.Final(),
    'current': relabel.Current(),
    'every_state': relabel.EveryState(),
    'visited': relabel.Visited(2),
    'same_episode': relabel.SameEpisode(2),
    'future': relabel.Future(2),
    'geometric': relabel.Future(2, gamma=0.6),
    'any_episode': relabel.AnyEpisode(2, capacity=7),
    'preset': preset,
    'mixture': mixture,
    'mixtures': relabel.Mixture({mixture: 2, relabel.Visited(): 1}),
  }


def _with_own(goals):
  result = strategies(goals)
  return {
    **result,
    'own': _Halfway(),
    'subclass': _Mirrored(2),
    'remembering': _Remembering(),
    'own_mixture': relabel.Mixture(
      {_Halfway(): 1, _Mirrored(): 1, _Remembering(): 1, result['mixture']: 1}
    ),
    **{
      f'shifted_{name}': _Shifted(result[name])
      for name in ('visited', 'any_episode', 'preset', 'mixtures')
    },
  }


def digests(seeds):
  """Returns a digest for each strategy, over one random setting a seed."""
  hashes = {}
  dtypes = np.float32, np.uint8, np.float64, np.int32, np.float16, np.int64
  worlds = itertools.cycle(itertools.product(dtypes, data.World.KINDS))
  for seed, (dtype, kind) in zip(range(seeds), worlds, strict=False):
    world = data.World(seed, kind, dtype, seed % 4 == 1)
    rng = world.rng
    episodes = world.episodes([*rng.integers(1, 7, 8), 4], damage=0.3)
    layouts = world.layout, _OwnLayout(world.layout), _subclassed(world.layout)
    rewards = (
      world.reward,
      relabel.DistanceReward(None, 1),
      relabel.SparseReward(0, dims=[1]),
      _own_reward,
      _Doubled(1),
    )
    for name, strategy in _with_own([world.goal() for _ in range(5)]).items():
      hindsight = relabel.Hindsight(
        layouts[rng.integers(3)],
        rewards[rng.integers(5)],
        strategy,
        unsafe_key=world.unsafe_key,
        **{key: bool(rng.integers(2)) for key in _SWITCHES},
      )
      hindsight.audit = 'off'  # The rewards are unrelated to the stored ones.
      with data.caught():
        out = relabel.apply(hindsight, [episodes[:4], episodes[4:]], seed=seed)
      digest = hashes.setdefault(name, hashlib.sha256())
      for x in tree.flatten((out.frames, out.lengths, dict(out.facts))):
        digest.update(f'{x.dtype}{x.shape}'.encode() + x.tobytes())
  return {name: digest.hexdigest()[:12] for name, digest in hashes.items()}


if __name__ == '__main__':
  print(digests(18))
