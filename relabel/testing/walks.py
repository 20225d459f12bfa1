"""Episodes of a point that walks towards its goal, as stored in many ways."""

import numpy as np

import relabel
from relabel.episodes.frames import FIRST, LAST, MID, Frames


def flat(achieved, goal, state):
  return np.hstack([achieved, state, goal])


def keyed(achieved, goal, state):
  return {'achieved_goal': achieved, 'desired_goal': goal, 'state': state}


def make(
  view=flat,
  *,
  won=range(0, 12, 2),
  stops=False,
  pay=lambda reward, apart, effort: reward,
  last_discount=1,
  seed=0,
):
  """Returns 12 walks of 20 steps, paid 0 within 0.1 of the goal and else -1.

  Args:
    view: Makes observations of the positions, the goals and other numbers.
    won: The walks that come near their goal. The others stay far from it.
    stops: Whether the first success terminates a walk.
    pay: Changes the rewards, given also the distances of all frames and the
      squared sizes of the actions.
    last_discount: That of a last step which is no success.
    seed: Fixes everything.
  """
  rng, parts = np.random.default_rng(seed), []
  for index in range(12):
    goal = np.float32(rng.random((1, 2)) + 1).repeat(21, 0)
    apart = np.linspace(0.5, 0.01, 21) * rng.uniform(0.8, 1.2, 21)
    apart += 0.2 * (index not in won)
    angle = rng.uniform(0, 7, 21)
    position = np.float32(goal + (apart * [np.cos(angle), np.sin(angle)]).T)
    near = apart[1:] <= 0.1
    ends = stops and near.any()
    steps = near.argmax() + 1 if ends else 20
    size = steps + 1
    action, state = np.float32(rng.random((2, size, 2)))
    reward = pay(
      reward=near[:steps] - 1.0,
      apart=apart[:size],
      effort=np.square(action[:-1]).sum(axis=1),
    )
    kinds = np.int32([FIRST] + [MID] * (steps - 1) + [LAST, FIRST])
    frames = Frames(
      kinds[:-1],
      view(position[:size], goal[:size], state),
      action,
      (),
      kinds[1:],
      np.float32([*reward, 0]),
      np.float32([1] * (steps - 1) + [0 if ends else last_discount, 1]),
    )
    parts.append(relabel.Episodes(frames, [size]))
  return relabel.Episodes.concatenate(parts).renumbered()
