"""Shows that relabeling is what lets DQN learn a sparse task."""

import dataclasses

from absl.testing import absltest, parameterized

from relabel.training import tasks, trainer


def _successes(mode, n_step=1):
  task = tasks.bit_flipping(15)
  settings = dataclasses.replace(
    task.settings, relabel=mode, n_step=n_step, steps=20_000, eval_every=2_000
  )
  return trainer.Trainer(task, settings).run()


class FifteenBitsTest(parameterized.TestCase):
  @parameterized.parameters(('copies', 1), ('samples', 1), ('samples', 3))
  def test_is_learned_with_relabeling(self, mode, n_step):
    curve = _successes(mode, n_step)
    solved = next((point for point in curve if point.success >= 0.9), None)
    self.assertIsNotNone(solved)
    self.assertLessEqual(solved.steps, 20_000)

  def test_is_not_learned_without(self):
    curve = list(_successes('none'))
    self.assertGreaterEqual(curve[-1].steps, 20_000)
    self.assertLess(max(point.success for point in curve), 0.1)


if __name__ == '__main__':
  absltest.main()
