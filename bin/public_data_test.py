"""Every public sample loads with its episodes, and passes the binaries."""

import contextlib
import io
import os
import pathlib
import tempfile

from absl.testing import absltest, parameterized

import relabel
from bin import relabel_goals, relabel_inspect
from relabel.testing import data

_FIRST_TWO = '--achieved_from=0,1'
# Path, split, episodes, frames, and how to find a goal. Where next observations
# are stored, or it terminated, an episode has one frame more than it has rows.
_SAMPLES = (
  ('earl/*forward.pkl', None, 12, 1290, '--goal_size=6'),
  ('earl/*reverse.pkl', None, 12, 1268, '--goal_size=6'),
  ('fetch/*.npz', None, 10, 510, ''),
  ('tf_agents/door*.tfrecord', None, 11, 1700, _FIRST_TWO),
  ('tf_agents/antmaze*.tfrecord', None, 1, 8, _FIRST_TWO),  # 10 stand alone.
  ('d4rl/*umaze*', None, 2, 1402, _FIRST_TWO),
  ('d4rl/*diverse*', None, 1, 67, _FIRST_TWO),
  ('rlds/bridge', None, 1, 3, '--achieved_from=state'),
  ('bridge', 'train', 25, 250, '--achieved_from=state'),
  ('bridge', 'val', 25, 250, '--achieved_from=state'),
  ('minari/door/human-v2', None, 25, 6729 + 25, _FIRST_TWO),
  ('d3rlpy/*.h5', None, 4512, 99999 + 4511, _FIRST_TWO),
  ('stable_baselines/*.npz', None, 100, 20000, _FIRST_TWO),
  ('imitation/*.npz', None, 56, 11256, _FIRST_TWO),
  ('robomimic/*.hdf5', None, 2, 117 + 2, '--achieved_from=object:0,1,2'),
  ('robomimic/*.hdf5', 'valid', 1, 59 + 1, '--achieved_from=object:0,1,2'),
  ('zarr/pusht.zarr', None, 206, 25650, '--achieved_from=state:2,3'),
  ('lerobot/g1', None, 100, 35965, '--achieved_from=state'),
  ('maniskill/*.h5', None, 2, 102, _FIRST_TWO),
  ('maze2d/*.hdf5', None, 137, 10000 + 136, _FIRST_TWO),
)


@absltest.skipUnless(os.environ.get('RELABEL_DATA'), 'needs public data')
class PublicDataTest(parameterized.TestCase):
  def run_binary(self, binary, *flags):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
      status = binary.run([flag for flag in flags if flag])
    self.assertEqual(status, 0, text.getvalue())
    return text.getvalue()

  def test_every_folder_is_a_sample(self):
    root = pathlib.Path(os.environ['RELABEL_DATA'])
    self.assertContainsSubset(
      [path.name for path in root.iterdir() if path.is_dir()],
      [name.split('/')[0] for name, *_ in _SAMPLES],
    )

  @parameterized.parameters(*_SAMPLES)
  def test_sample(self, name, split, episodes, frames, goal):
    path = pathlib.Path(os.environ['RELABEL_DATA'], name)
    with data.caught():
      got = relabel.load(path, split=split)
    self.assertEqual((len(got), got.num_frames), (episodes, frames))
    flags = f'--input={path}', split and f'--split={split}'
    report = self.run_binary(relabel_inspect, *flags)
    self.assertIn(f'{frames:,}', report)
    self.assertNotIn('previous_actions', report)
    with tempfile.TemporaryDirectory() as folder:
      output = os.path.join(folder, 'out.npz')
      # Only the tolerance of an added goal can't be worked out.
      tolerance = '--tolerance=1e-6' * goal.startswith('--achieved_from')
      more = f'--output={output}', tolerance, '--seed=0', goal
      self.run_binary(relabel_goals, *flags, *more)
      made = relabel.load(output)
    self.assertGreater(len(made), episodes)  # The originals, and copies.
    self.assertEqual(set(made.facts['source_id']), set(got.facts['source_id']))


if __name__ == '__main__':
  absltest.main()
