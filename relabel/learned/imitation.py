"""The discriminator of GAIL (Ho and Ermon 2016), as a reward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors, nest
from relabel.episodes.episodes import Episodes
from relabel.goals import steps as steps_lib
from relabel.learned import fitting, models, reward

__all__ = ['Discriminator']

# The inputs are scaled by this many steps of each class.
_SCALING_STEPS = 1024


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
    learning_rate: Adam's.
    seed: Fixes the first weights, the held-out episodes and the batches.
  """

  kind = 'discriminator'

  def __init__(
    self,
    *,
    use_action: bool = False,
    use_time: bool = False,
    output: str = 'softplus',
    network: Any = None,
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

  def fit(
    self,
    episodes: Episodes,
    expert: Episodes,
    *,
    steps: int = 1000,
    batch_size: int = 128,
    held_out: float = 0.1,
    progress: fitting.Progress | None = None,
  ) -> fitting.Metrics:
    """Trains on from the present weights.

    Args:
      episodes: The novice's.
      expert: The demonstrations.
      steps: How many updates.
      batch_size: The steps of each class in an update.
      held_out: The share of each class's episodes that is not trained on.
      progress: Is called with the share that is done, and the latest loss.

    Returns:
      `loss`, `accuracy` and `auc` on the held-out episodes, if there are any.
    """
    errors.whole_number('steps', steps)
    errors.whole_number('batch_size', batch_size)
    train, held = zip(
      self._split('expert', expert, held_out),
      self._split('novice', episodes, held_out),
      strict=True,
    )
    if not self._shapes:
      self._build(self._batch(train, _SCALING_STEPS))
    labels = np.repeat(np.array([1, 0], np.float32), batch_size)
    for step in range(steps):
      loss = self._train(self._batch(train, batch_size), labels)
      if progress:
        progress((step + 1) / steps, {'loss': loss})
    return fitting.metrics(self.logits(held[0]), self.logits(held[1]))

  def _split(
    self, name: str, episodes: Episodes, share: float
  ) -> tuple[steps_lib.Steps, steps_lib.Steps]:
    # An episode without its head doesn't say what time it is.
    if self._use_time and isinstance(episodes, Episodes):
      headless = episodes.facts['headless']
      if len(episodes) and headless.all():
        raise errors.InputError(
          f'All the {name} episodes lack their first steps, so their time '
          'index is unknown. Pass whole episodes, or use_time=False.'
        )
      episodes = episodes[~headless] if headless.any() else episodes
    return split_steps(name, episodes, share, self._random)

  def _batch(
    self, classes: Sequence[steps_lib.Steps], count: int
  ) -> models.Inputs:
    """Returns `count` random steps of each class in turn."""
    return join(
      [
        self._inputs(
          steps_lib.select(steps, self._random.integers(len(steps), size=count))
        )
        for steps in classes
      ]
    )

  def _inputs(self, steps: steps_lib.Steps) -> models.Inputs:
    parts = {'observation': steps.observation(0 if self._use_action else 1)}
    if self._use_action:
      parts['action'] = steps.action
    if self._use_time:
      parts['time'] = steps.time
    return {
      name: rows[:, None] if rows.ndim == 1 else rows
      for name, rows in nest.named(parts).items()
    }

  def _settings(self) -> dict[str, Any]:
    return {
      'use_action': self._use_action,
      'use_time': self._use_time,
      'output': self._output,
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
