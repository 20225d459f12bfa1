"""Films of episodes, as GIF or MP4. Imports Pillow and PyAV on use."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import atomic

_LIBRARIES = {'.gif': 'PIL', '.mp4': 'av'}
_USUAL_RATE = 25


def prepare(path: str) -> None:
  """Checks that a film can be written. Call it before MuJoCo is imported."""
  ending = os.path.splitext(path)[1].lower()
  if ending not in _LIBRARIES:
    raise errors.InputError(f'{path} is no film. End its name in .gif or .mp4.')
  if not importlib.util.find_spec(_LIBRARIES[ending]):
    raise errors.InputError(
      f'A {ending} film needs a library. In a clone, run: pip install '
      '".[video]"'
    )
  if sys.platform == 'linux' and not os.environ.get('DISPLAY'):
    os.environ.setdefault('MUJOCO_GL', 'egl')  # Its default needs a display.


def picture(env: Any) -> np.ndarray:
  """Returns what an environment shows now, as uint8 [height, width, 3]."""
  try:
    image = np.array(env.render())
  except NotImplementedError:
    image = np.array(None)
  except Exception as error:  # Each graphics library has its own kinds.
    raise cannot_render(error) from error
  if image.ndim != 3 or image.shape[2] not in (3, 4) or image.dtype != np.uint8:
    raise errors.InputError(
      'The environment draws no pictures. Leave out '
      f'{errors.option("video")}, or give it a `render` that returns uint8 '
      "[height, width, 3] with render_mode='rgb_array'."
    )
  return image[..., :3]


def cannot_render(error: Exception) -> errors.InputError:
  return errors.InputError(
    f"The environment can't render here ({error!r:.200}). With no display, "
    'MuJoCo needs EGL: on Debian or Ubuntu, run `apt-get install libegl1 '
    'libgl1-mesa-dri`, and set MUJOCO_GL=egl. Or leave out '
    f'{errors.option("video")}.'
  )


def rate(env: Any) -> float:
  """Returns the pictures per second that show an environment in real time."""
  metadata = getattr(getattr(env, 'gym', None), 'metadata', {})
  return metadata.get('render_fps') or _USUAL_RATE


def write(
  pictures: Iterable[np.ndarray], path: str, per_second: float, overwrite: bool
) -> None:
  """Writes a film in the format that the ending of `path` names."""
  encode = _gif if path.lower().endswith('.gif') else _mp4
  with atomic.replacing(path, overwrite) as draft:
    encode(iter(pictures), draft, per_second)


def _gif(pictures: Iterator[np.ndarray], path: str, per_second: float) -> None:
  from PIL import Image

  images = map(Image.fromarray, pictures)
  # Browsers slow down a GIF whose pictures last under 20 milliseconds.
  duration = max(20, round(1000 / per_second))
  next(images).save(
    path, 'GIF', save_all=True, append_images=images, duration=duration, loop=0
  )


def _mp4(pictures: Iterator[np.ndarray], path: str, per_second: float) -> None:
  import av

  with av.open(path, 'w', format='mp4') as film:
    stream: Any = film.add_stream('h264', rate=max(1, round(per_second)))
    stream.pix_fmt = 'yuv420p'
    for index, image in enumerate(pictures):
      if not index:  # This pixel format needs even sizes.
        stream.height, stream.width = (n + n % 2 for n in image.shape[:2])
      film.mux(stream.encode(av.VideoFrame.from_ndarray(image, 'rgb24')))
    film.mux(stream.encode())
