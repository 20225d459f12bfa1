"""Tests of the buffer's core under Ctrl-C at each line, and after a fork."""

import copy
import os

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import saving
from relabel.testing import data, forks, interrupts

OLD = data.lines([0, 1, 2], [10, 11, 12, 13], [20, 21, 22])
NEW = data.lines([30, 31], [40, 41, 42, 43, 44])
LATER = data.line([50, 51, 52])
LAST = {0: 2, 1: 13, 2: 22, 3: 31, 4: 44, 5: 52}


def make(exponent, reward=data.MATCH, capacity=13, seed=0):
  hindsight = relabel.Hindsight(data.LINE, reward, relabel.Future())
  buffer = buffer_lib.BufferCore(
    OLD[:0].frames, capacity, hindsight, 1, None, exponent, seed
  )
  buffer.add([OLD])
  buffer.sample(100, 2)
  return buffer


def snapshot(capacity):
  buffer = make(1, capacity=capacity)
  buffer.add([NEW])
  return copy.deepcopy(saving.snapshot(buffer))


class InterruptsTest(parameterized.TestCase):
  def check(self, buffer, place):
    steps = set()
    for episode in buffer.episodes():
      states = episode.observation[:, 0].astype(int).tolist()
      first = states[0] // 10
      self.assertEqual(states, list(range(10 * first, LAST[first] + 1)), place)
      steps.update(states[:-1])
    self.assertEqual(buffer.num_frames, buffer.episodes().num_frames, place)
    if not steps:
      return
    shares = {}
    for _ in range(3):
      windows, info = buffer.sample(100, 2)
      (state, goal), (after, _) = windows.observation.transpose(1, 2, 0)
      true = (after == state + 1) & (goal >= after) & (goal < state + 5)
      true &= windows.reward[:, 0] == -1.0 * (after != goal)
      self.assertTrue(true.all() and np.isfinite(info.weights).all(), place)
      shares.update(zip(state, info.probabilities, strict=True))
    self.assertEqual(set(shares), steps, place)
    self.assertAlmostEqual(sum(shares.values()), 1, 4, place)

  def interrupt(self, make_buffer, act):
    within = (os.path.join('relabel', 'sampling'),)
    for place, buffer in interrupts.at_each_line(make_buffer, act, within):
      self.check(buffer, place)
      buffer.add([LATER])
      self.check(buffer, place)

  @parameterized.parameters(None, 1)
  def test_add(self, exponent):
    self.interrupt(lambda: make(exponent), lambda buffer: buffer.add([NEW]))

  def test_update_priorities(self):
    self.interrupt(lambda: make(1), lambda x: x.update_priorities([0], [2]))

  def test_clear(self):
    self.interrupt(lambda: make(1), lambda buffer: buffer.clear())

  @parameterized.parameters(13, 20)
  def test_restore(self, capacity):
    state = snapshot(capacity)
    self.interrupt(
      lambda: make(1), lambda buffer: saving.restore(buffer, state)
    )

  def test_sample(self):
    def act(buffer):
      for count in (100, 100, 7):
        buffer.sample(count, 2)

    self.interrupt(lambda: make(1, lambda steps: data.MATCH(steps)), act)

  @parameterized.parameters((None, 2), (0, 1))
  def test_forked_workers_differ_unless_seeded(self, seed, distinct):
    buffer = make(None, seed=seed)
    draw = lambda: buffer.sample(100, 2)[1].ids.tobytes()  # noqa: E731
    self.assertLen({forks.in_child(draw), forks.in_child(draw)}, distinct)


if __name__ == '__main__':
  absltest.main()
