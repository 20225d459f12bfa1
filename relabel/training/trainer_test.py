"""Overlapping the updates with collection leaves a run repeatable."""

import dataclasses
import time

import numpy as np
from absl.testing import absltest, parameterized

from relabel import envs
from relabel.episodes import nest
from relabel.training import settings, tasks, trainer

_SMALL = settings.Settings(
  relabel='samples',
  overlap=True,
  steps=600,
  initial_steps=0,
  collect_steps=100,
  updates=4,
  actor_period=2,
  batch_size=8,
  capacity=1_000,
  hidden=(8,),
  learning_rate=0.05,
  eval_every=600,
  eval_episodes=1,
)


class _LateUpdates(trainer.Trainer):
  """Its updates begin when the next round has long been collected."""

  def _updater(self):
    draw_round = super()._updater()

    def draw_late():
      updates = draw_round()
      return lambda: (time.sleep(0.3), updates())

    return draw_late


def _slow(task):
  """Returns a task whose rounds outlast the updates."""

  def make_env(seed):
    env = task.make_env(seed=seed)
    step = env._step
    env._step = lambda action: (time.sleep(0.001), step(action))[1]
    return env

  return dataclasses.replace(task, make_env=make_env)


def _outcome(run):
  """Returns the trained weights, and a sample of what was collected."""
  list(run.run())
  weights = [x.numpy() for x in run.agent.policy.variables()]
  return weights + nest.flatten(run.state()['buffer'].sample(200)[0])


class OverlapTest(parameterized.TestCase):
  @parameterized.parameters('ddpg', 'sac', 'dqn')
  def test_timing_and_evaluations_change_nothing(self, agent):
    task, how = tasks.bit_flipping(6), _SMALL
    if agent != 'dqn':
      task, how = tasks.tabletop(), dataclasses.replace(how, agent=agent)
    first = _outcome(_LateUpdates(task, how))
    often = dataclasses.replace(how, eval_every=200)
    run = trainer.Trainer(_slow(task), often)
    np.testing.assert_equal(_outcome(run), first)
    self.assertGreaterEqual(run.agent.train_step_counter, 4 * how.updates)

  def test_the_collecting_policy_learns_only_when_refreshed(self):
    run = trainer.Trainer(tasks.bit_flipping(6), _SMALL)
    policy, _ = run._policies(envs.BitFlipping(6))
    trained = run.agent.policy.variables()[-1]
    trained.assign_add(np.ones(trained.shape, 'f4'))
    self.assertFalse(np.array_equal(policy.variables()[-1], trained))
    policy.refresh()
    np.testing.assert_array_equal(policy.variables()[-1], trained)

  def test_an_error_in_the_updates_ends_the_run(self):
    how = dataclasses.replace(_SMALL, agent='ddpg')
    run = trainer.Trainer(tasks.tabletop(), how)
    run.agent._critic_network.trainable_variables[-1].assign([np.nan])
    with self.assertRaisesRegex(Exception, 'loss is inf or nan'):
      list(run.run())


if __name__ == '__main__':
  absltest.main()
