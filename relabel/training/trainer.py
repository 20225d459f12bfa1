"""The training loop: collect, relabel, update, evaluate."""

import concurrent.futures
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.policies import greedy_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.utils import common

from relabel import envs
from relabel.episodes import errors, nest
from relabel.episodes.episodes import UNSCORED, Episodes
from relabel.formats import files
from relabel.goals import strategies
from relabel.offline import datasets
from relabel.replay import hindsight_buffer, observers, specs
from relabel.sampling import movement
from relabel.training import acting, agents, curves, ddpg, evaluation, tasks
from relabel.training import settings as settings_lib
from relabel.transforms import hindsight, rescore, runner

# The uses of the seed.
_SCALING, _COLLECTION, _EVALUATION, _RELABELING, _SAMPLING, _WEIGHTS = range(6)
_EXPLORATION = 6
# Evaluation runs this many environments for each that collects.
_EVAL_ENVS = 8


class Trainer:
  """Trains an agent on a task. It seeds TensorFlow and `random` globally.

  With `settings.overlap`, a TensorFlow that has not started yet is set to run
  each op on one thread, which leaves a core to the environments.

  Attributes:
    agent: The TF-Agents agent.
    algorithm: 'DQN', 'SAC' or 'DDPG'.
    observer: Stores what is collected, and any relabeled copies.
    steps: A variable with the environment steps so far.
    loss: A variable with the loss of the latest update.
  """

  def __init__(self, task: tasks.Task, settings: settings_lib.Settings) -> None:
    if task.refusal and settings.relabel != 'none':
      raise errors.InputError(task.refusal)
    if settings.overlap:
      with contextlib.suppress(RuntimeError):  # TensorFlow has started.
        tf.config.threading.set_intra_op_parallelism_threads(1)
    self._task = task
    self._settings = settings
    self.steps = common.create_variable('steps')
    self.loss = common.create_variable('loss', dtype=tf.float32)
    with task.make_env(seed=self._seed(_SCALING)) as env:
      self.algorithm = agents.choose(env.action_spec(), settings)
      self._inputs = envs.GoalInputs(env.observation_spec())
      self._running = settings.scale_inputs and self.algorithm == 'DDPG'
      if settings.scale_inputs:
        self._inputs = envs.GoalInputs.from_env(
          env,
          layout=task.layout,
          seed=self._seed(_SCALING),
          running=self._running,
          difference=self._running and task.layout is not None,
        )
      tf.keras.utils.set_random_seed(self._seed(_WEIGHTS))
      self.agent = agents.build(env, self._inputs, settings)
    spec = self.agent.collect_data_spec
    transform: Any = copy.copy(task.transform)
    if settings.relabel == 'samples' and (share := settings.desired_share):
      transform.strategy = strategies.Mixture(
        {transform.strategy: 1 - share, strategies.AnyDesired(): share}
      )
    if settings.relabel == 'samples':
      moves = movement.Movement(transform.layout) if settings.movement else None
      self._buffer = hindsight_buffer.HindsightReplayBuffer(
        spec,
        batch_size=1,
        max_length=settings.capacity,
        hindsight=transform,
        gamma=settings.gamma,
        seed=self._seed(_SAMPLING),
        priority_fn=moves,
      )
      if settings.demonstrations:
        shown = _demonstrations(settings.demonstrations, spec, transform)
        self._buffer.add_demonstrations(shown)
    elif settings.demonstrations:
      raise errors.InputError(
        f'{errors.option("demonstrations")} needs '
        f'{errors.option("relabel=samples")}.'
      )
    else:
      self._buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(
        spec, batch_size=1, max_length=settings.capacity
      )
    self.observer = observers.RelabelObserver(
      self._buffer,
      transform if settings.relabel == 'copies' else None,
      seed=self._seed(_RELABELING),
    )

  def state(self) -> dict[str, Any]:
    """Returns what a checkpoint must hold, by name."""
    return {
      'agent': self.agent,
      'buffer': self._buffer,
      'observer': self.observer,
      'steps': self.steps,
    }

  def run(self) -> Iterator[curves.Point]:
    """Trains on from `steps`, and yields each evaluation; the last ends it.

    No update is under way at a yield, so the agent can be used or saved there.
    """
    settings = self._settings
    collectors = self._envs(_COLLECTION, settings.num_envs)
    count = min(settings.eval_episodes, _EVAL_ENVS * settings.num_envs)
    eval_envs = self._envs(_EVALUATION, count)
    policy, greedy = self._policies(collectors[0])
    draw_round = self._updater()
    steps, warm = int(self.steps.numpy()), settings.initial_steps
    thread = concurrent.futures.ThreadPoolExecutor(1)
    updates: list[concurrent.futures.Future[Any]] = []

    def finish_updates() -> None:
      while updates:
        updates.pop().result()

    try:
      now = acting.stack([env.reset() for env in collectors])
      while steps < settings.steps:
        every = settings.eval_every
        due = min((steps // every + 1) * every, settings.steps)
        while steps < due:
          policy.epsilon = settings.epsilon if steps >= warm else 1
          if not settings.overlap:
            policy.refresh()
          now, taken = acting.collect(
            policy, collectors, now, self.observer, settings.collect_steps
          )
          steps += taken
          # The weights are copied and the batches are drawn while the thread
          # rests, so timing can't change a result.
          if settings.overlap:
            finish_updates()
            policy.refresh()
          if steps >= warm and self._buffer.num_frames() > 0:
            if settings.overlap:
              updates.append(thread.submit(draw_round()))
            else:
              draw_round()()
        finish_updates()
        self.steps.assign(steps)
        greedy.refresh()
        means = evaluation.evaluate(greedy, eval_envs, settings.eval_episodes)
        yield curves.Point(steps, *means)
    finally:
      thread.shutdown()
      for each in (*collectors, *eval_envs):
        each.close()

  def _policies(self, env: Any) -> tuple[Any, Any]:
    """Returns the policy that collects, and the one that is evaluated."""
    agent, settings = self.agent, self._settings
    if self.algorithm == 'DDPG':
      seed = self._seed(_EXPLORATION)
      return ddpg.Explorer(agent, settings.num_envs, seed), ddpg.Actor(agent)
    greedy = acting.GraphPolicy(greedy_policy.GreedyPolicy(agent.policy))
    if not settings.overlap:
      return acting.GraphPolicy(agent.collect_policy), greedy
    twin = agents.build(env, self._inputs, settings)
    policy = acting.GraphPolicy(twin.collect_policy, agent.collect_policy)
    policy.refresh()
    return policy, greedy

  def _updater(self) -> Callable[[], Callable[[], object]]:
    """Returns a function that draws a round's batches and gives its updates."""
    settings = self._settings
    # A hindsight buffer has its own random state, which a checkpoint holds.
    seed = None if settings.relabel == 'samples' else self._seed(_SAMPLING)
    # The buffer stands still during a round, so one draw serves all of it.
    rounds = iter(
      datasets.as_dataset(
        self._buffer,
        settings.updates * settings.batch_size,
        settings.n_step + 1,
        gamma=settings.gamma,
        seed=seed,
      )
    )

    def train(windows: Any) -> None:
      if self._running:  # A tenth of a round's rows tells enough.
        self._inputs.update(nest.map(lambda x: x[::10], windows.observation))

      def update(done: tf.Tensor) -> tuple[tf.Tensor]:
        rows = done * settings.batch_size + tf.range(settings.batch_size)
        batch = tf.nest.map_structure(lambda x: tf.gather(x, rows), windows)
        self.loss.assign(self.agent.train(batch).loss)
        return (done + 1,)

      tf.while_loop(
        lambda done: done < settings.updates,
        update,
        (0,),
        parallel_iterations=1,
      )

    # XLA is faster, but ignores the seeds of the draws in SAC's losses.
    graph = common.function(train, jit_compile=self.algorithm == 'DQN')
    # DDPG's many small ops take a sixth less time when nothing schedules them.
    executor = 'SINGLE_THREADED_EXECUTOR' if self.algorithm == 'DDPG' else None

    def call(traced: Any, windows: Any) -> None:
      with tf.experimental.function_executor_type(executor):
        traced(windows)

    def draw_round() -> Callable[[], object]:
      windows = next(rounds)[0]
      # Tracing uses global random state, so it stays in the caller's thread.
      with tf.experimental.function_executor_type(executor):
        traced = graph.get_concrete_function(windows)
      return functools.partial(call, traced, windows)

    return draw_round

  def _envs(self, use: int, count: int) -> list[Any]:
    make = self._task.make_env
    return [make(seed=self._seed(use, index)) for index in range(count)]

  def _seed(self, use: int, index: int = 0) -> int:
    """Depends on the steps too, so that a resumed run meets new episodes."""
    key = [self._settings.seed, use, index, int(self.steps.numpy())]
    return int(np.random.default_rng(key).integers(2**31))


def _demonstrations(
  path: str, spec: Any, transform: hindsight.Hindsight
) -> Episodes:
  """Loads episodes in the task's dtypes, and scores them if nobody has."""
  episodes, like = files.load(path), specs.empty_frames(spec)
  columns, wanted = nest.named(episodes.frames), nest.named(like)
  for name, x in columns.items():
    if name in wanted and x.dtype.kind == wanted[name].dtype.kind:
      columns[name] = x = x.astype(wanted[name].dtype, copy=False)
    if x.dtype.kind == 'f' and not np.isfinite(x).all():
      raise errors.InputError(
        f'{path} has NaN or infinity in {name}. Mend or drop those episodes.'
      )
  if problem := nest.differences(*map(nest.row_types, (columns, wanted))):
    raise errors.InputError(
      f"{path} doesn't fit: {problem} in the task. Pass episodes that were "
      'recorded in this task.'
    )
  frames = nest.pack(like, [columns[name] for name in wanted])
  episodes = episodes.replace(**frames._asdict())
  if not np.any(episodes.facts.get(UNSCORED, False)):
    return episodes
  # Where a step costs -1, its zeros would pass for successes.
  scorer = rescore.Rescore(transform.reward, layout=transform.layout)
  return runner.apply(scorer, episodes)
