"""The discriminator of GAIL (Ho and Ermon 2016), as a reward."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import steps as steps_lib
from relabel.learned import fitting, models, pools, reward

__all__ = ['Discriminator']

# The inputs are scaled by this many steps of each class.
_SCALING_STEPS = 1024
# The steps of one class: of episodes, or drawn from a buffer.
_Class = steps_lib.Steps | pools.Pool


class Discriminator(reward.LearnedReward):
  """Rewards the steps that look like an expert's. No step is a success.

  It sees the observation of frame t + 1; or with `use_action`, the observation
  and the action of frame t.

  Args:
    use_action: Whether it sees the action.
    use_time: Whether it sees t, the step's index in its episode.
    output: The reward: 'softplus', which is the paper's -log(1 - probability of
      "expert"), 'logit' or 'probability'.
    network: A Keras model from a dictionary of inputs to logits [N]. They are
      named `observation` (or `observation/KEY`), `action` and `time`.
    batch_size: The steps of each class in an update.
    learning_rate: Adam's.
    seed: Fixes the first weights, the held-out episodes and the batches.
  """

  kind = 'discriminator'
  _input_settings = ('use_action', 'use_time')

  def __init__(
    self,
    *,
    use_action: bool = False,
    use_time: bool = False,
    output: str = 'softplus',
    network: Any = None,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    seed: int | None = None,
  ) -> None:
    super().__init__(
      output=output,
      threshold=None,
      network=network,
      learning_rate=learning_rate,
      seed=seed,
    )
    self._use_action, self._use_time = bool(use_action), bool(use_time)
    self._batch_size = errors.whole_number('batch_size', batch_size)

  def fit(
    self,
    episodes: Episodes,
    expert: Episodes,
    *,
    steps: int = 1000,
    held_out: float = 0.1,
    progress: fitting.Progress | None = None,
  ) -> fitting.Metrics:
    """Trains on from the present weights.

    Args:
      episodes: The novice's.
      expert: The demonstrations.
      steps: How many updates.
      held_out: The share of each class's episodes that is not trained on.
      progress: Is called with the share that is done, and the latest loss.

    Returns:
      `loss`, `accuracy` and `auc` on the held-out episodes, if there are any.
    """
    errors.whole_number('steps', steps)
    train, held = zip(
      self._split('expert', expert, held_out),
      self._split('novice', episodes, held_out),
      strict=True,
    )
    for step in range(steps):
      loss = self._learn(train)
      if progress:
        progress((step + 1) / steps, {'loss': loss})
    return fitting.metrics(self.logits(held[0]), self.logits(held[1]))

  def update(self, replay: Any, expert: Episodes, *, steps: int = 1) -> float:
    """Trains on while an agent does, with nothing held out.

    Args:
      replay: The novice's uniform buffer or `HindsightReplayBuffer`, of which
        only the drawn steps are read, as they are stored; or `Episodes`.
      expert: The demonstrations.
      steps: How many updates.

    Returns:
      The loss of the last.
    """
    errors.whole_number('steps', steps)
    live = not isinstance(replay, Episodes)
    if live and self._use_time:
      raise errors.InputError(
        'Steps drawn from a buffer have no time index. Pass Episodes, as from '
        f'read_episodes(buffer), or {errors.option("use_time=False")}.'
      )
    positives, _ = self._split('expert', expert, 0)
    novices: Iterable[_Class]
    if live:
      scaling = 0 if self._shapes else _SCALING_STEPS
      novices = pools.for_updates(
        replay, steps, self._batch_size, scaling, self._random
      )
    else:
      novices = [self._split('novice', replay, 0)[0]] * steps
    for negatives in novices:
      loss = self._learn((positives, negatives))
    return loss

  def _learn(self, classes: Sequence[_Class]) -> float:
    """Takes one update on the expert's steps and the novice's."""
    if not self._shapes:
      self._build(self._batch(classes, _SCALING_STEPS))
    labels = np.repeat(np.array([1, 0], np.float32), self._batch_size)
    return self._train(self._batch(classes, self._batch_size), labels)

  def _split(
    self, name: str, episodes: Episodes, share: float
  ) -> tuple[steps_lib.Steps, steps_lib.Steps]:
    # An episode without its head doesn't say what time it is.
    if self._use_time and isinstance(episodes, Episodes):
      headless = episodes.facts['headless']
      if len(episodes) and headless.all():
        raise errors.InputError(
          f'All the {name} episodes lack their first steps, so their time '
          'index is unknown. Pass whole episodes, or '
          f'{errors.option("use_time=False")}.'
        )
      episodes = episodes[~headless] if headless.any() else episodes
    return split_steps(name, episodes, share, self._random)

  def _batch(self, classes: Sequence[_Class], count: int) -> models.Inputs:
    """Returns `count` random steps of each class in turn."""
    return join([self._draw(steps, count) for steps in classes])

  def _draw(self, steps: _Class, count: int) -> models.Inputs:
    if isinstance(steps, steps_lib.Steps):
      rows = self._random.integers(len(steps), size=count)
      return self._inputs(steps_lib.select(steps, rows))
    before, action, after = steps.draw(count, self._random).gather()
    if self._use_action:
      return _named({'observation': before, 'action': action})
    return _named({'observation': after})

  def _inputs(self, steps: steps_lib.Steps) -> models.Inputs:
    parts = {'observation': steps.observation(0 if self._use_action else 1)}
    if self._use_action:
      parts['action'] = steps.action
    if self._use_time:
      parts['time'] = steps.time
    return _named(parts)

  def _settings(self) -> dict[str, Any]:
    return {
      'use_action': self._use_action,
      'use_time': self._use_time,
      'output': self._output,
      'batch_size': self._batch_size,
    }


def _named(parts: dict[str, nest.Nest]) -> models.Inputs:
  return {
    name: rows[:, None] if rows.ndim == 1 else rows
    for name, rows in nest.named(parts).items()
  }


def split_steps(
  name: str, episodes: Episodes, share: float, random: np.random.Generator
) -> tuple[steps_lib.Steps, steps_lib.Steps]:
  """Returns the real steps to train on, and those of held-out episodes."""
  if not isinstance(episodes, Episodes):
    raise errors.InputError(
      f'The {name} episodes must be Episodes, not a {type(episodes).__name__}. '
      'Get them from `load`, `read_episodes` or `collect`.'
    )
  usable = episodes.lengths - episodes.facts['filler'] > 1
  if not usable.any():
    raise errors.InputError(
      f'The {name} episodes hold no step with a real next observation. Pass '
      'at least one whole episode.'
    )
  train, held = fitting.split(
    episodes if usable.all() else episodes[usable], share, random
  )
  return reward.steps_of(train), reward.steps_of(held)


def join(parts: Sequence[models.Inputs]) -> models.Inputs:
  """Joins inputs of the expert and the novice, end to end."""
  return models.join(parts, "The expert's episodes differ from the others")
