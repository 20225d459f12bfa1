"""Tests of `drain`: rate limiters, silent servers and interrupts."""

import threading
from unittest import mock

from absl.testing import absltest, parameterized

import relabel
from relabel.replay import reverb_queue
from relabel.testing import buffers, data, interrupts, reverb_tables

EPISODES = relabel.Episodes.concatenate(
  data.line([x, x + 1]) for x in (0, 10, 20)
).renumbered()
SPEC = buffers.spec_of(EPISODES.frames)
FINAL = relabel.Hindsight(relabel.ConcatLayout(1), data.MATCH, relabel.Final())


def make(size=99):
  return relabel.HindsightReplayBuffer(SPEC, 1, size, hindsight=FINAL)


def filled(address):
  queue = reverb_tables.buffer(address, SPEC, None)
  relabel.add_episodes(queue, EPISODES)
  return queue


def states(buffer):
  return [e.observation[:, 0].tolist() for e in relabel.read_episodes(buffer)]


class DrainTest(parameterized.TestCase):
  @parameterized.parameters(
    (lambda limits: limits.MinSize(2), 2),
    (lambda limits: limits.MinSize(9), 0),
    (lambda limits: limits.SampleToInsertRatio(0.5, 1, (0, 9)), 1),
  )
  def test_takes_what_the_rate_limiter_allows(self, limiter, count):
    with reverb_tables.server(self, limiter=limiter) as address:
      queue, buffer = filled(address), make()
      self.assertEqual([buffer.drain(queue), buffer.drain(queue)], [count, 0])
      self.assertEqual(queue.num_frames(), 3 - count)

  @mock.patch.object(reverb_queue, '_PATIENCE', 1)
  def test_a_dead_server_is_an_error(self):
    with reverb_tables.server(self) as address:
      queue = filled(address)
    with self.assertRaisesRegex(relabel.InputError, f'{address} has sent no'):
      make().drain(queue)

  @mock.patch.object(reverb_queue, '_PATIENCE', 1)
  def test_a_server_that_stalls_halfway_costs_nothing(self):
    with reverb_tables.server(self) as address:
      queue, buffer, go_on = filled(address), make(), threading.Event()
      sample = queue.py_client.sample

      def stalling(*args, **kwargs):
        for item in sample(*args, **kwargs):
          yield item
          go_on.wait()

      queue.py_client.sample = stalling
      with self.assertRaisesRegex(relabel.InputError, 'drain again'):
        buffer.drain(queue)
      self.assertEqual(states(buffer), [[0, 1]])
      go_on.set()
      self.assertEqual(buffer.drain(queue), 2)
    self.assertEqual(states(buffer), [[0, 1], [10, 11], [20, 21]])

  def test_a_refused_episode_costs_no_other(self):
    with reverb_tables.server(self) as address:
      queue, buffer = reverb_tables.buffer(address, SPEC, None), make(8)
      relabel.add_episodes(queue, [data.line(range(20)), EPISODES])
      with self.assertRaises(relabel.InputError):
        buffer.drain(queue)
      self.assertEqual(buffer.drain(queue), 0)
    self.assertLen(states(buffer), 3)

  def test_two_threads_store_each_episode_once(self):
    with reverb_tables.server(self) as address:
      queue, stored = filled(address), []
      other = threading.Thread(target=lambda: reverb_queue.drain(queue, add))

      def add(episodes):
        stored.append(episodes.observation[0, 0])
        if len(stored) == 1:
          other.start()
          other.join(0.5)

      reverb_queue.drain(queue, add)
      other.join()
    self.assertEqual(stored, [0, 10, 20])

  def test_an_interrupt_loses_no_episode(self):
    with reverb_tables.server(self) as address:
      queue = reverb_tables.buffer(address, SPEC, None)

      def fill():
        relabel.add_episodes(queue, EPISODES)
        return make()

      for place, buffer in interrupts.at_each_line(
        fill,
        lambda buffer: buffer.drain(queue),
        within=('reverb_', 'hindsight_buffer.py', 'adder.py'),
      ):
        buffer.drain(queue)
        found = list(map(tuple, states(buffer)))
        self.assertEqual(set(found), {(0, 1), (10, 11), (20, 21)}, place)
        self.assertLessEqual(len(found), 4, place)


if __name__ == '__main__':
  absltest.main()
