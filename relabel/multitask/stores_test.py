"""Tests of what the buffers of tasks share: interrupts, forks and restoring."""

import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from relabel import multitask
from relabel.testing import data, forks, interrupts


def walk(first, steps):
  episodes = data.line(range(first, first + steps + 1))
  return episodes.replace(policy_info=np.full((steps + 1, 1), first))


def tasks(seed=0):
  buffer = multitask.TaskBuffer(9, seed=seed)
  buffer.add([walk(0, 2), walk(10, 3)], 0)
  return buffer


def levels(seed=0):
  buffer = multitask.HierarchyBuffer(
    9,
    data.LINE,
    data.MATCH,
    period=1,
    subgoal=lambda episodes: episodes.policy_info,
    seed=seed,
  )
  buffer.add([walk(0, 2), walk(10, 3)], 0)
  return buffer


def moves(buffer):
  """Yields for each store its number of steps, and states before and after."""
  if hasattr(buffer, 'sample'):
    if steps := buffer.num_steps().get(0):
      batch = buffer.sample(0, 200)
      yield steps, batch.observation[0, :, 0], batch.next_observation[0, :, 0]
  elif steps := buffer.num_periods().get(0):
    batch = buffer.sample_high(0, 200)
    yield steps, batch.observation[0, :, 0], batch.next_observation[0, :, 0]


class StoresTest(parameterized.TestCase):
  @parameterized.product(make=[tasks, levels], restores=[False, True])
  def test_interrupts(self, make, restores):
    new, saved = walk(20, 4), make().serialize()

    def act(buffer):
      return buffer.deserialize(saved) if restores else buffer.add(new, 0)

    within = ('sampling/store.py', 'multitask/stores.py')
    for place, buffer in interrupts.at_each_line(make, act, within):
      for _ in range(2):
        for steps, before, after in moves(buffer):
          np.testing.assert_array_equal(after, before + 1, place)
          self.assertLen(set(before), steps, place)
        buffer.add(walk(30, 1 + 2 * _), 0)
      self.assertLen(list(moves(buffer)), 1)

  @parameterized.product(make=[tasks, levels], seed=[None, 0])
  def test_forked_workers_differ_unless_seeded(self, make, seed):
    buffer = make(seed)
    drawn = {
      forks.in_child(lambda: next(moves(buffer))[1].tobytes()) for _ in range(2)
    }
    self.assertLen(drawn, 2 if seed is None else 1)

  def test_bfloat16_restores(self):
    saved, restored = multitask.TaskBuffer(9), multitask.TaskBuffer(9)
    action = np.full(3, 1.5, ml_dtypes.bfloat16)
    saved.add(walk(0, 2).replace(action=action), 0, context=False)
    restored.deserialize(saved.serialize())
    self.assertEqual(restored.sample(0, 1).action.tolist(), [[1.5]])


if __name__ == '__main__':
  absltest.main()
