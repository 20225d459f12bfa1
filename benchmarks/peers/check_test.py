"""Tests that the check passes right batches, and names each kind of fault."""

import numpy as np
from absl.testing import absltest, parameterized

from benchmarks.peers import check, ours, workloads

DATA = workloads.generate(workloads.Workload('', 20, 10, (3,)))


def batch(share=0.8, goal_at=lambda episode, time: (episode, time + 1)):
  episode, time = np.divmod(np.arange(200), 10)
  before, after = DATA.at(episode, time), DATA.at(episode, time + 1)
  new = slice(int(200 * share))
  goal = DATA.at(*goal_at(episode, time))['achieved_goal']
  before['desired_goal'][new] = after['desired_goal'][new] = goal[new]
  reward = workloads.reward(after['achieved_goal'], after['desired_goal'])
  action = DATA.action[episode, time]
  return check.Transitions(action, before, after, reward, reward == 0)


class CheckTest(parameterized.TestCase):
  def test_passes_right_batches(self):
    last = batch(goal_at=lambda episode, time: (episode, 10))
    self.assertEmpty(check.problems(DATA, [batch(), last], 0.8))

  def test_names_each_fault(self):
    right = batch()
    for words, wrong in [
      ('50% are relabeled', batch(0.5)),
      ('future', batch(goal_at=lambda episode, time: (episode, time))),
      ('future', batch(goal_at=lambda episode, time: (episode - 1, time + 1))),
      ('wrong reward', right._replace(reward=np.full(200, -1))),
      ('wrong termination', right._replace(terminated=np.zeros(200, bool))),
      ('never stored', right._replace(next_observation=right.observation)),
      ('another goal', right._replace(next_observation=batch(0)[2])),
    ]:
      with self.subTest(words):
        (found,) = check.problems(DATA, [wrong], 0.8)
        self.assertIn(words, found)

  @parameterized.parameters([(3,)], [(4, 4, 3)])
  def test_passes_relabel(self, goal_shape):
    data = workloads.generate(workloads.Workload('', 20, 10, goal_shape))
    contender = ours.Relabel(data)
    for step in contender.steps(0):
      contender.add(step)
    found = contender.transitions(contender.sample(1000))
    self.assertEmpty(check.problems(data, [found], 0.8))


if __name__ == '__main__':
  absltest.main()
