"""Works out a set-up from the rewards or success flags of stored episodes.

`places` lists where the goals may be, and each place is kept if the distance
between its two goals explains the outcome of every step. Exactly one must
remain: otherwise the error lists them all.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.goals import distances, layouts, rewards, success_flags, values
from relabel.goals import source as source_lib
from relabel.goals.steps import Steps
from relabel.setups import dependents, endings, flags, payments, places, stacks
from relabel.setups.setup import Setup

# The search reads about so many bytes of observations.
_BYTES = 32 << 20
# So many successes, and twice as many failures, rule out most places at once.
_PROBES = 64
# An error lists so many candidates, and the search stops at the second number.
_LISTED, _ENOUGH = 8, 100


def find(
  episodes: Episodes,
  *,
  layout: layouts.Layout | None = None,
  reward: rewards.Reward | None = None,
  dims: Iterable[int] | None = None,
  pays: tuple[float, float] | None = None,
) -> Setup:
  """Returns the one set-up that fits the episodes, or raises.

  Args:
    episodes: With their rewards, or with flags that mark the successes.
    layout: The layout, if it is known.
    reward: The reward, if it is known.
    dims: The entries of a goal that count, if they are known.
    pays: The rewards of a success and of a failure, if they are known.
  """
  if not isinstance(episodes, Episodes):
    raise errors.InputError(
      f'Expected Episodes, not a {type(episodes).__name__}. Pass the result of '
      'relabel.load or of relabel.read_episodes.'
    )
  episodes = _telling(episodes)
  outcomes = _Outcomes(episodes)
  dims = distances.check_dims(dims)
  if reward is None:
    options = [layout] if layout else outcomes.places()
    found = outcomes.fitted(options, dims, pays)
  else:
    found = [Setup(layout, reward)] if layout else outcomes.matching(reward)
  if len(found) != 1:
    raise errors.InputError(outcomes.why_not(found, layout, reward))
  (setup,) = found
  is_sparse = hasattr(setup.reward, 'success_reward')
  if is_sparse and outcomes.dense and reward is None and pays is None:
    raise errors.InputError(_has_other_terms(setup))
  won = outcomes.frame[outcomes.successes(setup)]
  terminate = getattr(setup.reward, 'terminates', None)
  if terminate is None:
    terminate = endings.after(episodes, won).terminate
  return setup._replace(
    layout=layout or with_offsets(episodes, setup.layout), terminate=terminate
  )


def _has_other_terms(setup: Setup) -> str:
  tolerance = f'{setup.reward.tolerance:g}'  # type: ignore[attr-defined]
  where = ' '.join([*flags.of_layout(setup.layout), f'--tolerance={tolerance}'])
  return (
    f'The success flags fit {where}, but the stored rewards hold more than a '
    'payment for success or failure. If their other terms do not depend on the '
    'goal, say what is paid for the goal alone: pass '
  ) + errors.option(
    f'reward=SparseReward({tolerance}, success_reward=..., failure_reward=...) '
    'and keep_other_rewards=True. Otherwise use Hindsight.from_env.',
    '--success_reward, --failure_reward and --keep_other_rewards. Otherwise '
    'pass --env=ID.',
  )


def with_offsets(episodes: Episodes, layout: layouts.Layout) -> layouts.Layout:
  """Returns a layout that also rewrites the entries that depend on the goal."""
  found = [x for x in dependents.find(episodes[:32], layout) if x.certain]
  return dependents.following(layout, found) if found else layout


def _telling(episodes: Episodes) -> Episodes:
  """Returns a bounded number of episodes: first those whose outcome varies."""
  size = sum(x[:1].nbytes for x in nest.flatten(episodes.observation))
  most = _BYTES // max(size, 1)
  if episodes.num_frames <= most:
    return episodes
  marked = success_flags.of(episodes)
  paid = episodes.reward if marked is None else episodes.reward + marked
  changes = np.diff(paid, append=0) != 0
  changes[np.r_[episodes.boundaries, episodes.boundaries - 1]] = False
  varies = np.logical_or.reduceat(changes, episodes.starts)
  order = np.argsort(~varies, kind='stable')
  count = episodes.lengths[order].cumsum().searchsorted(most) + 1
  return episodes[np.sort(order[:count])]


class _Outcomes:
  """The real steps of some episodes, and how each turned out.

  Attributes:
    frame: [N], where the steps begin.
    paid: [N], their stored rewards; None if the episodes came without.
    won: [N], which are successes; None if the data doesn't say.
    dense: Whether the rewards have too many values to mark the successes.
  """

  def __init__(self, episodes: Episodes) -> None:
    self.episodes = episodes
    self.frame = frame = source_lib.EpisodeSource(episodes, None).real_steps()
    if not len(frame):
      raise errors.InputError(
        'There is no step to work the set-up out from. Pass some episodes.'
      )
    unscored = np.any(episodes.facts.get(UNSCORED, False))
    self.paid = None if unscored else episodes.reward[frame].astype(float)
    levels = np.unique([] if self.paid is None else self.paid)
    marked = success_flags.of(episodes)
    self.won = None if marked is None else marked[frame]
    self.dense = len(levels) > 2
    if len(levels) == 2:
      self.won = self.paid == levels[1]
    self.informative = self.won is not None and 0 < self.won.sum() < len(frame)
    self.stacked = bool(stacks.history(episodes.observation, frame))

  def places(self, by_outcome: bool = True) -> Iterator[layouts.Layout]:
    """Yields the layouts that the observations and outcomes suggest."""
    observation = self.episodes.observation
    if self.stacked:
      observation = nest.map(lambda stack: stack[:, -1], observation)
    now, then = (nest.take(observation, self.frame + t) for t in (0, 1))
    found: Iterable[layouts.Layout]
    if not isinstance(now, np.ndarray):
      found = places.by_keys(now, then)
    elif now.ndim < 2 or now.dtype.kind not in 'biuf':
      found = []
    elif by_outcome and now.ndim == 2 and (self.informative or self.dense):
      rows = self._probes()
      found = places.by_distance(now, then, rows, lambda x: self._may(rows, x))
    else:
      found = places.by_steadiness(now, then)
    for layout in found:
      yield layouts.StackedLayout(layout) if self.stacked else layout

  def _probes(self) -> np.ndarray:
    """Chooses the steps that rule out most: those around each arrival."""
    groups = [np.arange(len(self.frame))]
    if self.won is not None:
      edges = np.flatnonzero(np.diff(self.won))
      groups += [edges, edges + 1, np.flatnonzero(self.won)]
    return np.unique(
      np.concatenate([rows[:: len(rows) // _PROBES + 1] for rows in groups])
    )

  def _may(self, rows: np.ndarray, apart: np.ndarray) -> np.ndarray:
    """Says which columns of distances [len(rows), C] may explain the rows."""
    result = np.zeros(apart.shape[1], bool)
    if self.paid is not None and self.dense:
      result |= ~payments.unequal(-apart, self.paid[rows, None]).any(axis=0)
    if self.won is not None and self.informative:
      won = self.won[rows]
      result |= apart[won].max(axis=0) < apart[~won].min(axis=0)
    return result

  def fitted(
    self,
    options: Iterable[layouts.Layout],
    dims: distances.Dims,
    pays: tuple[float, float] | None,
  ) -> list[Setup]:
    """Returns the layouts for which a reward can be fitted, with the reward."""
    found: dict[bytes, Setup] = {}
    for layout in options:
      goals = self._goals(layout)
      fit = self._fit(layout, *goals, dims, pays)
      if fit is not None:
        # Two places that always hold the same goals give the same copies.
        key = b''.join(x.tobytes() for x in nest.flatten(goals))
        found.setdefault(key, fit)
      if len(found) >= _ENOUGH:
        break
    return list(found.values())

  def _goals(self, layout: layouts.Layout) -> tuple[nest.Nest, nest.Nest]:
    source = source_lib.EpisodeSource(self.episodes, layout)
    return source.achieved(self.frame + 1), source.desired(self.frame)

  def _fit(
    self,
    layout: layouts.Layout,
    achieved: nest.Nest,
    desired: nest.Nest,
    dims: distances.Dims,
    pays: tuple[float, float] | None,
  ) -> Setup | None:
    """Returns the reward for a distance that explains every step, if any."""
    # A goal of several arrays is reached when its farthest part is.
    parts = zip(values.parts(achieved), values.parts(desired), strict=True)
    apart = np.max([distances.measure(*x, dims, 0)[0] for x in parts], axis=0)
    dense = False
    if self.paid is not None and self.dense:
      whole = distances.measure(achieved, desired, dims, 0)[0]
      dense = not payments.unequal(-whole, self.paid).any()
    won = self.won
    if dense and won is None:  # Then only a termination can mark a success.
      won = self.episodes.discount[self.frame] == 0
    fit = None if won is None else payments.tolerance(apart, won)
    if dense and (fit or won is None or not won.any()):
      reward = rewards.DistanceReward(dims, fit[0] if fit else None)
      return Setup(layout, reward, tolerance_range=fit[1:] if fit else None)
    if fit is None or won is None:
      return None
    if pays is None and self.paid is not None and np.ptp(self.paid):
      pays = float(f'{self.paid.max():.7g}'), float(f'{self.paid.min():.7g}')
    sparse = rewards.SparseReward(fit[0], dims, *pays or ())
    return Setup(layout, sparse, tolerance_range=fit[1:])

  def matching(self, reward: rewards.Reward) -> list[Setup]:
    """Returns the layouts under which the user's reward may be right."""
    options: Iterable[layouts.Layout] = self.places()
    if not isinstance(self.episodes.observation, np.ndarray):
      options = list(options)
      if len(options) == 1:  # The audit judges the reward.
        return [Setup(options[0], reward)]
    fitted = self.fitted(options, getattr(reward, 'dims', None), None)
    found = [Setup(setup.layout, reward) for setup in fitted]
    same = [x for x in found if (self.successes(x) == self.won).all()]
    return same or found

  def successes(self, setup: Setup) -> np.ndarray:
    """Says which steps are successes under a set-up."""
    source = source_lib.EpisodeSource(self.episodes, setup.layout)
    steps = Steps(source, self.frame)
    return rewards.score(setup.reward, steps, np.dtype(float))[1]

  def why_not(
    self,
    found: Sequence[Setup],
    layout: layouts.Layout | None,
    reward: rewards.Reward | None,
  ) -> str:
    """Words why there is not exactly one set-up."""
    choose = errors.option(
      "Pass the right one's `layout` (goal_size, achieved_start and "
      'desired_start are the arguments of ConcatLayout), or use '
      'Hindsight.from_env.',
      'Pass the flags of the right one, or --env=ID.',
    )
    if found:
      count = f'{len(found)}{" or more" * (len(found) >= _ENOUGH)}'
      return (
        f'{count} set-ups fit these episodes, and nothing in them tells which '
        f'is right:{_listed([flags.of(setup) for setup in found])}\n{choose}'
      )
    missing = [errors.option('`layout`', '--goal_size')] * (
      layout is None and isinstance(self.episodes.observation, np.ndarray)
    ) + [errors.option('`reward`', '--tolerance')] * (reward is None)
    remedy = (
      f'Pass {" and ".join(missing or [errors.option("`layout`", "the keys")])}'
      + errors.option(', or use Hindsight.from_env.', ', or --env=ID.')
    )
    likely = [layout] if layout else list(self.places(by_outcome=False))
    if not likely:
      return (
        'No part of the observation stays the same within an episode and has a '
        f'counterpart that moves, as a goal does. {remedy} If the observation '
        'holds no goal, add one with '
        + errors.option('AddGoal.', '--achieved_from.')
      )
    options = [flags.of_layout(x) or ['(the usual keys)'] for x in likely]
    where = '' if layout else f' The layout may be:{_listed(options)}\n'
    return f'{self._lack()}{where or " "}{remedy}'

  def _lack(self) -> str:
    if self.informative or self.dense:
      marks = 'rewards' if self.paid is not None else 'success flags'
      return (
        'No distance between an achieved and a desired goal explains the '
        f'stored {marks}. The task may count only some entries of the goal, '
        'or pay for other things too.'
      )
    if self.won is None and self.paid is None:
      return (
        'These episodes have neither rewards nor success flags, so nothing '
        'shows when a goal is reached.'
      )
    every = self.won is not None and self.won.all()
    return (
      f'{"Every step" if every else "No episode"} has succeeded, as far as the '
      'data shows, so the tolerance is unknown.'
    )


def _listed(options: Sequence[Sequence[str]]) -> str:
  lines = [' '.join(option) for option in options[:_LISTED]]
  if more := len(options[_LISTED:]):
    lines.append(f'and {more} more')
  return ''.join(f'\n  {line}' for line in lines)
