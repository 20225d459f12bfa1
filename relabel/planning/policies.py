"""Random shooting and the cross-entropy method, as TF-Agents policies."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.policies import tf_policy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import policy_step
from tf_agents.utils import nest_utils

from relabel.episodes import errors, nest
from relabel.goals import layouts, rewards
from relabel.planning import lifting, rollouts, search, vectors
from relabel.planning import override as override_lib
from relabel.planning import planner as planner_lib
from relabel.planning import simulator as simulator_lib
from relabel.planning.windows import UNKNOWN, Windows
from relabel.transforms import runner

__all__ = ['CrossEntropyMethod', 'RandomShooting']


class Plan(NamedTuple):
  """The best sequences for N states.

  Attributes:
    actions: [N, horizon, ...].
    cost: [N], minus the sum of their predicted rewards.
    observations: [N, horizon, ...], where each action is predicted to lead.
  """

  actions: nest.Nest
  cost: np.ndarray
  observations: nest.Nest


class _Saving(tf.__internal__.tracking.Trackable):
  """Stops `PolicySaver` from writing a graph that calls this process."""

  def __init__(self, callbacks: lifting.Callbacks) -> None:
    self._names = callbacks.names

  def _trackable_children(self, save_type: Any = 'checkpoint', **_: Any) -> Any:
    if save_type == 'savedmodel' and self._names:
      raise errors.InputError(
        "This planner can't be saved, because it calls its "
        f'{" and its ".join(sorted(self._names))} in Python. Save its model, '
        'and make the planner again where you need it.'
        + (
          ' A reward stays in the graph if it uses only TensorFlow ops and '
          'returns tf.convert_to_tensor(rewards).'
        )
        * ('reward' in self._names)
      )
    return {}


class PlanningPolicy(tf_policy.TFPolicy):
  """Plans ahead in each step, and takes the plan's first action.

  Its state holds the model's history, the steps since the episode began, and,
  as `state['latent']`, the latent that it last planned with.
  `RandomShooting` describes the arguments.
  """

  def __init__(
    self,
    search: search.Search,
    model: Any,
    time_step_spec: Any,
    action_spec: Any,
    *,
    reward: Any,
    layout: layouts.Layout | None,
    goal: Any,
    horizon: int,
    task: int,
    override: override_lib.Controller | None,
    seed: int | None,
  ) -> None:
    if not hasattr(time_step_spec, 'observation'):
      raise errors.InputError(
        'Pass the model, then env.time_step_spec() and env.action_spec(); the '
        f'second argument is {time_step_spec!r:.80}.'
      )
    if override is not None:
      errors.instance('override', override, '__call__')
    action_spec = tensor_spec.from_spec(action_spec)
    planner = planner_lib.Planner(
      model,
      time_step_spec.observation,
      action_spec,
      search,
      rewards.DistanceReward() if reward is None else reward,
      layout,
      goal,
      horizon,
    )
    simulator = planner.simulator
    known = errors.whole_number('task', task, UNKNOWN) != UNKNOWN
    state = {
      name: tf.TensorSpec(spec.shape[1:], name=name)
      for name, spec in simulator.specs._asdict().items()
    }
    size = len(planner.low)
    state['action'] = tf.TensorSpec((size,))
    state['guess'] = tf.TensorSpec((planner.horizon, size))
    state['time'] = tf.TensorSpec((), tf.int32)
    if simulator.grid and not known:
      points = len(simulator.grid.points)
      state['evidence'] = tf.TensorSpec((simulator.recent, points))
    info = {
      'planned_action': action_spec,
      'overridden': tf.TensorSpec((), tf.int32),
    }
    super().__init__(
      time_step_spec, action_spec, state, info if override else ()
    )
    self._planner, self._override = planner, override
    self._latent = simulator.latent_of(task) if known else None
    self._random = tf.random.Generator.from_seed(runner.resolve_seed(seed))
    # Checkpoints and PolicySaver find variables only among the attributes.
    self._model_variables = [*simulator.variables]
    self._goal_variable = goal if isinstance(goal, tf.Variable) else None
    self._other_variables = planner.variables
    if override:
      planner.callbacks.names.add('override')
    self._saving = _Saving(planner.callbacks)
    self._step = tf.function(self._act, autograph=False, reduce_retracing=True)

  def plan(self, start: Any, goal: Any = None, *, latent: Any = None) -> Plan:
    """Plans for N states at once, in NumPy. No override is asked.

    Args:
      start: `Windows`; or observations [N, ...], which have no history.
      goal: [N, ...] or [N, horizon, ...]. By default the policy's.
      latent: As for `Dynamics.predict`. By default that of the policy's `task`,
        if it has one.
    """
    planner = self._planner
    if latent is None and self._latent:
      latent = self._latent()
    observation, context = planner.simulator.start(start, latent)
    time = np.zeros(len(context.observation))
    solution = planner.solve_arrays(
      context,
      start.time if isinstance(start, Windows) else time,
      self._seed,
      goal,
    )
    changes, _ = planner.simulator.roll(context, solution.actions)
    return Plan(
      planner_lib.to_actions(planner, solution.actions),
      solution.cost,
      simulator_lib.reached(observation, changes),
    )

  def _seed(self) -> tf.Tensor:
    return self._random.make_seeds(1)[:, 0]

  def _maybe_reset_state(self, time_step: Any, policy_state: Any) -> Any:
    """Leaves that to `_act`, within the graph."""
    if isinstance(policy_state, tuple) and not policy_state:
      raise errors.InputError(
        'A planner keeps a history. Pass policy_state: first that of '
        "get_initial_state(batch_size), then the last step's `state`."
      )
    return policy_state

  def _action(
    self, time_step: Any, policy_state: Any, seed: Any = None
  ) -> policy_step.PolicyStep:
    self._planner.check_reward()
    arguments = tf.nest.map_structure(
      tf.convert_to_tensor, (time_step, policy_state)
    )
    if arguments[0].step_type.shape.rank:
      return self._step(*arguments)
    result = self._step(*nest_utils.batch_nested_tensors(arguments))
    return nest_utils.unbatch_nested_tensors(result)

  def _distribution(self, time_step: Any, policy_state: Any) -> Any:
    raise NotImplementedError('A planner gives actions, not a distribution.')

  def _act(self, time_step: Any, state: Any) -> policy_step.PolicyStep:
    planner = self._planner
    state = super()._maybe_reset_state(time_step, state)
    observation = vectors.flatten_tensors(
      time_step.observation, planner.observation
    )
    context, evidence = self._observe(state, observation)
    time = state['time']
    solution = planner.solve(
      context,
      planner.goals(observation, time),
      time,
      state['guess'],
      self._seed(),
    )
    action = solution.actions[:, 0]
    info: Any = ()
    if self._override:
      planned = vectors.unflatten_tensors(action, planner.action, cast=True)
      action, overridden = override_lib.apply(
        self._override, planner, time_step, action
      )
      info = {
        'planned_action': planned,
        'overridden': tf.cast(overridden, tf.int32),
      }
    new = {
      **context._asdict(),
      **evidence,
      'action': action,
      'guess': rollouts.push(solution.scaled, solution.scaled[:, -1]),
      'time': time + 1,
    }
    # A driver's loop needs the shapes to stay as they came.
    new = {key: tf.ensure_shape(new[key], state[key].shape) for key in state}
    action = tf.ensure_shape(action, state['action'].shape)
    actions = vectors.unflatten_tensors(action, planner.action, cast=True)
    return policy_step.PolicyStep(actions, new, info)

  def _observe(
    self, state: Any, observation: tf.Tensor
  ) -> tuple[rollouts.Context, dict[str, tf.Tensor]]:
    """Adds the step that led here, if any, to the history and the evidence."""
    simulator = self._planner.simulator
    before = rollouts.Context(*(state[k] for k in rollouts.Context._fields))
    stepped, action = state['time'] > 0, state['action']
    change = observation - before.observation
    after = rollouts.advance(before, action, change)
    context = nest_utils.where(stepped, after, before)
    latent, evidence = before.latent, {}
    if self._latent:
      latent = tf.broadcast_to(self._latent(), tf.shape(latent))
    elif simulator.grid:
      newest = simulator.evidence(before, action, change)
      recent = rollouts.push(
        state['evidence'], tf.where(stepped[:, None], newest, 0.0)
      )
      latent = simulator.grid.posterior(tf.reduce_sum(recent, axis=1)).mean
      evidence['evidence'] = recent
    return context._replace(observation=observation, latent=latent), evidence


class RandomShooting(PlanningPolicy):
  """Plans by the best of `population` uniformly drawn action sequences.

  Args:
    model: A fitted `Dynamics`, whose later fits the policy follows; or a
      function from tensors of observations and actions to next observations.
    time_step_spec: The environment's.
    action_spec: The environment's: floats with finite bounds.
    population: How many sequences are tried for each state.
    reward: Any reward that `Hindsight` takes; by default `DistanceReward()`. Of
      plans that earn the same, the one nearest to the goal wins. A function
      that uses TensorFlow is traced once. Any other is called back, and the
      planner then can't be saved.
    layout: Where the observation keeps its goals. By default the model's, or
      else a goal classifier's. With none, the whole observation is the achieved
      goal.
    goal: In place of the observation's: an array or `tf.Variable` with one goal
      or one for each step of the horizon; or a function from observations and
      times [B] to either for each row. A goal of several arrays is a nest.
    horizon: The steps of a plan.
    task: A task that the model knows; with -1 the latent is inferred online.
    override: Is called with each observation and its planned action, in NumPy,
      and returns an action to take instead, or None.
    seed: Fixes the draws.
  """

  def __init__(
    self,
    model: Any,
    time_step_spec: Any,
    action_spec: Any,
    *,
    population: int = 50,
    reward: Any = None,
    layout: layouts.Layout | None = None,
    goal: Any = None,
    horizon: int = 5,
    task: int = UNKNOWN,
    override: override_lib.Controller | None = None,
    seed: int | None = None,
  ) -> None:
    super().__init__(
      search.Shooting(population),
      model,
      time_step_spec,
      action_spec,
      reward=reward,
      layout=layout,
      goal=goal,
      horizon=horizon,
      task=task,
      override=override,
      seed=seed,
    )


class CrossEntropyMethod(PlanningPolicy):
  """Plans by refitting a Gaussian to the best sequences that it drew.

  The result is the best sequence of all iterations. Within an episode, the
  Gaussian starts from the rest of the last plan. The arguments not listed here
  are those of `RandomShooting`.

  Args:
    population: How many sequences are tried for each state in an iteration.
    elites: How many of the best the Gaussian is fitted to.
    iterations: How many.
    min_deviation: The floor on its deviation, as a share of half the range of
      each action.
  """

  def __init__(
    self,
    model: Any,
    time_step_spec: Any,
    action_spec: Any,
    *,
    population: int = 50,
    elites: int = 10,
    iterations: int = 3,
    min_deviation: float = 0.1,
    reward: Any = None,
    layout: layouts.Layout | None = None,
    goal: Any = None,
    horizon: int = 5,
    task: int = UNKNOWN,
    override: override_lib.Controller | None = None,
    seed: int | None = None,
  ) -> None:
    super().__init__(
      search.CrossEntropy(population, elites, iterations, min_deviation),
      model,
      time_step_spec,
      action_spec,
      reward=reward,
      layout=layout,
      goal=goal,
      horizon=horizon,
      task=task,
      override=override,
      seed=seed,
    )


def state_at(policy: PlanningPolicy, starts: Windows) -> dict[str, np.ndarray]:
  """Returns the state that the policy would have on reaching stored frames."""
  simulator, table = policy._planner.simulator, starts._table
  simulator.check_table(table)
  state = nest.to_numpy(policy.get_initial_state(len(starts)))
  time = starts.time.astype(np.int32)
  before: np.ndarray = starts._frame - (time > 0)
  context = rollouts.stored(table, before, simulator.history, state['latent'])
  state.update(context._asdict(), time=time)
  state['action'] = table.actions[before].astype(np.float32)
  if 'evidence' in state:
    state['evidence'] = simulator.recent_evidence(table, before)
  return state
