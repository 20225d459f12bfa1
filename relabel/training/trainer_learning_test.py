"""Shows that relabeling is what lets DQN learn a sparse task.

The task has 12 bits, so that a run takes seconds. For longer runs, use
`relabel-train --task=bits --num_bits=15` or
`python -m benchmarks.learning bits30`.
"""

import dataclasses

from absl.testing import absltest, parameterized

from relabel.training import tasks, trainer

_STEPS = 8_000


def _successes(mode, n_step=1):
  task = tasks.bit_flipping(12)
  settings = dataclasses.replace(
    task.settings,
    relabel=mode,
    n_step=n_step,
    steps=_STEPS,
    hidden=(128,),
    learning_rate=3e-3,
    eval_every=1_000,
    eval_episodes=64,
  )
  return trainer.Trainer(task, settings).run()


class TwelveBitsTest(parameterized.TestCase):
  @parameterized.parameters(('copies', 1), ('samples', 1), ('samples', 3))
  def test_is_learned_with_relabeling(self, mode, n_step):
    curve = _successes(mode, n_step)
    solved = next((point for point in curve if point.success >= 0.9), None)
    self.assertIsNotNone(solved)
    self.assertLessEqual(solved.steps, _STEPS)

  def test_is_not_learned_without(self):
    curve = list(_successes('none'))
    self.assertGreaterEqual(curve[-1].steps, _STEPS)
    self.assertLess(max(point.success for point in curve), 0.1)


if __name__ == '__main__':
  absltest.main()
