"""Writes small videos, with the settings that LeRobot uses."""

import os
from collections.abc import Sequence
from typing import Any

import av
import numpy as np


def write(
  path: os.PathLike[str],
  images: Sequence[np.ndarray],
  codec: str = 'libx264',
  keyframe_every: int = 2,
) -> None:
  """Encodes RGB images, or 12-bit codes without loss, at 10 frames a second."""
  is_depth = images[0].ndim == 2
  options = {'g': str(keyframe_every)}
  if codec == 'libx265':
    options['x265-params'] = 'log-level=none' + ':lossless=1' * is_depth
  with av.open(os.fspath(path), 'w') as video:
    stream: Any = video.add_stream(codec, 10, options=options)
    stream.height, stream.width = images[0].shape[:2]
    stream.pix_fmt = 'gray12le' if is_depth else 'yuv420p'
    for image in images:
      layout = 'gray12le' if is_depth else 'rgb24'
      video.mux(stream.encode(av.VideoFrame.from_ndarray(image, layout)))
    video.mux(stream.encode())
