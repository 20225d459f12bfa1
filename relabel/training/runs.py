"""Opens a run's folder, and measures or films the policy in it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import trajectory

from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.formats import guards
from relabel.training import acting, evaluation, films, folder, policies, tasks
from relabel.training import settings as settings_lib
from relabel.training import trainer as trainer_lib

_SIDE_BY_SIDE = 8
# A film's pictures are held in memory.
_LONGEST_FILM = 500


class Score(NamedTuple):
  """The share of episodes that end in success, and their mean return."""

  success: float
  episode_return: float
  episodes: Episodes | None


class Run:
  """A run's best policy, or its checkpoint's if it has saved none.

  The networks are built from the record, and only weights are read into them.

  Args:
    path: The run's folder.
    task: The run's task, or several tasks with the run's among them. It is
      needed if the record names code, and is the caller's consent to run that
      code. Any path to the recorded file will do.
    code_folder: Where the task's file or module is looked for first.

  Attributes:
    name: That of the task.
    matches: The values in `task` that name the task of this run.
    curve: The evaluations during training.
    steps: The steps of training behind the policy.
  """

  def __init__(
    self, path: str, task: str | Sequence[str] = (), code_folder: str = '.'
  ) -> None:
    record, self.curve = folder.read(path)
    self.name = record['task']
    given = [task] if isinstance(task, str) else task
    source, self.matches = _source(path, record, given, code_folder)
    self._record = {'source': source}
    self._task = tasks.from_record(self._record)
    try:
      stored = record['settings']
      stored = stored | {'hidden': tuple(stored['hidden'])}
      settings = settings_lib.Settings(**stored)
    except TypeError as error:
      raise errors.InputError(
        f"The settings of {path} can't be read ({error}). Pass a folder that "
        'relabel-train wrote.'
      ) from None
    # The replay buffer is not needed.
    settings = dataclasses.replace(
      settings, relabel='none', demonstrations='', capacity=2
    )
    trainer = trainer_lib.Trainer(self._task, settings)
    greedy = policies.Greedy(trainer.agent)
    if best := policies.evaluation(path, settings.eval_episodes):
      policies.restore(greedy, path)
      self.steps = best.steps
    else:
      self.steps = _restore_checkpoint(trainer, path)
    self._policy = acting.GraphPolicy(greedy)

  def score(self, episodes: int, seed: int, keep: bool = False) -> Score:
    """Runs episodes that `seed` fixes, and with `keep` returns them too."""
    kept: list[Episodes] = []
    with contextlib.ExitStack() as stack:
      envs = [
        stack.enter_context(self._task.make_env(seed=_seed(seed, index)))
        for index in range(min(episodes, _SIDE_BY_SIDE))
      ]
      if keep:
        envs = [_Watched(env, _recorder(kept)) for env in envs]
      means = evaluation.evaluate(self._policy, envs, episodes)
    if not keep:
      return Score(*means, None)
    joined, ids = Episodes.concatenate(kept), np.arange(episodes)
    facts = {**joined.facts, 'id': ids, 'source_id': ids}
    return Score(*means, Episodes(joined.frames, joined.lengths, facts=facts))

  def film(self, path: str, episodes: int, seed: int, overwrite: bool) -> None:
    """Films episodes in a row, whether they succeed or not."""
    task = tasks.from_record(self._record, probe=False, render_mode='rgb_array')
    pictures: list[np.ndarray] = []
    try:
      env = task.make_env(seed=_seed(seed, 0))
    except Exception as error:  # The same call works without `render_mode`.
      raise films.cannot_render(error) from error

    def shoot(*_: Any) -> None:
      if len(pictures) < _LONGEST_FILM:
        pictures.append(films.picture(env))

    evaluation.evaluate(self._policy, [_Watched(env, shoot)], episodes)
    rate = films.rate(env)
    env.close()  # Not after a failure, since a broken renderer fails to close.
    films.write(pictures, path, rate, overwrite)


def find(path: str) -> list[str]:
  """Returns a run's folder itself, or the runs in a folder of seeds."""
  if folder.has_record(path):
    return [path]
  if os.path.isdir(path) and (seeds := folder.seed_folders(path)):
    return seeds
  raise errors.InputError(
    f'{path} holds no run. Pass the --output of relabel-train.'
  )


class _Watched:
  """Shows each action (None at a reset) and time step to a function."""

  def __init__(self, env: Any, watch: Callable[[Any, Any], None]) -> None:
    self._env, self._watch = env, watch

  def __getattr__(self, name: str) -> Any:
    return getattr(self._env, name)

  def reset(self) -> Any:
    now = self._env.reset()
    self._watch(None, now)
    return now

  def step(self, action: Any) -> Any:
    now = self._env.step(action)
    self._watch(action, now)
    return now


def _recorder(kept: list[Episodes]) -> Callable[[Any, Any], None]:
  """Returns a watcher of one environment that appends its ended episodes."""
  frames: list[Any] = []
  before: Any = None

  def watch(action: Any, now: Any) -> None:
    nonlocal before
    now = tf.nest.map_structure(np.array, now)  # Its arrays may be reused.
    if action is not None:
      frames.append(
        trajectory.Trajectory(
          step_type=before.step_type,
          observation=before.observation,
          action=action,
          policy_info=(),
          next_step_type=now.step_type,
          reward=now.reward,
          discount=now.discount,
        )
      )
      if now.is_last():
        kept.append(Episodes.from_trajectory(frames, last_step=now))
        frames.clear()
    before = now

  return watch


def _source(
  path: str, record: dict[str, Any], given: Sequence[str], code_folder: str
) -> tuple[dict[str, Any], list[str]]:
  """Returns the record's task, if it names no code or the caller names it.

  The second result holds the names in `given` that mean that task.
  """
  # Without probing, no environment is made and nothing is imported.
  source = dict(tasks.from_record(record, probe=False).source)
  name, arguments = source['task'], source.get('env_kwargs')
  was_in = source.pop('folder', None)
  # The recorded file comes first, and then a copy under the recorded name.
  matches = [
    task
    for root in (str(was_in or code_folder), code_folder)
    for task in given
    if _resolved(task, code_folder) == _resolved(name, root)
  ]
  # An environment may take the name of a class as an argument.
  if not matches and (':' in name or arguments):
    raise errors.InputError(
      f'The run in {path} was trained on {name}'
      + (f' with the arguments {arguments}' if arguments else '')
      + (f', not {" or ".join(given)}' if given else '')
      + '. That can name any code, so it is not run unless you ask. If you '
      f'trust it, pass {errors.option(f"task={name}")}'
      + (
        f' in the folder that has that code; it was in {was_in}.'
        if was_in
        else '.'
      )
    )
  if ':' in name:
    source.update(task=matches[0], folder=code_folder)
  return source, matches


def _resolved(task: str, root: str) -> str:
  """Spells `file.py:Name` in one way for all paths that lead to the file."""
  where, _, what = task.rpartition(':')
  if not where.endswith('.py'):
    return task
  path = os.path.join(root, os.path.expanduser(where))
  return f'{os.path.realpath(path)}:{what}'


def _restore_checkpoint(trainer: trainer_lib.Trainer, run: str) -> int:
  """Reads the agent's weights, and returns the steps behind them."""
  path = os.path.join(run, 'checkpoint')
  state = tf.train.Checkpoint(agent=trainer.agent, steps=trainer.steps)
  try:
    with guards.no_pattern(path) as alias:
      if latest := tf.train.latest_checkpoint(alias):
        state.read(latest).expect_partial().assert_nontrivial_match()
        return int(trainer.steps.numpy())
  except (tf.errors.OpError, ValueError, AssertionError, IndexError) as error:
    raise errors.InputError(
      f"The checkpoint in {path} can't be read ({error!s:.200}). Train again."
    ) from None
  raise errors.InputError(
    f'The run in {run} has no policy or checkpoint yet. Let it train to its '
    'first evaluation.'
  )


def _seed(seed: int, index: int) -> int:
  """Differs from the trainer's seeds, whose episodes chose the best policy."""
  return int(np.random.default_rng([seed, 2**31, index]).integers(2**31))
