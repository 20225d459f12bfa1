"""Seeded runs that fail if imitation learns nothing."""

import functools

import numpy as np
from absl.testing import absltest

import relabel
from relabel import envs, learned
from relabel.learned import fitting
from relabel.training import agents, settings

# isort: split
import tensorflow as tf


def _scripted(domain, noise, seed):
  return learned.collect(
    envs.HomingDemonstrator(noise=noise, seed=seed),
    envs.Homing(domain=domain, seed=seed),
    48,
    extras=lambda env: {'image': env.render()},
  )


def _returns(episodes):
  return np.add.reduceat(episodes.reward, episodes.starts)


class LearningTest(absltest.TestCase):
  def test_gail_closes_the_gap_to_the_expert(self):
    tf.keras.utils.set_random_seed(0)
    novices = [envs.Homing(seed=100 + row) for row in range(32)]
    agent = agents.build(
      novices[0],
      envs.GoalInputs(novices[0].observation_spec()),
      settings.Settings(gamma=0.9),
    )
    expert, model = _scripted('novice', 0, 0), learned.Discriminator(seed=0)
    fit = functools.partial(model.fit, expert=expert, steps=50)
    rounds = list(
      learned.imitate(agent, novices, model, fit, rounds=15, seed=0)
    )
    self.assertGreater(rounds[0].metrics['auc'], 0.8)
    low = _returns(_scripted('novice', 1, 1)).mean()
    reached = _returns(learned.collect(agent.policy, novices, 64)).mean()
    self.assertGreater((reached - low) / (_returns(expert).mean() - low), 0.6)

  def test_third_person_ranks_episodes_of_the_other_domain(self):
    model = learned.ThirdPersonDiscriminator(seed=0)
    metrics = model.fit(
      _scripted('novice', 1, 0),
      _scripted('expert', 0, 1),
      _scripted('expert', 1, 2),
      steps=1500,
    )
    self.assertGreater(metrics['auc'], 0.9)
    good, bad, shown = (
      _returns(relabel.apply(relabel.Rescore(model), _scripted(*how)))
      for how in (('novice', 0, 3), ('novice', 1, 4), ('expert', 0, 5))
    )
    self.assertGreater(fitting.area_under_roc(good, bad), 0.9)
    # A success is worth about as much in one domain as in the other.
    self.assertGreater(good.mean(), 0.5 * shown.mean())


if __name__ == '__main__':
  absltest.main()
