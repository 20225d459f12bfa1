"""Clips, against a plain decoding of the whole file."""

import pathlib
import tempfile

import av
import numpy as np
from absl.testing import absltest, parameterized

from relabel.formats.containers import videos
from relabel.testing import films


class ClipTest(parameterized.TestCase):
  @parameterized.product(
    codec=('libx264', 'libx265', 'libsvtav1'), keyframe_every=(2, 7)
  )
  def test_any_rows_are_exact(self, codec, keyframe_every):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    path, rng = pathlib.Path(folder, 'a.mp4'), np.random.default_rng(0)
    scene = rng.integers(256, size=(64, 94, 3), dtype=np.uint8)
    images = [scene[:, i : i + 64].copy() for i in range(30)]
    films.write(path, images, codec, keyframe_every)
    with av.open(str(path)) as file:
      frames = file.decode(video=0)
      want = np.stack([frame.to_ndarray(format='rgb24') for frame in frames])
    video = videos.Video(str(path), 'a.mp4')
    for start in range(30):
      clip = video.clip(0, (start / 10, 3.0), 30 - start)
      np.testing.assert_array_equal(clip.read(np.array([0]))[0], want[start])
      rows = rng.integers(len(clip), size=4)
      np.testing.assert_array_equal(clip.read(rows), want[start + rows])
    np.testing.assert_array_equal(
      video.clip(0, (0.3, 2), 17).read(), want[3:20]
    )


if __name__ == '__main__':
  absltest.main()
