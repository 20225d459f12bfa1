"""A model's folder on a full disk."""

import gc
import os
import resource
import sys
from unittest import mock

import numpy as np
from absl.testing import absltest

from relabel.episodes import errors
from relabel.learned import storage


class StorageTest(absltest.TestCase):
  def test_a_full_disk_keeps_the_old_model_and_leaves_no_new_folder(self):
    gc.collect()
    root = self.create_tempdir().full_path
    storage.write(f'{root}/old[1]', {'a': 1}, {}, False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    self.addCleanup(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
    lost = []
    self.enter_context(mock.patch.object(sys, 'unraisablehook', lost.append))
    for name in ('old[1]', 'new'):
      with self.assertRaisesRegex(errors.InputError, 'File too large'):
        storage.write(f'{root}/{name}', {}, {'x': np.zeros(1 << 18)}, True)
    gc.collect()
    self.assertEmpty(lost)  # Each would print a traceback.
    self.assertEqual(os.listdir(root), ['old[1]'])
    self.assertEqual(os.listdir(f'{root}/old[1]'), ['model.npz'])
    self.assertEqual(storage.read(f'{root}/old[1]'), ({'a': 1}, {}))


if __name__ == '__main__':
  absltest.main()
