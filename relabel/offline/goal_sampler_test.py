"""Tests `GoalSampler` against a plain loop, and against OGBench's draws."""

import json
import multiprocessing
import os
import pathlib
import pickle
import subprocess
import sys
import threading
import types
from concurrent import futures
from unittest import mock

import hypothesis
import numpy as np
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from scipy import stats

import relabel
from relabel.episodes import nest
from relabel.testing import data, reference

_DATA = pathlib.Path(__file__).parents[2] / 'testdata'
_VALUE = relabel.Mixture(
  {
    relabel.Current(): 0.2,
    relabel.Future(gamma=0.9): 0.5,
    relabel.AnyEpisode(): 0.3,
  }
)


def _numbered(*lengths):
  """Episodes whose state is the frame's position among all."""
  ends = np.cumsum(lengths)
  return data.lines(*map(range, ends - lengths, ends), goal=-1)


def _ids(sampler):
  return sampler.sample(32).ids.tolist()


def _in_child(sampler, queue):
  queue.put(_ids(sampler))


def _in_loader(make, worker_seed, queue):
  """Tells the process its seed in the way of a PyTorch `DataLoader`."""
  info = types.SimpleNamespace(seed=worker_seed)
  module = types.SimpleNamespace(get_worker_info=lambda: info)
  with mock.patch.dict(sys.modules, {'torch.utils.data': module}):
    queue.put(_ids(make()))


class _NextFrame:
  def draw(self, pool, step):
    return relabel.Copies(pool.episodes, pool.at(pool.episodes, step + 1))


class _Gathered:
  def __init__(self, ahead, copied):
    self.ahead, self.copied = ahead, copied

  def draw(self, pool, step):
    goal = pool.achieved(pool.episodes, step + self.ahead)
    return relabel.Copies(pool.episodes, goal.copy() if self.copied else goal)


class _Computed:
  """`data.LINE`, with an achieved goal that is no view."""

  desired, set_goal = data.LINE.desired, data.LINE.set_goal

  def achieved(self, observation):
    return data.LINE.achieved(observation) + 0


class GoalSamplerTest(parameterized.TestCase):
  @data.examples(40)
  @hypothesis.given(
    st.integers(0, 999),
    st.sampled_from(data.World.KINDS),
    st.integers(0, 3),
    st.booleans(),
  )
  def test_equals_a_loop(self, seed, kind, files, terminate):
    world = data.World(seed, kind)
    source = episodes = world.episodes(
      [*world.rng.integers(1, 7, 6), 4, 4, 4], 0.3
    )
    if files:
      folder = self.create_tempdir().full_path
      for i, some in enumerate(np.array_split(range(len(episodes)), files)):
        relabel.save(episodes[some], f'{folder}/{i}.npz')
      source = f'{folder}/*.npz'
    batch = relabel.GoalSampler(
      source,
      {'goal': _VALUE},
      history=3,
      chunk=4,
      subgoal_steps=2,
      seed=seed,
      reward=world.reward,
      layout=world.layout,
      terminate=terminate,
      audit='off',
      facts=['filler'],
    ).sample(20)
    unpacked, task = reference.unpack(episodes), world.task
    for i, position in enumerate(batch.ids):
      number = episodes.boundaries.searchsorted(position)
      episode, t = unpacked[number], position - episodes.starts[number]
      filler = episodes.facts['filler'][number]
      steps = len(episode) - 1 - filler
      got = nest.map(lambda x, i=i: x[i], batch)
      goal = got.goals['goal']

      def stack(name, times, episode=episode):
        rows = [nest.map(np.asarray, episode[k][name]) for k in times]
        return nest.concatenate([nest.map(lambda x: x[None], r) for r in rows])

      reach = min(2, steps - t if goal.offset < 0 else goal.offset)
      copy, reached = episode[t], task.achieved(goal.observation)
      if t < steps:
        copy = reference.relabeled(task, episode, reached, t, t + 1, terminate)[
          0
        ]
      else:  # A step into a filler keeps its goal, reward and discount.
        reference.assert_same(reached, task.desired(copy['observation']))
      steps += filler
      reference.assert_same(
        [*got[:5], *got[6:9], goal[2:5]],
        [
          stack('observation', [max(k, 0) for k in range(t - 2, t + 1)]),
          stack('observation', [max(k, 0) for k in range(t - 1, t + 2)]),
          stack('action', [min(k, steps - 1) for k in range(t, t + 4)]),
          episode[t]['reward'],
          episode[t]['discount'],
          [k >= 0 for k in range(t - 2, t + 1)],
          [k < steps for k in range(t, t + 4)],
          {'filler': filler},
          [episode[t + reach]['observation'], copy['reward'], copy['discount']],
        ],
      )
      if goal.offset >= 0:
        self.assertLessEqual(t + goal.offset, steps)
        reference.assert_same(
          goal.observation, episode[t + goal.offset]['observation']
        )

  @parameterized.parameters(
    (relabel.Future(),), (_VALUE,), (relabel.Preset([[-5], [-6]]),)
  )
  def test_terminal_steps_are_drawn_as_often_as_others(self, strategy):
    path = os.path.join(self.create_tempdir(), 'd4rl.npz')
    row, ends = np.arange(8), np.isin(range(8), (2, 3, 7))
    arrays = {'observations': row[:, None], 'actions': row, 'rewards': row + 1}
    np.savez(path, **arrays, terminals=ends, timeouts=0 * row)
    episodes = relabel.load(path, autoreset='disabled')
    batch = relabel.GoalSampler(
      episodes, {'g': strategy}, reward='ogbench', subgoal_steps=2, seed=0
    ).sample(8000)
    self.assertGreater(stats.chisquare(np.bincount(batch.action)).pvalue, 1e-3)
    np.testing.assert_array_equal(batch.reward, batch.action + 1)
    np.testing.assert_array_equal(batch.discount, ~ends[batch.action])
    goal, last = batch.goals['g'], ends[batch.action]
    for frame in (goal.observation, goal.subgoal):
      np.testing.assert_array_equal(frame[last], batch.observation[last])
    for column in (goal.offset, goal.reward, goal.discount):
      self.assertFalse(column[last].any())

  def test_draws_as_ogbench_defines(self):
    """The definitions are those of Park et al. 2025, restated on indices."""
    episodes, count, k = _numbered(30, 5, 60), 60_000, 7
    goals = {'value': _VALUE, 'actor': relabel.Future()}
    batch = relabel.GoalSampler(
      episodes, goals, subgoal_steps=k, reward='ogbench', seed=0
    ).sample(count)
    rng = np.random.default_rng(1)
    step = rng.choice(np.setdiff1d(range(95), episodes.boundaries), count)
    left = episodes.boundaries[episodes.boundaries.searchsorted(step)] - step
    kind = rng.choice(3, count, p=[0.2, 0.5, 0.3])
    value = np.choose(
      kind, [0, np.minimum(rng.geometric(0.1, count), left), -1]
    )
    # OGBench rounds a real number here, which halves the weight of both ends.
    actor = rng.integers(1, left + 1)
    found = {'step': (batch.ids, step)}
    for name, offset in (('value', value), ('actor', actor)):
      goal = batch.goals[name]
      reach = np.minimum(np.where(offset < 0, left, offset), k)
      found[name] = goal.offset, offset
      found[f'{name} subgoal'] = goal.subgoal[:, 0] - batch.ids, reach
      success = goal.observation[:, 0] == batch.ids
      np.testing.assert_equal(
        (goal.reward, goal.discount), (success - 1.0, 1.0 - success)
      )
    for name, pair in found.items():
      table = np.array(
        [np.bincount(x.astype(int) + 1, minlength=97) for x in pair]
      )
      table = table[:, table.sum(axis=0) > 10]
      self.assertGreater(stats.chi2_contingency(table)[1], 1e-3, name)

  @parameterized.parameters(None, 0.9)
  def test_largest_distance(self, gamma):
    future = relabel.Future(50, gamma=gamma, max_distance=3)
    sampler = relabel.GoalSampler(_numbered(20), {'goal': future}, seed=0)
    self.assertEqual(set(sampler.sample().goals['goal'].offset), {1, 2, 3})
    hindsight = relabel.Hindsight(
      data.LINE, data.MATCH, future, keep_original=False
    )
    copies = relabel.apply(hindsight, _numbered(20), seed=0)
    self.assertEqual(
      set(np.diff(copies.observation[copies.starts]).flat), {1, 2, 3}
    )

  def test_any_strategy(self):
    mixture = relabel.Mixture(
      {relabel.Current(): 1, relabel.Preset([[-5, -5]]): 1}
    )
    goals = {
      'own': _NextFrame(),
      'mixed': mixture,
      'same': relabel.SameEpisode(),
    }
    batch = relabel.GoalSampler(_numbered(9, 9), goals, seed=0).sample()
    own, mixed, same = batch.goals.values()
    self.assertEqual(set(own.offset), {1})
    np.testing.assert_equal(own.observation, batch.next_observation)
    self.assertEqual(set(mixed.offset), {0, -1})
    np.testing.assert_equal(
      mixed.observation[:, 0], np.where(mixed.offset, -5, batch.ids)
    )
    np.testing.assert_equal(
      same.offset, np.maximum(same.observation[:, 0] - batch.ids, -1)
    )

  def test_text_and_extras_from_a_file(self):
    words = np.array(['é', b'a\0'.decode(), ''] * 2, object)
    episodes = _numbered(3, 3).replace(
      extras={'infos': {'word': words}}, facts={'task_name': words[:2]}
    )
    path = self.create_tempdir().full_path + '/data.npz'
    relabel.save(episodes, path)
    batch = relabel.GoalSampler(
      path, {}, facts='task_name', extras=['infos/word']
    ).sample()
    np.testing.assert_equal(batch.extras['infos/word'], words[batch.ids])
    np.testing.assert_equal(batch.facts['task_name'], words[batch.ids // 3])

  @absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'no public data')
  def test_goal_images_with_language(self):
    source = pathlib.Path(os.environ['RELABEL_DATA'], 'bridge')
    episodes = relabel.load(source)
    images = episodes.observation['image_0']
    words = episodes.extras['language_instruction']
    relabel.save(episodes, path := self.create_tempdir().full_path + '/x.npz')
    for given in (source, path):
      batch = relabel.GoalSampler(
        given,
        {'goal': relabel.Future()},
        history=2,
        chunk=4,
        extras=['language_instruction'],
        seed=0,
      ).sample(64)
      goal, said = batch.goals['goal'], batch.extras['language_instruction']
      frame = batch.ids + goal.offset
      self.assertEqual(batch.observation['image_0'].shape, (64, 2, 64, 64, 3))
      np.testing.assert_equal(frame // 10, batch.ids // 10)  # One episode.
      np.testing.assert_equal(goal.observation['image_0'], images[frame])
      np.testing.assert_equal(said, words[batch.ids])
      self.assertIn(b'flip pot upright which is in sink', said.tolist())

  def _resumed(self, version, seed=0):
    path = _DATA / f'goal_sampler_v{version}.json'
    sampler = relabel.GoalSampler(
      _DATA / 'tabletop.npz', {'goal': _VALUE}, seed=seed
    )
    sampler.state = state = json.loads(path.read_text())
    return sampler, state

  def test_a_state_of_version_1_starts_a_fixed_stream_of_its_own(self):
    sampler, state = self._resumed(1)
    self.assertEqual(sampler.state['version'], 2)
    seen = [_ids(sampler)]
    self.assertEqual(seen[0], _ids(self._resumed(1, seed=5)[0]))
    for name in ('seed', 'worker', 'block', 'used'):
      sampler.state = {**state, name: state[name] + 1}
      seen.append(_ids(sampler))
    self.assertLen(set(map(tuple, seen)), 5)
    with self.assertRaisesRegex(relabel.InputError, "state's used"):
      sampler.state = {**state, 'used': -1}

  def test_resumes_from_a_state_of_version_2(self):
    resumed, state = self._resumed(2)
    first = relabel.GoalSampler(
      _DATA / 'tabletop.npz', {'goal': _VALUE}, seed=7
    )
    for _ in range(3):
      first.sample(4)
    self.assertEqual(first.state, state)
    batch = resumed.sample(4)
    np.testing.assert_equal(batch, first.sample(4))
    # What came next when the state was saved.
    self.assertEqual(batch.ids.tolist(), [213, 58, 444, 43])
    self.assertEqual(batch.goals['goal'].offset.tolist(), [-1, 18, 1, 0])
    for pattern, bad in {
      'Upgrade relabel': {**state, 'version': 3},
      "state's frames": {'version': 2},
      "state's batch": {**state, 'batch': -1},
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        resumed.state = bad

  @parameterized.product(ahead=(0, 1), copied=(False, True))
  def test_a_goal_given_as_an_array(self, ahead, copied):
    goals = {'g': _Gathered(ahead, copied)}
    batch = relabel.GoalSampler(_numbered(9), goals, reward='ogbench').sample()
    goal = batch.goals['g']
    np.testing.assert_equal(goal.observation[:, 0], batch.ids + ahead)
    self.assertEqual((set(goal.offset), set(goal.reward)), ({-1}, {-ahead}))

  def test_desired_goals_are_refused(self):
    desired = relabel.AnyDesired()
    mixture = relabel.Mixture({desired: 1, relabel.Preset([[0, 0]]): 1})
    for strategy in (desired, mixture):
      with self.assertRaisesRegex(relabel.InputError, 'Use AnyEpisode'):
        relabel.GoalSampler(_numbered(9), {'g': strategy}).sample()

  @parameterized.parameters(
    (None, 2, 0, 0), (_Computed(), 2, 0, 0), (data.LINE, 7, -1, -1)
  )
  def test_a_step_into_filler_is_paid_for_the_goal_shown(
    self, layout, shown, offset, reward
  ):
    episodes = data.line([0, 1, 2, 2], goal=7, discount=0)
    batch = relabel.GoalSampler(
      episodes.replace(facts={'filler': [True]}),
      {'g': relabel.Future()},
      reward=data.MATCH,
      layout=layout,
      seed=0,
    ).sample()
    goal, last = batch.goals['g'], batch.ids == 2
    got = goal.observation[:, 0], goal.offset, goal.reward, goal.discount
    self.assertEqual(
      [set(x[last]) for x in got], [{shown}, {offset}, {reward}, {0}]
    )

  def test_a_fork_while_a_thread_samples(self):
    inside, done = threading.Event(), threading.Event()

    class Waits(_NextFrame):
      def draw(self, pool, step):
        if not inside.is_set():
          inside.set()
          done.wait(60)
        return super().draw(pool, step)

    sampler = relabel.GoalSampler(_numbered(500), {'g': Waits()}, seed=0)
    threading.Thread(target=sampler.sample).start()
    self.addCleanup(done.set)
    self.assertTrue(inside.wait(60))
    context = multiprocessing.get_context('fork')
    queue = context.Queue()
    context.Process(
      target=_in_child, args=(sampler, queue), daemon=True
    ).start()
    self.assertLen(queue.get(timeout=30), 32)

  def test_threads_share_one_stream(self):
    shared, alone = [
      relabel.GoalSampler(_numbered(500), {}, seed=0) for _ in range(2)
    ]
    with futures.ThreadPoolExecutor(4) as threads:
      seen = list(threads.map(_ids, [shared] * 200))
    self.assertEqual(sorted(seen), sorted(_ids(alone) for _ in range(200)))

  @parameterized.parameters('npz', 'mat')
  def test_a_pickle_refuses_a_replaced_file(self, suffix):
    path = f'{self.create_tempdir().full_path}/x.{suffix}'
    relabel.save(data.line([0, 1, 2]), path)
    pickled = pickle.dumps(sampler := relabel.GoalSampler(path, {}))
    relabel.save(data.line([0, 1, 2]), path)
    self.assertEqual(_ids(pickle.loads(pickled)), _ids(sampler))
    relabel.save(data.line([0, 5, 2]), path)
    with self.assertRaisesRegex(relabel.InputError, 'other data'):
      pickle.loads(pickled)

  @parameterized.parameters(_VALUE, _NextFrame())
  def test_resumes(self, strategy):
    first, second = [
      relabel.GoalSampler(_numbered(50, 50), {'goal': strategy}, seed=seed)
      for seed in (0, 1)
    ]
    for size in (8, 8, 9000, 9000, 32):
      first.sample(size)
      second.state = first.state
      np.testing.assert_equal(first.sample(size), second.sample(size))
    with self.assertRaisesRegex(relabel.InputError, 'same data'):
      relabel.GoalSampler(_numbered(5), {}).state = first.state

  @parameterized.parameters('fork', 'spawn')
  def test_workers_draw_their_own(self, method):
    sampler = relabel.GoalSampler(_numbered(500), {}, seed=0)
    seen, context = [_ids(sampler)], multiprocessing.get_context(method)
    queue = context.Queue()
    for given in (sampler, sampler, sampler.for_worker(1)):
      child = context.Process(target=_in_child, args=(given, queue))
      child.start()
      seen.append(queue.get(timeout=60))
      child.join()
    self.assertEqual(
      seen[-1], _ids(pickle.loads(pickle.dumps(sampler.for_worker(1))))
    )
    self.assertLen({*map(tuple, seen), tuple(_ids(sampler))}, 5)

  @parameterized.parameters('inherited', 'of a rank', 'made there')
  def test_a_loaders_workers_follow_their_seeds(self, kind):
    def new():
      return relabel.GoalSampler(_numbered(500), {}, seed=0)

    given = new().for_worker(0) if kind == 'of a rank' else new()
    make = new if kind == 'made there' else lambda: given
    seen, context = [], multiprocessing.get_context('fork')
    queue = context.Queue()
    for seed in (5, 6, 5):
      child = context.Process(target=_in_loader, args=(make, seed, queue))
      child.start()
      seen.append(queue.get(timeout=60))
      child.join()
    self.assertNotEqual(seen[0], seen[1])
    self.assertEqual(seen[0], seen[2])

  def test_for_worker_nests_and_reads_nothing_again(self):
    path = self.create_tempdir().full_path + '/data.mat'
    relabel.save(_numbered(500), path)
    sampler = relabel.GoalSampler(path, {}, seed=0)
    os.remove(path)
    ranks = [sampler.for_worker(i) for i in range(2)]
    workers = [rank.for_worker(i) for rank in ranks for i in range(2)]
    self.assertLen({tuple(_ids(x)) for x in [sampler, *ranks, *workers]}, 7)
    sampler.state = workers[3].state
    self.assertEqual(_ids(sampler), _ids(workers[3]))

  def test_a_pickle_opens_the_same_files(self):
    self.addCleanup(os.chdir, before := os.getcwd())
    os.chdir(folder := self.create_tempdir().full_path)
    relabel.save(_numbered(50), 'b.npz')
    pickled = pickle.dumps(sampler := relabel.GoalSampler('*.npz', {}))
    relabel.save(_numbered(9), 'a.npz')
    os.chdir(before)
    np.testing.assert_equal(pickle.loads(pickled).sample(), sampler.sample())
    relabel.save(_numbered(40), f'{folder}/b.npz')
    with self.assertRaisesRegex(relabel.InputError, 'had 50 .* have 40'):
      pickle.loads(pickled)

  def test_ogbench_without_termination(self):
    options = {'reward': 'ogbench', 'terminate': False, 'seed': 0}
    batch = relabel.GoalSampler(_numbered(9), {'g': _VALUE}, **options).sample()
    self.assertEqual(set(batch.goals['g'].reward), {0, -1})
    self.assertEqual(set(batch.goals['g'].discount), {1})

  def test_batch_sizes(self):
    sampler = relabel.GoalSampler(_numbered(9), {})
    for size in (0, 2.0):
      with self.assertRaisesRegex(relabel.InputError, 'batch_size'):
        sampler.sample(size)
      sampler.sample(np.int64(2))
    self.assertEqual(json.loads(json.dumps(sampler.state))['batch'], 2)

  def test_an_observation_reward_needs_a_layout(self):
    given = _numbered(9), {'goal': relabel.Future(max_distance=1)}
    reward = relabel.ObservationReward(lambda obs: float(obs[0] == obs[1]))
    with self.assertRaisesRegex(relabel.InputError, 'Pass layout'):
      relabel.GoalSampler(*given, reward=reward)
    sampler = relabel.GoalSampler(
      *given, reward=reward, layout=data.LINE, audit='off'
    )
    self.assertEqual(set(sampler.sample().goals['goal'].reward), {1})

  def test_loads_no_tensorflow(self):
    script = (
      'import sys, relabel;'
      "goals = {'a': relabel.Future()};"
      "sampler = relabel.GoalSampler('testdata/tabletop.npz', goals);"
      "assert 'numba' not in sys.modules;"
      'next(iter(sampler));'
      "assert 'tensorflow' not in sys.modules"
    )
    root = relabel.__path__[0] + '/..'
    self.assertEqual(
      subprocess.run([sys.executable, '-c', script], cwd=root).returncode, 0
    )

  def test_bad_arguments(self):
    line, goals = _numbered(3), {'goal': relabel.Final()}
    for pattern, (source, options) in {
      'nothing to sample': (line[:0], {}),
      "Can't sample this dict": ({}, {}),
      'history': (line, {'history': 0}),
      'ogbench': (line, {'reward': 'sparse'}),
      'layout only': (line, {'layout': data.LINE}),
      "no fact 'name'": (line, {'facts': ['name']}),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, pattern):
        relabel.GoalSampler(source, goals, **options)
    with self.assertRaisesRegex(relabel.InputError, 'name its strategies'):
      relabel.GoalSampler(line, {'goal': 'future'})
    unknown_end = _numbered(2).replace(facts={'filler': [True]})
    with self.assertRaisesRegex(relabel.InputError, 'final observations'):
      relabel.GoalSampler(unknown_end, goals).sample()


if __name__ == '__main__':
  absltest.main()
