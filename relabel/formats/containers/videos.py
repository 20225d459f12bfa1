"""Finds the frames of an episode's rows in an MP4 file, and decodes them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors
from relabel.formats import support
from relabel.formats.containers import decoders

_DEPTH_BITS = 12
_TOLERANCE = 1e-4  # The seconds by which LeRobot lets a frame miss its row.


class Depth(NamedTuple):
  """How 12-bit codes stand for depths. Lengths are in meters."""

  depth_min: float = 0.01
  depth_max: float = 10.0
  shift: float = 3.5
  use_log: bool = True

  def millimeters(self) -> np.ndarray:
    """Returns the depth of each code, rounded in float32 as LeRobot does."""
    low, high = self.depth_min, self.depth_max
    if self.use_log:
      low, high = math.log(low + self.shift), math.log(high + self.shift)
    codes = np.arange(1 << _DEPTH_BITS, dtype=np.float32)
    meters = codes * ((high - low) / (len(codes) - 1)) + low
    if self.use_log:
      meters = np.exp(meters) - self.shift
    meters = meters.clip(self.depth_min, self.depth_max)
    return (meters * 1000).round().clip(0, 65535).astype(np.uint16)


class _Index(NamedTuple):
  ticks: np.ndarray  # When each frame is shown, in rising order.
  keys: np.ndarray  # The ticks of the keyframes.
  tick: float  # The seconds in a tick.
  period: float  # The usual seconds between frames.
  bits: int  # In each channel of a pixel.
  is_whole: bool
  size: tuple[int, int]  # The height and the width.


class Video:
  """An MP4 file, which may hold many episodes.

  It is a `cameras.Reel`, whose rows are the frames in the order of showing.

  Attributes:
    path: Where it is.
    name: What messages call it.
    depth: How its pixels stand for depths, or None for colors.
  """

  def __init__(self, path: str, name: str, depth: Depth | None = None) -> None:
    self.path, self.name, self.depth = path, name, depth

  @contextlib.contextmanager
  def _opened(self) -> Iterator[tuple[Any, Any]]:
    av = support.require('av', 'lerobot')
    # With the format fixed, a playlist can't lead to other files or to hosts.
    with (
      support.reading(self.name),
      open(self.path, 'rb', buffering=0) as file,
      av.open(file, format='mp4') as container,
    ):
      streams = container.streams.video
      if not streams or streams[0].codec_context is None:
        raise errors.InputError(
          f'{self.name} has no video stream that PyAV can decode. Encode it '
          'as H.264, HEVC or AV1.'
        )
      yield container, streams[0]

  @functools.cached_property
  def _index(self) -> _Index:
    """Lists the frames from the file's packets, without decoding them."""
    shown, keys, count = [], [], 0
    with self._opened() as (container, stream):
      for packet in container.demux(stream):
        if packet.pts is not None and not packet.is_corrupt:
          count += 1
          if packet.is_keyframe:
            keys.append(packet.pts)
          if not packet.is_discard:
            shown.append(packet.pts)
      ticks, tick = np.unique(np.array(shown, np.int64)), stream.time_base
      gap = np.median(np.diff(ticks)) if len(ticks) > 1 else 1
      return _Index(
        ticks,
        np.sort(keys),
        float(tick),
        float(gap) * float(tick),
        stream.format.components[0].bits if stream.format else 8,
        count >= stream.frames,
        (stream.height, stream.width),
      )

  @property
  def frame_type(self) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the dtype of a decoded frame."""
    if self.depth is not None and self._index.bits > 8:
      return (*self._index.size, 1), np.dtype(np.uint16)
    return (*self._index.size, 3), np.dtype(np.uint8)

  def opened(self) -> contextlib.AbstractContextManager[Any]:
    """Borrows a decoder for `read`, which stays open for later calls."""
    # A decoder holds up to 16 frames for reference, and the file's index.
    size = 32 * math.prod(self._index.size) + 64 * len(self._index.ticks)
    return decoders.POOL.borrowed(self, size, self._unthreaded)

  @contextlib.contextmanager
  def _unthreaded(self) -> Iterator[tuple[Any, Any]]:
    """Opens a decoder without threads, which decode ahead in vain at a seek."""
    with self._opened() as (container, stream):
      stream.codec_context.thread_count = 1
      yield container, stream

  def read(self, file: Any, rows: list[int]) -> Iterator[np.ndarray]:
    """Decodes strictly rising rows, with a decoder from `opened`."""
    with support.reading(self.name):
      yield from self._decode(file, self._index.ticks[rows].tolist())

  def rows(self, ticks: np.ndarray) -> np.ndarray:
    """Returns the rows of the frames that are shown at `ticks`."""
    return self._index.ticks.searchsorted(ticks)

  @property
  def has_depths(self) -> bool:
    """Whether frames are decoded to millimeters, which takes 12-bit codes."""
    return self.depth is not None and self._index.bits == _DEPTH_BITS

  def clip(
    self,
    episode: int,
    span: tuple[float, float],
    rows: int,
    times: np.ndarray | None = None,
  ) -> 'Clip':
    """Gives each row of an episode a frame from the episode's own time span.

    If the span has as many frames as the episode has rows, frame k belongs to
    row k. If it has more, each row's time must be that of a frame.

    Args:
      episode: Its index, for messages.
      span: The second of its first frame, and that of the frame after its last.
      rows: How many rows it has.
      times: [rows], the seconds of each row since the start of the span.
    """
    index = self._index
    # Half a period absorbs the rounding of a span that is a sum of durations.
    edges = (np.array(span) - index.period / 2) / index.tick
    first, stop = index.ticks.searchsorted(np.ceil(edges))
    ticks = index.ticks[first:stop]
    if len(ticks) == rows and (index.is_whole or stop < len(index.ticks)):
      return Clip(self, ticks)
    if len(ticks) > rows and times is not None:
      seconds = ticks * index.tick - span[0]
      slack = _TOLERANCE + np.abs(times) * np.finfo(np.float32).eps
      found = seconds.searchsorted(times - slack).clip(max=len(ticks) - 1)
      if (abs(seconds[found] - times) <= slack).all() and (
        np.diff(found) > 0
      ).all():
        return Clip(self, ticks[found])
    if not index.is_whole:
      raise support.DamageError(self.name, 'it ends before its last frame')
    cause = ''
    if len(ticks) > rows:
      cause = ', and the timestamps do not say which frame is whose'
    raise errors.InputError(
      f'Episode {episode} has {rows:,} rows, but its clip in {self.name} has '
      f'{len(ticks):,} frames{cause}. Encode one frame for each row, or leave '
      f'{errors.option("videos")} out to load the rows alone.'
    )

  def images(self, ticks: Iterable[int]) -> Iterator[np.ndarray]:
    """Decodes the frames that are shown at strictly rising ticks."""
    with self._opened() as (container, stream):
      stream.thread_type = 'AUTO'
      yield from self._decode((container, stream), ticks)

  def _decode(
    self, file: tuple[Any, Any], ticks: Iterable[int]
  ) -> Iterator[np.ndarray]:
    index, layout, table = self._index, 'rgb24', None
    if self.depth is not None and index.bits > 8:
      layout = f'gray{index.bits}le'
      table = self.depth.millimeters() if self.has_depths else None
    # Each frame would otherwise set up a conversion of colors of its own.
    colors = support.require('av.video.reformatter', 'lerobot')
    convert = colors.VideoReformatter().reformat
    near = 1.5 * index.period / index.tick
    frames: Iterator[Any] = iter(())
    frame: Any = None
    for tick in ticks:
      key = int(index.keys.searchsorted(tick, 'right')) - 1
      # Seeking pays if it skips a frame.
      if frame is None or (key >= 0 and index.keys[key] > frame.pts + near):
        frame, frames = self._seek(*file, key, tick)
      while frame is not None and frame.pts < tick:
        frame = next(frames, None)
      if frame is None or frame.pts != tick or frame.is_corrupt:
        raise ValueError(
          f"its frame at {tick * index.tick:.3f} s can't be decoded"
        )
      image = convert(frame, format=layout).to_ndarray()
      image = image if table is None else table[image]
      yield image.reshape(frame.height, frame.width, -1)

  def _seek(
    self, container: Any, stream: Any, key: int, tick: int
  ) -> tuple[Any, Iterator[Any]]:
    """Returns a frame no later than `tick`, and the frames that follow it."""
    # FFmpeg seeks by the time of decoding. Where frames are stored out of
    # order, as in HEVC, it may land too late, so earlier keyframes are tried.
    back = 1
    while True:
      start = self._index.keys[key] if key >= 0 else -(1 << 31)
      container.seek(int(start), stream=stream)
      frames = container.decode(stream)
      frame = next(frames, None)
      if key < 0 or (frame is not None and frame.pts <= tick):
        return frame, frames
      key, back = key - back, 2 * back


@dataclasses.dataclass(frozen=True, eq=False)
class Clip:
  """One camera's view of one episode. `Video.clip` makes it.

  Attributes:
    video: The file.
    ticks: [rows], when each row's frame is shown, in the file's own unit.
  """

  video: Video
  ticks: np.ndarray

  def __len__(self) -> int:
    return len(self.ticks)

  def read(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Decodes one or more rows, in any order, or by default all of them.

    Returns:
      [rows, height, width, channels]: RGB as uint8, or depths as uint16. A
      row's pixels are the same whichever rows are read with it.
    """
    asked = self.ticks[rows]
    ticks, places = np.unique(asked, return_inverse=True)
    images = self.video.images(ticks.tolist())
    result = stacked(self.video.name, images, len(ticks))
    return result if np.array_equal(ticks, asked) else result[places]


def stacked(name: str, images: Iterator[np.ndarray], rows: int) -> np.ndarray:
  """Stacks an episode's images, once the first shows that they fit."""
  first = next(images)
  size = rows * first.nbytes
  support.check_limit(
    f'bytes in an episode of {name}', size, support.MAX_WHOLE_BYTES
  )
  result = np.empty((rows, *first.shape), first.dtype)
  result[0] = first
  for row, image in zip(range(1, rows), images, strict=True):
    if (image.shape, image.dtype) != (first.shape, first.dtype):
      raise errors.InputError(
        f'The images of {name} differ. Give all one size.'
      )
    result[row] = image
  return result
