"""The random state of a `GoalSampler`: a seed, a worker and a batch number."""

import hashlib
import operator
import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, versions

_VERSION = 2
_END = sys.maxsize


def key(*parts: int | str) -> int:
  """Returns 63 random bits that depend only on the arguments."""
  digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
  return int.from_bytes(digest, 'little') >> 1


class Stream:
  """Gives each batch a key of its own, in any thread and with no lock.

  Args:
    seed: The sampler's.
    worker: Tells apart the processes that share the seed.
    batch: How many batches have been drawn.
    is_chosen: Whether `for_worker` made it for another process, in which it
      then takes no fresh seed.
    pid: The process whose stream it is; by default this one.
  """

  def __init__(
    self,
    seed: int,
    worker: int = 0,
    batch: int = 0,
    is_chosen: bool = False,
    pid: int | None = None,
  ) -> None:
    self.seed, self.worker, self.is_chosen = int(seed), worker, is_chosen
    self._pid = pid or os.getpid()
    # One `next` of a range's iterator can't be interrupted by another thread.
    self._numbers = iter(range(batch, _END))
    self._elsewhere: dict[int, Stream] = {}

  @property
  def batch(self) -> int:
    return _END - operator.length_hint(self._numbers)

  def arguments(self) -> tuple[int, int, int, bool, int]:
    """Returns the arguments that make a copy of the stream as it is now."""
    return self.seed, self.worker, self.batch, self.is_chosen, self._pid

  def next_key(self) -> int:
    return key(self.seed, self.worker, next(self._numbers))

  def here(self) -> 'Stream':
    """Returns this stream, or in another process one with draws of its own."""
    if (pid := os.getpid()) == self._pid:
      return self
    if pid not in self._elsewhere:
      worker = torch_worker() or (
        self.worker if self.is_chosen else secrets.randbits(63)
      )
      other = Stream(self.seed, worker, self.batch, self.is_chosen)
      self._elsewhere.setdefault(pid, other)
    return self._elsewhere[pid]

  def state(self, frames: int) -> dict[str, int]:
    """Returns the `state` of a sampler of so many frames."""
    numbers = {'seed': self.seed, 'worker': self.worker, 'batch': self.batch}
    return {'version': _VERSION, 'frames': frames, **numbers}

  def resumed(self, state: Mapping[str, int], frames: int) -> 'Stream':
    """Returns the stream of a `state`, which must be of so many frames."""
    if not isinstance(state, Mapping) or 'version' not in state:
      raise errors.InputError("Assign what a sampler's `state` gave.")
    versions.check('the state', state['version'], _VERSION)

    def read(name: str) -> int:
      number = np.array(state.get(name)).tolist()
      return errors.whole_number(f"The state's {name}", number, 0)

    if read('frames') != frames:
      raise errors.InputError(
        f'The state is that of a sampler of {read("frames"):,} frames, but '
        f'this one has {frames:,}. Resume on the same data.'
      )
    seed, worker = read('seed'), read('worker')
    if read('version') == 1:  # It counted blocks of rows. Each gets a new seed.
      seed, batch = key(seed, *map(read, ('block', 'size', 'used'))), 0
    else:
      batch = read('batch')
    return Stream(seed, worker, batch, self.is_chosen)


def torch_worker() -> int:
  """Returns a number from a `DataLoader` worker's seed; elsewhere 0."""
  # PyTorch seeds its workers anew at each epoch, from its own seed.
  torch_data: Any = sys.modules.get('torch.utils.data')
  info = torch_data and torch_data.get_worker_info()
  return info.seed + 1 if info else 0
