"""The best policy of a run, as a SavedModel that loads without relabel."""

import contextlib
import functools
import json
import math
import os
import shutil
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging
from tf_agents.policies import greedy_policy, policy_saver, tf_policy
from tf_agents.trajectories import policy_step, time_step

from relabel.episodes import errors
from relabel.formats import guards
from relabel.training import curves

FOLDER = 'policy'
# The evaluation that chose the policy. It is replaced with the weights.
_EVALUATION = 'evaluation.json'
# The names of the next and the previous policy during a replacement.
_NEW, _OLD = '.policy-new', '.policy-old'


class Evaluation(NamedTuple):
  """A point of the learning curve, and the number of episodes behind it."""

  steps: int
  success: float
  episode_return: float
  episodes: int


class Greedy(tf_policy.TFPolicy):
  """An agent's greedy actions, with nothing but TensorFlow's own types.

  It has no distribution, because a SavedModel that returns one loads only after
  TF-Agents is imported. Of the networks it shows only the variables, because
  saving Keras layers traces each of them again.
  """

  def __init__(self, agent: Any) -> None:
    super().__init__(agent.time_step_spec, agent.action_spec)
    policy = greedy_policy.GreedyPolicy(agent.policy)
    self._choose = lambda now: policy.action(now).action
    self._weights = list(agent.policy.variables())

  def act(self, observation: Any) -> Any:
    """Returns the actions for a batch of observations."""
    count = tf.shape(tf.nest.flatten(observation)[0])[:1]
    first = tf.fill(count, time_step.StepType.FIRST)
    return self._choose(
      time_step.TimeStep(first, tf.zeros(count), tf.ones(count), observation)
    )

  def _variables(self) -> list[tf.Variable]:
    return list(self._weights)

  def _action(self, time_step: Any, policy_state: Any, seed: Any = None) -> Any:
    return policy_step.PolicyStep(self._choose(time_step), policy_state)

  def _distribution(self, time_step: Any, policy_state: Any) -> Any:
    raise NotImplementedError('A greedy policy has no distribution.')


class Keeper:
  """Keeps the best policy so far in a run's folder, across resumed runs.

  Args:
    agent: Its policy is saved.
    run: The run's folder.
    episodes: As for `evaluation`.

  Attributes:
    best: The evaluation of the policy in the folder, or None if there is none.
  """

  def __init__(self, agent: Any, run: str, episodes: int) -> None:
    self._agent = agent
    self._path, self._new, self._old = (
      os.path.join(run, name) for name in (FOLDER, _NEW, _OLD)
    )
    self._settle()
    self.best = evaluation(run, episodes)

  def offer(self, point: curves.Point, episodes: int) -> None:
    """Saves the agent's policy, unless an earlier one was evaluated higher."""
    best, new = self.best, Evaluation(*point, episodes)
    if best and (best == new or _rank(best) > _rank(new)):
      return
    try:
      os.mkdir(self._new)
      with _quietly(), guards.no_pattern(self._new) as alias:
        self._saver.save(alias)
      with open(os.path.join(self._new, _EVALUATION), 'w') as file:
        json.dump(new._asdict(), file)
      with guards.signals_held():
        if os.path.exists(self._path):
          os.rename(self._path, self._old)
        os.rename(self._new, self._path)
      self.best = new
    finally:
      self._settle()

  def move_to(self, folder: str) -> None:
    """Moves the saved policy into another folder, and forgets it."""
    os.rename(self._path, os.path.join(folder, FOLDER))
    self.best = None

  def _settle(self) -> None:
    """Leaves one whole policy, wherever a replacement was cut off."""
    if os.path.exists(self._old) and not os.path.exists(self._path):
      os.rename(self._old, self._path)
    for path in (self._new, self._old):
      shutil.rmtree(path, ignore_errors=True)

  @functools.cached_property
  def _saver(self) -> policy_saver.PolicySaver:
    """Traces the policy, once for all saves."""
    policy = Greedy(self._agent)
    saver = policy_saver.PolicySaver(
      policy, train_step=self._agent.train_step_counter
    )
    # With a signature, the loaded function converts lists and float64 arrays.
    batch = tf.nest.map_structure(
      lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype),
      policy.time_step_spec.observation,
    )
    act = tf.function(policy.act, input_signature=[batch], autograph=False)
    saver.register_concrete_function('act', act)
    return saver


def evaluation(run: str, episodes: int) -> Evaluation | None:
  """Returns the evaluation of a run's saved policy, or None without one.

  Args:
    run: The run's folder.
    episodes: Stands in if the evaluation doesn't say how many episodes it had.
  """
  path = os.path.join(run, FOLDER)
  if not os.path.exists(path):
    return None
  try:
    with open(os.path.join(path, _EVALUATION)) as file:
      return Evaluation(**{'episodes': episodes} | json.load(file))
  except (OSError, ValueError, TypeError) as error:
    raise _unreadable(path, error) from None


def restore(policy: Greedy, run: str) -> None:
  """Reads the weights of a run's saved policy. Its graph is never run."""
  path = os.path.join(run, FOLDER)
  weights = tf.train.Checkpoint(model_variables=policy.variables())
  try:
    with guards.no_pattern(path) as alias:
      status = weights.read(os.path.join(alias, 'variables', 'variables'))
      status.expect_partial().assert_existing_objects_matched()
  except (tf.errors.OpError, ValueError, AssertionError, IndexError) as error:
    raise _unreadable(path, error) from None


def interval(success: float, episodes: int) -> tuple[float, float]:
  """Returns Wilson's 95% confidence interval for a share of successes."""
  weight = statistics.NormalDist().inv_cdf(0.975) ** 2 / episodes
  middle = success + weight / 2
  half = math.sqrt(weight * success * (1 - success) + weight**2 / 4)
  low, high = (x / (1 + weight) for x in (middle - half, middle + half))
  return max(0.0, low), min(1.0, high)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
  """Hides the saver's notices about its own names, on which nobody can act."""

  def is_news(record: Any) -> bool:
    known = ('policy.distribution()', 'tf.function parameter name')
    return not any(words in record.getMessage() for words in known)

  logging.get_absl_logger().addFilter(is_news)
  try:
    yield
  finally:
    logging.get_absl_logger().removeFilter(is_news)


def _rank(result: Evaluation) -> tuple[float, float]:
  """Ranks by the success that is assured, which a few episodes keep low."""
  low, _ = interval(result.success, result.episodes)
  return round(low, 9), result.episode_return


def _unreadable(path: str, error: Exception) -> errors.InputError:
  return errors.InputError(
    f"The policy in {path} can't be read ({error!s:.200}). Move it away, and "
    "the run's checkpoint is used in its place."
  )
