"""Tests the ids, and the fact `imagined`, of episodes read from buffers."""

import os

import numpy as np
from absl.testing import absltest

import relabel
from relabel import multitask
from relabel.episodes import archive
from relabel.testing import data


def walk(first, steps=2, **facts):
  episodes = data.line(range(first, first + steps + 1))
  return episodes.replace(facts={k: [x] for k, x in facts.items()})


def ids(buffer):
  """Returns both ids of each episode, by its first state."""
  read = relabel.read_episodes(buffer)
  both = zip(read.facts['id'], read.facts['source_id'], strict=True)
  return dict(zip(read.observation[read.starts, 0], both, strict=True))


def restored(buffer):
  other = multitask.TaskBuffer(20)
  other.deserialize(buffer.serialize())
  return other


class IdsTest(absltest.TestCase):
  def test_copies_stay_together_in_each_run(self):
    buffer = multitask.TaskBuffer(20)
    for run in (0, 100):
      for task in (0, 1):
        buffer.add(walk(run + task, id=7 + task, source_id=3), task)
      buffer = restored(buffer)
    found = ids(buffer)
    self.assertEqual([found[0], found[1]], [(7, 3), (8, 3)])
    self.assertEqual(found[100][1], found[101][1])
    self.assertNotEqual(found[100][1], 3)

  def test_ids_are_unique_and_never_change(self):
    buffer, known = multitask.TaskBuffer(20), {}
    for n in range(30):
      buffer.add(walk(n, 1 + n % 4), n % 2)
      for first, both in ids(buffer).items():
        self.assertEqual(known.setdefault(first, both), (both[0], both[0]))
      buffer = restored(buffer) if n % 7 == 0 else buffer
    self.assertLen(set(known.values()), 30)

  def test_a_checkpoint_without_ids(self):
    buffer = multitask.TaskBuffer(20)
    for task in (0, 1):
      buffer.add(walk(task), task)
    state = archive.loads(buffer.serialize(), 2)
    for store in state['stores']['replay']['stores'].values():
      del store['facts']
    buffer.deserialize(archive.dumps(state, 2))
    before = ids(buffer)
    buffer.add(walk(9), 0)
    self.assertContainsSubset(before.items(), ids(buffer).items())
    self.assertLen(set(ids(buffer).values()), 3)


class ImaginedTest(absltest.TestCase):
  def check(self, buffer):
    read = relabel.read_episodes(buffer)
    np.testing.assert_array_equal(
      read.facts['imagined'], read.observation[read.starts, 0] % 3 == 1
    )

  def test_the_fact_outlasts_eviction_and_restoring(self):
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Final())
    goals, tasks = relabel.GoalBuffer(20, hindsight), multitask.TaskBuffer(20)
    for n in range(0, 30, 2):
      two = [walk(k, 1 + k % 4, imagined=k % 3 == 1) for k in (n, n + 1)]
      goals.add_episodes(relabel.Episodes.concatenate(two))
      tasks.add(two, 0)
      for buffer in (goals, tasks, restored(tasks)):
        self.check(buffer)
    path = os.path.join(self.create_tempdir().full_path, 'buffer')
    goals.save(path)
    for capacity in (9, 20, 50):
      self.check(relabel.GoalBuffer.load(path, hindsight, capacity=capacity))


if __name__ == '__main__':
  absltest.main()
