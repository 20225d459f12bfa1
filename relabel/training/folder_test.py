"""A run's folder, under an awkward name and on a full disk."""

import os
import pathlib
import resource
from unittest import mock

from absl.testing import absltest

from relabel.episodes import errors
from relabel.testing import data
from relabel.training import curves, folder, settings, tasks


class FolderTest(absltest.TestCase):
  def test_resumes_after_a_full_disk_under_a_name_like_a_pattern(self):
    root = pathlib.Path(self.create_tempdir().full_path)
    run, lines = root / 'run[1]', []
    other = root / 'run1/checkpoint'
    self.enter_context(data.caught())
    self.enter_context(mock.patch.object(curves, 'can_plot', lambda: False))

    def train(steps):
      how = settings.Settings(
        steps=steps,
        initial_steps=20,
        updates=1,
        eval_every=100,
        eval_episodes=1,
        capacity=50_000,
        hidden=(4,),
        batch_size=4,
      )
      task = tasks.bit_flipping(4)
      folder.train(task, how, str(run), resume=True, say=lines.append)
      return sorted(os.listdir(run / 'checkpoint'))

    first = train(50)
    other.mkdir(parents=True)
    for name in first:
      (other / name).touch()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
      with self.assertRaisesRegex(errors.InputError, 'written: File too large'):
        train(150)
    finally:
      resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    self.assertCountEqual(os.listdir(run / 'checkpoint'), first)

    lines.clear()
    last = train(150)
    self.assertNotIn('from step 0 ', lines[0])
    self.assertEqual(set(first) & set(last), {'checkpoint'})
    self.assertCountEqual(os.listdir(other), first)


if __name__ == '__main__':
  absltest.main()
