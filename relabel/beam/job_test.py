import contextlib
import io
import os
import pathlib
import sys
import tempfile

import apache_beam
import numpy as np
from absl.testing import absltest, parameterized
from apache_beam.runners.portability.fn_api_runner import fn_runner

import relabel
from bin import relabel_goals
from relabel.testing import damage

_SAMPLE = pathlib.Path(__file__).absolute().parents[2] / 'testdata/tabletop.npz'
_DIRECT = '--runner=DirectRunner'
_REWARD = """
import os
import apache_beam  # noqa: F401 (what it logs on import is no output of ours)
import numpy as np

def reward(obs):
  open(f'{os.path.dirname(__file__)}/{os.getpid()}.pid', 'w').close()
  return float(np.linalg.norm(obs[:2] - obs[-2:]) <= 0.1)
"""


class JobTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.sample = relabel.load(_SAMPLE)
    for shard in range(4):
      relabel.save(self.sample[shard::4], self.folder / f'in{shard}.npz')

  def run_binary(self, *flags, output='out.npz'):
    """Returns the exit status, the output and the errors."""
    out, err = io.StringIO(), io.StringIO()
    files = [f'--input={self.folder}/in*', f'--output={self.folder}/{output}']
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
      status = relabel_goals.run([*files, '--goal_size=2', *flags])
    return status, out.getvalue(), err.getvalue()

  def test_two_processes_equal_the_local_job(self):
    (self.folder / 'beam_task.py').write_text(_REWARD)
    self.addCleanup(setattr, sys, 'path', list(sys.path))
    task = (f'--reward_fn={self.folder}/beam_task:reward', '--strategy=visited')
    status, out, err = self.run_binary(
      *task,
      _DIRECT,
      '--direct_num_workers',
      '2',
      '--direct_running_mode=multi_processing',
    )
    self.assertEqual(status, 0, err)
    self.assertLen(list(self.folder.glob('*.pid')), 3)  # With this process.
    setup, wrote, *summary, repeat = out.splitlines()
    self.assertEndsWith(wrote, 'out-*-of-*.npz')

    _, out, _ = self.run_binary(*task, repeat.split()[-1], output='local.npz')
    local_setup, _, *local_summary = out.splitlines()
    self.assertEqual((setup, summary), (local_setup, local_summary))
    local = relabel.load(self.folder / 'local.npz')
    shards = relabel.Episodes.concatenate(
      relabel.load(self.folder / f'out-0000{i}-of-00002.npz') for i in (0, 1)
    )
    shards, local = [x[np.argsort(x.facts['id'])] for x in (shards, local)]
    damage.assert_same(shards, local)
    np.testing.assert_equal(shards.facts, local.facts)

  @parameterized.parameters('in_memory', 'multi_threading')
  def test_bad_input_on_a_worker_is_worded_and_leaves_nothing(self, mode):
    bad = self.sample.replace(reward=self.sample.reward * np.nan)
    relabel.save(bad, self.folder / 'in3.npz')
    status, _, err = self.run_binary(
      '--tolerance=0.1', _DIRECT, f'--direct_running_mode={mode}'
    )
    self.assertEqual(status, 1)
    self.assertRegex(
      err.splitlines()[-1],  # Beam's own workers print a traceback first.
      r'^relabel-goals: error: \S+in3.npz: reward is NaN.* as it is.$',
    )
    self.assertLen(os.listdir(self.folder), 4)

  def test_shards_of_the_output_are_all_of_the_input_or_none(self):
    shards = [self.folder / f'in-0000{i}-of-00002.npz' for i in (0, 1)]
    for shard in shards:
      relabel.save(self.sample[:2], shard)
    flags = ('--tolerance=0.1', _DIRECT, '--overwrite')
    status, _, err = self.run_binary(*flags, output='in.npz')
    self.assertEqual(status, 1)
    self.assertIn('both an input and a shard of the output', err)
    self.assertEqual([len(relabel.load(shard)) for shard in shards], [2, 2])

  def go_on(self, shard):
    """Makes one input go on after a success, and the others never succeed."""
    for i in range(4):
      states = np.float32([0, 1, 2, 3, 4]) + i
      goal = states[2] if i == shard else 20 + i
      observation = np.stack(
        [states, states * 0, states * 0 + goal, states * 0], 1
      )
      np.savez(
        self.folder / f'in{i}.npz',
        observations=observation[:-1],
        next_observations=observation[1:],
        actions=np.ones(4),
        rewards=np.float32(states[1:] == goal),
        terminals=np.zeros(4, bool),
      )

  def test_a_late_success_decides_terminate_for_every_shard(self):
    self.go_on(3)
    status, out, err = self.run_binary(_DIRECT, '--nokeep_original')
    self.assertEqual(status, 0, err)
    self.assertIn('--noterminate', out)
    got = relabel.load(self.folder / 'out-*')
    self.assertEqual((len(got), got.discount.min()), (4, 1))

  def test_a_certain_finding_on_a_worker_leaves_nothing(self):
    self.go_on(3)
    flags = '--tolerance=0.1', '--terminate', _DIRECT
    status, _, err = self.run_binary(*flags)
    self.assertEqual(status, 1)
    self.assertIn('goes on after one', err.splitlines()[-1])
    self.assertLen(os.listdir(self.folder), 4)

  def test_workers_never_decide_an_unset_terminate(self):
    self.go_on(0)
    episodes = relabel.load(self.folder / 'in0.npz')
    task = relabel.ConcatLayout(2), relabel.SparseReward(0.1), relabel.Final()
    unset = relabel.Hindsight(*task)
    for transform in (unset, relabel.Chain(unset)):
      pipeline = apache_beam.Pipeline(fn_runner.FnApiRunner())
      source = pipeline | apache_beam.Create([episodes])
      _ = source | relabel.beam.Apply(transform, seed=0)
      with self.assertRaisesRegex(Exception, 'terminate=False'):
        pipeline.run()
    self.assertEqual(relabel.apply(unset, episodes).discount.min(), 1)

  def test_unlike_input_is_named(self):
    other = self.sample.replace(facts={'colour': np.arange(20)})
    relabel.save(other, self.folder / 'in3.npz')
    status, _, err = self.run_binary('--tolerance=0.1', _DIRECT)
    self.assertEqual(status, 1)
    self.assertRegex(err.splitlines()[-1], 'in3.npz: facts/colour')

  @parameterized.parameters(
    ('Unknown command line flag', '--direct_num_workers=2'),
    ('Neither .* knows --only_faild', _DIRECT, '--only_faild'),
    ('invalid int value', _DIRECT, '--direct_num_workers=two'),
    ("--runner=Nope can't be used", '--runner=Nope'),
    ('--direct_num_workers', _DIRECT, '--num_workers=3'),
    ('achieved', _DIRECT, '--achieved_start=99'),
  )
  def test_bad_flags(self, message, *flags):
    status, _, err = self.run_binary('--tolerance=0.1', *flags)
    self.assertEqual(status, 1)
    self.assertRegex(err, message)
    self.assertLen(err.splitlines(), 1)


if __name__ == '__main__':
  absltest.main()
