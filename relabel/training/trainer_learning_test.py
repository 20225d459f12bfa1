"""Shows that relabeling is what lets DQN learn a sparse task."""

import dataclasses

from absl.testing import absltest

from relabel.training import tasks, trainer


def _successes(mode):
  task = tasks.bit_flipping(15)
  settings = dataclasses.replace(
    task.settings, relabel=mode, steps=20_000, eval_every=4_000
  )
  return trainer.Trainer(task, settings).run()


class FifteenBitsTest(absltest.TestCase):
  def test_is_learned_with_relabeling(self):
    solved = next((p for p in _successes('copies') if p.success >= 0.9), None)
    self.assertIsNotNone(solved)
    self.assertLessEqual(solved.steps, 20_000)

  def test_is_not_learned_without(self):
    curve = list(_successes('none'))
    self.assertGreaterEqual(curve[-1].steps, 20_000)
    self.assertLess(max(point.success for point in curve), 0.1)


if __name__ == '__main__':
  absltest.main()
