"""Checks the collector against `fragments.split` of each row's whole stream."""

import collections

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import archive, fragments, nest
from relabel.episodes import episodes as episodes_lib
from relabel.episodes.frames import FIRST, LAST, MID, Frames
from relabel.replay import collector


def stream(rng, rows, length, text):
  """Frames [length, rows, ...] of episodes, a few of which break off."""
  kind = np.zeros((length + 1, rows), np.int32)
  for t in range(length):
    kind[t + 1] = rng.choice([MID, LAST], rows, p=[0.85, 0.15])
    kind[t + 1, kind[t] == LAST] = FIRST
  after = kind[1:].copy()
  kind[rng.random(kind.shape) < 0.05] = FIRST
  number = np.arange(length * rows).reshape(length, rows)
  observation = {'x': np.stack([number, -number]).transpose(1, 2, 0)}
  if text:
    observation['name'] = number.astype('S').astype(object)
  discount = rng.choice([0.0, 1.0], number.shape)
  return Frames(kind[:-1], observation, number, (), after, number / 2, discount)


def listed(parts):
  """Each episode as lists, in the order of its first frame."""
  episodes = [e for part in parts if part is not None for e in part]
  episodes.sort(key=lambda e: e.observation['x'][0, 0])
  return [
    [x.tolist() for x in (*nest.flatten(e.frames), e.facts['filler'])]
    for e in episodes
  ]


def collect(frames, max_steps=None, restore_at=()):
  found, current = [], collector.Collector(max_steps, None)
  for t in range(len(frames.step_type)):
    if t in restore_at:
      saved = archive.dumps({'open': current.snapshot()}, 1)
      current = collector.Collector(max_steps, None)
      current.restore(archive.loads(saved, 1)['open'])
    frame = nest.map(lambda x, t=t: x[t], frames)
    found.append(current.observe(frame, nest.flatten(frame)))
  return [*found, current.reset()]


class CollectorTest(parameterized.TestCase):
  @parameterized.product(rows=(1, 4), text=(False, True))
  def test_equals_splitting_whole_rows(self, rows, text):
    frames = stream(np.random.default_rng(rows), rows, 200, text)
    joined = nest.map(lambda x: np.concatenate(x.swapaxes(0, 1)), frames)
    split = fragments.split(joined, np.full(rows, 200))
    expected = listed([episodes_lib.from_split(split)])
    self.assertEqual(listed(collect(frames)), expected)
    self.assertEqual(listed(collect(frames, None, range(0, 200, 23))), expected)

  @parameterized.parameters(1, 3)
  def test_cuts_survive_a_restore(self, max_steps):
    frames = stream(np.random.default_rng(0), 3, 100, False)
    found = listed(collect(frames, max_steps))
    self.assertEqual(max(len(e[0]) for e in found), max_steps + 1)
    self.assertEqual(listed(collect(frames, max_steps, range(5, 99, 9))), found)

  def test_fields_in_another_order_do_not_conform(self):
    frames = stream(np.random.default_rng(0), 1, 1, False)
    like, other = [
      frames._replace(observation=kind(frames.action, frames.action))
      for kind in (collections.namedtuple('P', x) for x in ('a b', 'b a'))
    ]
    for given in like, other:
      current = collector.Collector(None, nest.map(lambda x: x[0, :0], like))
      frame = nest.map(lambda x: x[0], given)
      current.observe(frame, nest.flatten(frame))
      self.assertEqual(current.conforms, given is like)


if __name__ == '__main__':
  absltest.main()
