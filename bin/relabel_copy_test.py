import contextlib
import io
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from bin import relabel_copy

_DATA = pathlib.Path(__file__).absolute().parent.parent / 'testdata'
_SAMPLE = _DATA / 'tabletop.npz'


class RelabelCopyTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.output = self.folder / 'out.npz'

  def copy(self, inputs, *flags):
    """Returns the exit status, and all that was printed."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
      status = relabel_copy.run(
        [f'--input={inputs}', f'--output={self.output}', *flags]
      )
    return status, out.getvalue()

  def assert_refused(self, message, inputs, *flags):
    status, out = self.copy(inputs, *flags)
    self.assertEqual(status, 1)
    self.assertRegex(out, rf'\Arelabel-copy: error: .*{message}.*\n\Z')

  @parameterized.parameters('format_v1.npz', 'tabletop_transitions.pkl')
  def test_a_copy_is_what_save_writes(self, name):
    self.assertEqual(self.copy(_DATA / name)[0], 0)
    relabel.save(relabel.load(_DATA / name), self.folder / 'want.npz')
    self.assertEqual(
      self.output.read_bytes(), (self.folder / 'want.npz').read_bytes()
    )

  def test_merging_into_an_input_keeps_ids_apart(self):
    self.copy(_SAMPLE)
    status, out = self.copy(f'{self.output},{_SAMPLE}', '--overwrite')
    got, one = relabel.load(self.output), relabel.load(_SAMPLE)
    self.assertEqual(status, 0)
    self.assertIn(f'{2 * len(one)} episodes', out)
    np.testing.assert_array_equal(got.reward, np.tile(one.reward, 2))
    self.assertLen(set(got.facts['id']), 2 * len(one))

  def test_a_users_own_words_are_never_taken_for_flags(self):
    self.assert_refused('(?<!-)boundary_terminates: No', 'boundary_terminates')
    self.output = self.folder / 'my salvage=True file.npz'
    self.output.write_text('old')
    self.assert_refused('my salvage=True file.npz exists. Pass --over', _SAMPLE)

  def test_the_output_is_checked_first(self):
    self.output.write_text('old')
    self.assert_refused('out.npz exists. Pass --overwrite to', 'missing.npz')
    self.assert_refused('missing.npz: No such', 'missing.npz', '--overwrite')
    self.assertEqual(self.output.read_text(), 'old')

  def test_files_that_differ(self):
    inputs = f'{_SAMPLE},{_DATA}/format_v1.npz'
    self.assert_refused('format_v1.npz: .* in .*tabletop.npz', inputs)
    self.assertFalse(self.output.exists())

  @parameterized.parameters('tabletop.npz', 'tabletop_transitions.pkl')
  def test_a_cut_file(self, name):
    (self.folder / name).write_bytes((_DATA / name).read_bytes()[:-100])
    self.assert_refused(f'{name}: .*cut short', self.folder / name)

  @parameterized.parameters('observation', 'action', 'reward', 'discount')
  def test_nan_is_refused_by_the_job_but_not_by_load(self, field):
    episodes, path = relabel.load(_SAMPLE), self.folder / 'in.npz'
    column = getattr(episodes, field).copy()
    column[episodes.starts[2] + 1] = np.nan
    relabel.save(episodes.replace(**{field: column}), path)
    self.assertLen(relabel.load(path), len(episodes))
    self.assert_refused(f'in.npz: {field} is NaN in episode 2, frame 1', path)

  def test_boundary_terminates(self):
    path = self.folder / 'in.npz'
    rows = dict.fromkeys(('observation', 'action', 'reward'), (0.0, 1.0))
    np.savez(
      path, step_type=[0, 2], next_step_type=[2, 0], discount=[1, 0], **rows
    )
    _, out = self.copy(path, '--boundary_terminates')
    self.assertIn('discount 0 on the boundary frame only: 1', out)
    self.assertEqual(relabel.load(self.output).discount.tolist(), [0, 1])


if __name__ == '__main__':
  absltest.main()
