"""Goal classifiers: as an agent's only reward, and on EARL's tabletop data.

  python -m benchmarks.classifiers agent
  RELABEL_DATA=... python -m benchmarks.classifiers earl

The pictures go to docs/images.
"""

import os
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from absl import app, flags
from matplotlib import figure
from tf_agents.policies import py_tf_eager_policy
from tf_agents.utils import common

import relabel
from relabel import envs, learned
from relabel.learned import fitting, reward
from relabel.training import agents, curves, evaluation
from relabel.training import settings as settings_lib

_SEEDS = flags.DEFINE_list('seeds', '0,1,2', 'Each benchmark runs once a seed.')
_IMAGES = flags.DEFINE_string(
  'images',
  os.path.join(os.path.dirname(__file__), '..', 'docs', 'images'),
  'The folder for the pictures.',
)
_EXAMPLES = 80
_DQN = settings_lib.Settings(gamma=0.8, updates=100, batch_size=128)
_EPISODES_A_ROUND = 32
# EARL's goals, and its rule for success.
_LAYOUT = relabel.ConcatLayout(6)
_TOLERANCE, _DIMS = 0.2, 4


def learn(seed: int, rounds: int = 30) -> Iterator[curves.Point]:
  """Trains DQN on `Homing` with a classifier's logit as its only reward."""
  seeds = iter(np.random.default_rng(seed).integers(2**31, size=999).tolist())
  tf.keras.utils.set_random_seed(next(seeds))
  tasks = [envs.Homing(seed=next(seeds)) for _ in range(_EPISODES_A_ROUND)]
  trials = [envs.Homing(seed=next(seeds)) for _ in range(100)]
  examples = _successes(next(seeds))
  classifier = learned.GoalClassifier(seed=next(seeds))
  agent = agents.build(
    tasks[0], envs.GoalInputs(tasks[0].observation_spec()), _DQN
  )
  buffer = relabel.HindsightReplayBuffer(
    agent.collect_data_spec,
    1,
    100_000,
    hindsight=None,
    rescore=relabel.Rescore(classifier),
    seed=next(seeds),
  )
  explore, greedy = [
    py_tf_eager_policy.PyTFEagerPolicy(policy, True, batch_time_steps=False)
    for policy in (agent.collect_policy, agent.policy)
  ]
  train = common.function(
    lambda batch: agent.train(batch).loss, jit_compile=True
  )
  steps = 0
  for done in range(1, rounds + 1):
    new = learned.collect(explore, tasks, _EPISODES_A_ROUND)
    steps += new.num_frames - len(new)
    # The task's own rewards never reach the buffer.
    buffer.add_episodes(new.replace(reward=np.zeros_like(new.reward)))
    classifier.update(buffer, examples, steps=100)
    for _ in range(_DQN.updates):
      train(buffer.sample(_DQN.batch_size)[0])
    if done % 2 == 0:
      means = evaluation.evaluate(greedy, trials, len(trials))
      yield curves.Point(steps, *means)


def _successes(seed: int) -> np.ndarray:
  """Returns the final observations [80, 2] of successful demonstrations."""
  policy = envs.HomingDemonstrator(noise=0.2, seed=seed)
  episodes = learned.collect(policy, envs.Homing(seed=seed), 2 * _EXAMPLES)
  ends = episodes.boundaries[episodes.reward[episodes.boundaries - 1] == 1]
  return episodes.observation[ends[:_EXAMPLES]]


def earl_scores(episodes: relabel.Episodes, seed: int) -> list[np.ndarray]:
  """Fits to 3/4 of the episodes; scores met and unmet goals in the rest.

  Each of N held-out states is paired with two other states of the held-out
  episodes as goals: one that it meets by the task's rule, and one that it
  doesn't, each drawn uniformly. No goal equals its state.
  """
  random = np.random.default_rng(seed)
  train, held = fitting.split(episodes, 0.25, random)
  rule = relabel.SparseReward(_TOLERANCE, range(_DIMS))
  hindsight = relabel.Hindsight(_LAYOUT, rule, relabel.AnyEpisode(32))
  classifier = learned.GoalClassifier(layout=_LAYOUT, seed=seed)
  classifier.fit(relabel.apply(hindsight, train, seed=seed), held_out=0)

  states = _LAYOUT.achieved(held.observation)
  gaps = states[:, None, :_DIMS] - states[None, :, :_DIMS]
  distance = np.linalg.norm(gaps, axis=-1)
  kinds = [(distance > 0) & (distance <= _TOLERANCE), distance > _TOLERANCE]
  usable = kinds[0].any(axis=1) & kinds[1].any(axis=1)
  scores = []
  for kind in kinds:
    goals = states[(random.random(kind.shape) * kind).argmax(axis=1)]
    # A step is judged on its next state, under the goal of its first frame.
    observation = np.concatenate([states, np.roll(goals, -1, axis=0)], axis=1)
    steps = reward.steps_of(held.replace(observation=observation))
    judged = np.delete(usable, held.starts)
    scores.append(classifier.logits(steps)[judged])
  return scores


def _agent(seeds: Sequence[int]) -> None:
  group = []
  for seed in seeds:
    start = time.perf_counter()
    curve = []
    for point in learn(seed):
      print(f'{point.steps:>7,} steps  {point.success:6.1%}', file=sys.stderr)
      curve.append(point)
    first = next((f'{p.steps:,}' for p in curve if p.success >= 0.8), 'no')
    print(
      f'agent, seed {seed}: {curve[-1].success:.1%} at {curve[-1].steps:,} '
      f'steps, 80% first at {first} steps, '
      f'{time.perf_counter() - start:.0f} s',
      flush=True,
    )
    group.append(curve)
  os.makedirs(_IMAGES.value, exist_ok=True)
  curves.plot(
    {f'classifier of {_EXAMPLES} examples, a line for each seed': group},
    'Homing, DQN: true success',
    os.path.join(_IMAGES.value, 'classifier_agent.png'),
  )


def _earl(seeds: Sequence[int]) -> None:
  if not (folder := os.environ.get('RELABEL_DATA')):
    raise app.UsageError('Set RELABEL_DATA to the folder that holds earl/.')
  episodes = relabel.load(os.path.join(folder, 'earl', 'tabletop*.pkl'))
  picture = figure.Figure(figsize=(4.6, 3.6), layout='constrained')
  axes = picture.subplots()
  for seed in seeds:
    met, unmet = earl_scores(episodes, seed)
    area = fitting.area_under_roc(met, unmet)
    print(f'earl, seed {seed}: area {area:.4f} on {len(met):,} states')
    thresholds = np.sort(np.r_[met, unmet, np.inf])[:, None]
    rates = [(scores >= thresholds).mean(axis=1) for scores in (unmet, met)]
    axes.plot(*rates, label=f'seed {seed}: area {area:.3f}')
  axes.set(
    title='EARL tabletop, held-out pairs',
    xlabel='Share of unmet goals accepted',
    ylabel='Share of met goals accepted',
  )
  axes.legend(frameon=False)
  axes.spines[['top', 'right']].set_visible(False)
  os.makedirs(_IMAGES.value, exist_ok=True)
  picture.savefig(os.path.join(_IMAGES.value, 'classifier_earl.png'))


def main(argv: Sequence[str]) -> None:
  benchmarks = {'agent': _agent, 'earl': _earl}
  if unknown := set(argv[1:]) - set(benchmarks):
    raise app.UsageError(f'{unknown} is not among {", ".join(benchmarks)}.')
  if not all(seed.isdecimal() for seed in _SEEDS.value):
    raise app.UsageError('--seeds must be whole numbers, as in 0,1,2.')
  tf.config.threading.set_intra_op_parallelism_threads(1)
  tf.config.threading.set_inter_op_parallelism_threads(1)
  for name in argv[1:] or benchmarks:
    benchmarks[name]([int(seed) for seed in _SEEDS.value])


if __name__ == '__main__':
  app.run(main)
