"""Tests that interrupts and bad episodes cost buffers and observers nothing."""

import itertools
import multiprocessing
import signal
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tf_agents.replay_buffers import (
  episodic_replay_buffer,
  py_hashed_replay_buffer,
  py_uniform_replay_buffer,
)
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import trajectory

import relabel
from relabel.episodes import nest
from relabel.replay import internals, queues, tf_data
from relabel.sampling import unwritten
from relabel.testing import buffers, data, interrupts, reference

LIKE = data.line([0, 1]).frames
SPEC = buffers.spec_of(LIKE)
ARRAYS = tensor_spec.to_array_spec(SPEC)
TARGETS = {
  'tf': lambda size: buffers.uniform(LIKE, 1, size),
  'rows': lambda size: buffers.uniform(LIKE, 2, size),
  'py': lambda size: py_uniform_replay_buffer.PyUniformReplayBuffer(
    ARRAYS, size
  ),
  'hashed': lambda size: py_hashed_replay_buffer.PyHashedReplayBuffer(
    ARRAYS, size
  ),
}


def walks(*states):
  """Each step adds 1 to the state, which its action and reward repeat."""
  episodes = data.lines(*states)
  state = episodes.observation[:, 0]
  action = np.broadcast_to(state, LIKE.action.shape[:0:-1] + state.shape).T
  return episodes.replace(
    action=action.astype(LIKE.action.dtype), reward=state.copy()
  )


def steps(buffer):
  """Returns where each stored step starts, having checked that it is true."""
  result = []
  for e in relabel.read_episodes(buffer):
    state = e.observation[:, 0]
    np.testing.assert_array_equal(np.diff(state), 1)
    np.testing.assert_array_equal(e.reward[:-1], state[:-1])
    np.testing.assert_array_equal(e.action[:-1].ravel(), state[:-1])
    result += state[:-1].tolist()
  return sorted(result)


def side_by_side(*rows):
  """Returns what a driver delivers for environments with these episodes."""
  block = tf.nest.map_structure(
    lambda *x: np.stack(x, 1), *[r.frames for r in rows]
  )
  return [trajectory.Trajectory(*frames) for frames in nest.rows(block)]


class InterruptTest(parameterized.TestCase):
  def setUp(self):
    self.addCleanup(
      signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)
    )
    self.enter_context(data.caught())

  @parameterized.parameters(
    itertools.product(['tf', 'rows', 'py'], [False, True])
  )
  def test_a_write_over_old_frames_is_whole_or_absent(self, name, copy):
    buffer, old = TARGETS[name](4), walks(range(4), range(4))
    new = walks(range(10, 13), range(20, 23))[: 2 if name == 'rows' else 1]
    source = TARGETS['py'](9)
    relabel.add_episodes(source, new)

    def make():
      relabel.add_episodes(buffer, old)
      return buffer

    def act(_):
      if copy:
        relabel.copy_replay_buffer(source, buffer)
      else:
        relabel.add_episodes(buffer, new)

    before = steps(make())
    within = ('replay/bulk',) if copy else ('replay/sinks', 'replay/internals')
    for place, _ in interrupts.at_each_line(make, act, within):
      self.assertIn(steps(buffer), [before, steps(source)], place)

  def test_a_kept_traceback_keeps_no_lock(self):
    ring, kept = internals.ring(TARGETS['tf'](4)), []

    def act(_):
      try:
        ring._locked(ring.cursor)
      except KeyboardInterrupt as error:
        kept.append(error)
        raise

    for _ in interrupts.at_each_line(lambda: None, act):
      # A held mutex would make the next turn wait for ever.
      frame = kept[-1].__traceback__
      while frame := frame.tb_next:
        held = frame.tb_frame.f_locals.values()
        self.assertNotIn(tf.variant, [x.dtype for x in held if tf.is_tensor(x)])

  @parameterized.parameters('rows', 'hashed', 'episodic')
  def test_what_waits_is_written_once(self, name):
    if name == 'episodic':
      buffer = episodic_replay_buffer.EpisodicReplayBuffer(SPEC, 3)
    else:
      buffer = TARGETS[name](9 if name == 'hashed' else 5)
    observer, first = relabel.RelabelObserver(buffer), itertools.count(0, 30)

    def make():
      at = next(first)
      new = walks(
        range(at, at + 3), range(at + 10, at + 14), [at + 20, at + 21]
      )
      observer._sink.add([new])
      return [at, at + 1, at + 10, at + 11, at + 12, at + 20]

    def act(_):
      observer._sink.write(flush=False)
      observer.flush()

    within = ('replay/sinks', 'replay/queues', 'replay/internals')
    if name == 'episodic':  # The first write traces a function.
      act(make())
    for place, right in interrupts.at_each_line(make, act, within, visits=1):
      observer.flush()
      self.assertEqual(steps(buffer), right, place)

  @parameterized.product(again=[False, True], time=[0, 2, 3])
  def test_observer_joins_no_frames_across_an_interrupt(self, again, time):
    frames = side_by_side(
      walks(range(3), range(10, 15)), walks(range(20, 26), [30, 31])
    )

    def make():
      buffer = TARGETS['py'](50)
      observer = relabel.RelabelObserver(buffer)
      for frame in frames[:time]:
        observer(frame)
      return buffer, observer

    def act(made):
      made[1](frames[time])

    within = ('replay/adder', 'replay/collector', 'replay/observers')
    tries = list(interrupts.at_each_line(make, act, within, visits=1))
    # At its first line the call has not begun, and at its last it is over.
    for place, (buffer, observer) in tries[1:-1]:
      if again:
        saved, observer = observer.serialize(), relabel.RelabelObserver(buffer)
        observer.deserialize(saved)
      for frame in frames[time + (not again) :]:
        observer(frame)
      observer.close()
      found = steps(buffer)
      self.assertLen(set(found), len(found), place)
      self.assertContainsSubset([11, 12, 13, 24, 30], found, place)

  def test_episode_outlasts_an_interrupted_transform(self):
    stops = [KeyboardInterrupt]

    def transform(episodes, _):
      if stops:
        raise stops.pop()
      yield episodes

    buffer = TARGETS['py'](9)
    observer = relabel.RelabelObserver(buffer, transform)
    with self.assertRaises(KeyboardInterrupt):
      list(map(observer, side_by_side(walks(range(3)))))
    observer.close()
    self.assertEqual(steps(buffer), [0, 1])

  def test_ctrl_c_waits_for_the_end_of_add_batch(self):
    class Pressed(py_hashed_replay_buffer.PyHashedReplayBuffer):
      def _encode(self, traj):
        if traj.reward == 11:  # The frame to overwrite is already deleted.
          signal.raise_signal(signal.SIGINT)
        return super()._encode(traj)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    buffer = Pressed(ARRAYS, 4)
    observer = relabel.RelabelObserver(buffer)
    observer.add(walks(range(4)))
    with self.assertRaises(KeyboardInterrupt):
      observer.add(walks(range(10, 14)))
    self.assertEqual(steps(buffer), [2, 10])
    observer.flush()
    self.assertEqual(steps(buffer), [10, 11, 12])


class BadEpisodeTest(parameterized.TestCase):
  def make(self, kind, rows):
    hindsight = relabel.Hindsight(
      data.LINE, relabel.SparseReward(0.1), relabel.Final(), audit='off'
    )
    if kind == 'buffer':
      buffer = relabel.HindsightReplayBuffer(
        SPEC, rows, 50, hindsight=hindsight
      )
      return buffer, buffer, buffer.add_batch
    buffer = TARGETS['py'](50)
    observer = relabel.RelabelObserver(buffer, hindsight)
    return buffer, observer, observer

  @parameterized.parameters('observer', 'buffer')
  def test_is_reported_once_and_holds_back_no_other(self, kind):
    buffer, owner, add = self.make(kind, 3)
    rows = ([0, 1], [2, 3]), ([4, np.nan], [6, 7]), ([8, 9], [10, 11])
    frames = side_by_side(*[data.lines(*row) for row in rows])
    add(frames[0])
    with self.assertRaises(relabel.InputError):
      add(frames[1])
    list(map(add, frames[2:]))
    starts = {e.observation[0, 0] for e in relabel.read_episodes(buffer)}
    self.assertEqual(starts, {0, 2, 6, 8, 10})
    (bad,) = owner.take_unwritten()
    np.testing.assert_array_equal(bad.observation[:, 0], [4, np.nan])
    self.assertEmpty(owner.take_unwritten())

  @parameterized.parameters('_MAX_EPISODES', '_MAX_BYTES')
  def test_only_the_newest_are_kept_unless_they_are_taken(self, limit):
    self.enter_context(mock.patch.object(unwritten, limit, 1))
    for take in (False, True):
      _, observer, _ = self.make('observer', 1)
      taken = []
      with data.caught() as warned:
        for start in range(3):
          with self.assertRaises(relabel.InputError):
            list(map(observer, side_by_side(data.line([start, np.nan]))))
          taken += observer.take_unwritten() if take or start == 2 else []
      self.assertEqual(
        [e.observation[0, 0] for e in taken], [0, 1, 2] if take else [2]
      )
      self.assertEqual(any('take_unwritten' in w for w in warned), not take)


class QueuesTest(absltest.TestCase):
  def test_agree_with_lists(self):
    rng, state = np.random.default_rng(0), itertools.count()
    for rows in (1, 2, 7):
      ours, plain = queues.RowQueues(rows), [[] for _ in range(rows)]
      for _ in range(60):
        new = [
          [next(state) for _ in range(n)]
          for n in rng.integers(2, 9, rng.integers(1, 4))
        ]
        episodes = data.lines(*new)
        ours.push([(episodes.frames, episodes.lengths)])
        for states in new:
          min(plain, key=len).extend(states)
        waiting = {
          i: x.observation[:, 0].tolist() for i, x in ours.waiting().items()
        }
        self.assertEqual(waiting, {i: x for i, x in enumerate(plain) if x})
        flush, longest = rng.random() < 0.1, max(plain, key=len)
        count = len(longest if flush else min(plain, key=len))
        right = [(row + longest[-1:] * count)[:count] for row in plain]
        block = ours.pop(flush, LIKE)
        self.assertEqual(block.observation[..., 0].tolist(), right)
        for kinds, row in zip(block.step_type, plain, strict=True):
          self.assertTrue((kinds[len(row) :] == reference.LAST).all())
          del row[:count]


class SharingTest(parameterized.TestCase):
  def test_hashed_buffer_gets_arrays_of_its_own(self):
    buffer, episodes = TARGETS['hashed'](9), walks(range(4))
    relabel.add_episodes(buffer, episodes)
    episodes.observation[:] = -1
    self.assertEqual(steps(buffer), [0, 1, 2])

  @parameterized.parameters(None, 3)
  def test_forked_workers_draw_alike_only_with_a_seed(self, seed):
    episode, source, target = (
      data.line(range(30)),
      *map(TARGETS['py'], (50, 500)),
    )
    relabel.add_episodes(source, episode)
    hindsight = relabel.Hindsight(data.LINE, data.MATCH, relabel.Future(1))
    observer = relabel.RelabelObserver(target, hindsight, seed=seed)
    # TensorFlow's own threads don't outlast a fork, so this asks the sampler.
    with (
      mock.patch.object(tf_data, 'sample_op') as op,
      mock.patch.object(tf_data, 'Endless'),
    ):
      relabel.as_dataset(source, 20, seed=seed)
    context = multiprocessing.get_context('fork')
    results = context.SimpleQueue()

    def work():
      observer.add(episode)
      stored = relabel.read_episodes(target).observation.tolist()
      results.put((stored, op.call_args.args[0]()[1].ids.tolist()))

    for _ in range(2):
      worker = context.Process(target=work, daemon=True)
      worker.start()
      worker.join(30)
      self.assertEqual(worker.exitcode, 0)
    for one, other in zip(results.get(), results.get(), strict=True):
      self.assertEqual(one == other, seed is not None)


if __name__ == '__main__':
  absltest.main()
