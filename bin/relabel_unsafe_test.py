import contextlib
import io
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_goals, relabel_unsafe
from relabel.testing import data


class RelabelUnsafeTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    self.input, self.output = folder / 'in.npz', folder / 'out.npz'
    self.want = folder / 'want.npz'
    self.files = [f'--input={self.input}', f'--output={self.output}']

  def write(self, kind, dtype=np.float32):
    episodes = data.World(0, kind, dtype).episodes([1, 4, 9] * 10)
    relabel.save(episodes, self.input)
    return episodes

  def call(self, *flags, binary=relabel_unsafe):
    """Returns the exit status, and all that was printed."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
      status = binary.run([*self.files, *flags])
    return status, out.getvalue()

  def assert_wrote(self, episodes):
    relabel.save(episodes, self.want)
    self.assertEqual(self.output.read_bytes(), self.want.read_bytes())

  @parameterized.parameters(
    ('dict', {}),
    ('dict', {'horizon': 4, 'mode': 'exp', 'decay': 0.5}),
    ('flat', {'key': 0, 'horizon': 3, 'mode': 'linear'}),
    ('flat', {'key': -5, 'every_violation': True}),
  )
  def test_writes_what_the_library_gives(self, kind, options):
    episodes = self.write(kind)
    status, out = self.call(*[f'--{k}={v}' for k, v in options.items()])
    self.assertEqual(status, 0, out)
    self.assertIn('30 episodes', out)
    self.assert_wrote(relabel.apply(relabel.UnsafeLabels(**options), episodes))

  def test_a_second_pass_starts_from_the_raw_labels_in_the_file(self):
    episodes = self.write('dict')
    self.call('--horizon=5', '--every_violation')
    self.files[0] = f'--input={self.output}'
    self.assertRegex(self.call()[1], 'exists. Pass --overwrite')
    self.assertEqual(self.call('--every_violation', '--overwrite')[0], 0)
    transform = relabel.UnsafeLabels(every_violation=True)
    self.assert_wrote(relabel.apply(transform, episodes))

  def test_a_file_of_copies_warns(self):
    self.write('dict')
    self.call('--tolerance=0', '--audit=off', binary=relabel_goals)
    self.output.replace(self.input)
    status, out = self.call()
    self.assertEqual(status, 0)
    self.assertRegex(out, 'relabel-unsafe: warning: .*relabeled copies')

  @parameterized.parameters(
    ('dict', '--key=crashed', 'no array .crashed.*task_agn_rew'),
    ('dict', '--key=0', 'no column 0'),
    ('flat', '--horizon=2', 'one flat array'),
    ('flat', '--key=1', 'holds 2'),
    ('dict', '--horizon=0', '--horizon'),
    ('dict', '--mode=step', r'constant\|exp\|linear'),
    ('dict', '--mode=linear', 'int32.*float32'),
    ('dict', '--decay=0.5', '--decay has no use with --mode=constant'),
    ('dict', '--mode=exp --decay=2', '--decay'),
    ('dict', '--mode=exp --decay=nan', 'decay'),
  )
  def test_bad_input_is_one_line(self, kind, flags, message):
    self.write(kind, np.int32)
    status, out = self.call(*flags.split())
    self.assertEqual(status, 1)
    self.assertRegex(out, rf'\Arelabel-unsafe: error: .*{message}.*\n\Z')
    self.assertFalse(self.output.exists())

  def test_loads_no_tensorflow(self):
    self.write('dict')
    code = (
      f'import sys; sys.path[:] = {sys.path!r}; from bin import relabel_unsafe;'
      'sys.exit(relabel_unsafe.run() or "tensorflow" in sys.modules)'
    )
    subprocess.run([sys.executable, '-c', code, *self.files], check=True)
    self.assertLen(relabel.load(self.output), 30)


if __name__ == '__main__':
  absltest.main()
