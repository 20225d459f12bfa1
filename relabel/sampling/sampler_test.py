"""The sampler beside writers, threads and forks, and across checkpoints."""

import copy
import threading

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import saving
from relabel.testing import data, forks


def _walk(number, steps=4):
  """The states 100 * number, 100 * number + 1 and so on."""
  return data.line(100 * number + np.arange(steps + 1), goal=-1)


def _core(reward=data.MATCH, strategy=None, capacity=40, exponent=None, seed=0):
  hindsight = relabel.Hindsight(
    data.LINE, reward, strategy or relabel.Future(), audit='off'
  )
  core = buffer_lib.BufferCore(
    _walk(0)[:0].frames, capacity, hindsight, 1, None, exponent, seed
  )
  core.add([_walk(number) for number in range(4)])
  return core


def _lazy(steps):
  """`data.MATCH`, from frames that it reads only now."""
  near = steps.observation(1)[:, 0] == steps.desired_goal[:, 0]
  return near - 1.0, near


class WritersTest(parameterized.TestCase):
  def assert_true_moves(self, windows, same_episode=True):
    (state, goal), (after, _) = windows.observation.transpose(1, 2, 0)
    np.testing.assert_array_equal(after, state + 1)
    np.testing.assert_array_equal(windows.reward[:, 0], -1.0 * (after != goal))
    if same_episode:
      np.testing.assert_array_equal(goal // 100, state // 100)

  @parameterized.product(episodes=[1, 3, 20], exponent=[None, 1])
  def test_a_writer_that_overtakes_every_batch(self, episodes, exponent):
    numbers = iter(range(4, 10_000))

    def reward(steps):
      # From another thread, this would wait for ever if a lock were held.
      walks = [_walk(next(numbers)) for _ in range(episodes)]
      writer = threading.Thread(target=lambda: [core.add([x]) for x in walks])
      writer.start()
      writer.join(20)
      self.assertFalse(writer.is_alive())
      return _lazy(steps)

    core = _core(reward, exponent=exponent)
    for _ in range(5):
      self.assert_true_moves(core.sample(64, 2)[0])

  @parameterized.parameters(
    relabel.Future(),
    relabel.AnyEpisode(),
    relabel.Scored(lambda observation, goal: -goal[:, 0], 3),
  )
  def test_a_thread_that_clears_refills_and_restores(self, strategy):
    core, done = _core(_lazy, strategy), threading.Event()
    state = copy.deepcopy(saving.snapshot(core))

    def write():
      for number in range(4, 10**6):
        if done.is_set():
          return
        with core.lock:  # So that the buffer is never seen empty.
          if number % 7 == 0:
            core.clear()
          if number % 11 == 0:
            saving.restore(core, state)
          core.add([_walk(number % 999, 1 + number % 5)])

    writer = threading.Thread(target=write)
    writer.start()
    self.addCleanup(writer.join)
    self.addCleanup(done.set)
    for _ in range(40):
      windows, _ = core.sample(64, 2)
      self.assert_true_moves(windows, isinstance(strategy, relabel.Future))

  def test_a_torn_window_spoils_no_other(self):
    filler = data.line([900, 901], goal=-1, discount=0)
    filler = filler.replace(facts={'filler': [True]})

    class Interrupted(relabel.Future):
      def draw(self, pool, step):
        copies = super().draw(pool, step)
        if waiting:
          core.add([waiting.pop(), filler])
        return copies

    waiting, core = [filler], _core(strategy=Interrupted(), capacity=20)
    windows, _ = core.sample(256, 2)
    whole = windows.observation[:, 0, 0] < 900
    self.assert_true_moves(data.cut(windows, whole))

  def test_an_eviction_elsewhere_hides_no_error(self):
    def reward(steps):
      calls.append(core.add([_walk(9)]))
      raise ZeroDivisionError

    calls, core = [], _core(reward, capacity=20, exponent=1)
    core.update_priorities([16], [1e20])  # A step of the newest episode.
    self.assertRaises(ZeroDivisionError, core.sample, 4, 2)
    self.assertLen(calls, 1)

  def test_a_fork_while_a_thread_samples(self):
    core, done = _core(exponent=1), threading.Event()
    core.sample(2, 2)

    def sample():
      while not done.is_set():
        core.sample(4096, 2)

    reader = threading.Thread(target=sample)
    reader.start()
    self.addCleanup(reader.join)
    self.addCleanup(done.set)
    for _ in range(10):
      self.assertEqual(
        forks.in_child(lambda: b'%d' % len(core.sample(3, 2)[1].ids)), b'3'
      )


class StateTest(parameterized.TestCase):
  def test_saving_changes_no_batch(self):
    saved, other = _core(exponent=1), _core(exponent=1)
    for _ in range(5):
      saving.snapshot(saved)
      np.testing.assert_equal(saved.sample(8, 2), other.sample(8, 2))

  @parameterized.parameters(False, True)
  def test_a_late_update_for_what_a_restore_dropped(self, foreign):
    core = _core(capacity=100, exponent=1)
    state = copy.deepcopy(
      saving.snapshot(_core(capacity=100, exponent=1) if foreign else core)
    )
    for _ in range(2):
      core.add([_walk(7)])
      windows, info = core.sample(200, 2)
      dropped = info.ids[windows.observation[:, 0, 0] >= 700]
      saving.restore(core, state)
      core.add([_walk(8)])
      core.update_priorities(dropped, np.full(len(dropped), 1e9))
      windows, info = core.sample(200, 2)
      np.testing.assert_allclose(info.probabilities, 1 / 20)
      self.assertNoCommonElements(info.ids, dropped)
    core.update_priorities(info.ids[:1], [1e9])
    np.testing.assert_array_equal(core.sample(9, 2)[1].ids, info.ids[0])

  def test_an_id_that_survives_a_restore_still_counts(self):
    core = _core(capacity=100, exponent=1)
    state, ids = copy.deepcopy(saving.snapshot(core)), core.sample(1, 2)[1].ids
    core.add([_walk(7)])
    saving.restore(core, state)
    core.update_priorities(ids, [1e9])
    np.testing.assert_array_equal(core.sample(9, 2)[1].ids, ids[0])

  def test_demonstrations_carry_their_share_of_the_weight(self):
    core = _core(exponent=1)
    core.importance_exponent = 1
    core.update_priorities(np.arange(20), 2.0 ** np.arange(20))
    core.add_demonstrations([_walk(9)], 0.25)
    _, info = core.sample(256, 2)
    share = info.weights[info.ids < 0].sum() / info.weights.sum()
    self.assertAlmostEqual(share, 0.25, 4)

  def test_demonstrations_one_at_a_time_are_seldom_copied(self):
    core, stores = _core(), []
    for number in range(10, 74):
      core.add_demonstrations([_walk(number)], 1)
      stores += [core.shown[0].store] * (core.shown[0].store not in stores)
    self.assertLess(len(stores), 7)
    states = core.sample(4096, 2)[0].observation[:, 0, 0]
    self.assertEqual(set(states // 100), set(range(10, 74)))

  def test_desired_goals_follow_the_ring(self):
    core = _core(strategy=relabel.AnyDesired(), capacity=20)
    for goal in range(50, 70):
      core.add([data.line(range(4), goal=goal)])
      goals = set(core.sample(256, 2)[0].observation[:, 0, 1])
      self.assertEqual(goals, set(core.episodes().observation[:, 1]))

  def test_changed_settings_take_effect_or_cannot_be_set(self):
    preset, final = relabel.Preset([[7]]), relabel.Final()
    mixture = relabel.Mixture({preset: 1, final: 0})
    core = _core(strategy=mixture)
    goals = lambda: set(core.sample(64, 2)[0].observation[:, 0, 1] % 100)  # noqa: E731
    self.assertEqual(goals(), {7})
    preset.goals = [[8]]
    self.assertEqual(goals(), {8})
    mixture.weights.update({preset: 0, final: 1})
    self.assertEqual(goals(), {4})
    mixture.weights = {relabel.Current(): 1, final: 0}
    self.assertEqual(goals(), {0, 1, 2, 3})
    with self.assertRaises(ValueError):
      preset.goals[0] = 9
    with self.assertRaises(AttributeError):
      core.hindsight.unsafe_key = 1


if __name__ == '__main__':
  absltest.main()
