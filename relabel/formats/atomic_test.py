"""Tests which files `save` replaces."""

import pathlib

import numpy as np
import scipy.io
from absl.testing import absltest, parameterized

import relabel
from relabel.testing import data


def _write_as_another_program(path):
  arrays = {'obs': np.zeros((3, 2)), 'acs': np.zeros((3, 1))}
  if path.suffix == '.npz':
    np.savez(path, **arrays)
  elif path.suffix == '.mat':
    scipy.io.savemat(path, arrays)
  else:
    from tf_agents.utils import example_encoding_dataset as stock

    spec = stock.parse_encoded_spec_from_file(f'{path}.spec')
    stock.encode_spec_to_file(f'{path}.spec', spec)


class OverwriteTest(parameterized.TestCase):
  @parameterized.parameters('a.npz', 'a.mat', 'a.tfrecord')
  def test_by_default_only_what_relabel_wrote_is_replaced(self, name):
    path = pathlib.Path(self.create_tempdir().full_path, name)
    path.touch()  # As `tempfile` leaves it.
    relabel.save(data.line([0, 1]), path)
    relabel.save(data.line([0, 1, 2]), path)
    with self.assertRaisesRegex(relabel.InputError, 'exists'):
      relabel.save(data.line([0, 1]), path, overwrite=False)
    self.assertEqual(relabel.load(path).num_frames, 3)
    _write_as_another_program(path)
    before = path.read_bytes()
    with self.assertRaisesRegex(relabel.InputError, 'overwrite=True'):
      relabel.save(data.line([0, 1]), path)
    self.assertEqual(path.read_bytes(), before)
    relabel.save(data.line([0, 1]), path, overwrite=True)
    self.assertEqual(relabel.load(path).num_frames, 2)


if __name__ == '__main__':
  absltest.main()
