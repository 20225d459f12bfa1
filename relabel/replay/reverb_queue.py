"""Takes whole episodes out of a Reverb queue.

Reverb's sampler can't be given a time limit or be interrupted, and the server
forgets an item as it sends it. So a thread receives the items, and they wait
here until they are stored.
"""

import collections
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments
from relabel.episodes.episodes import Episodes
from relabel.replay import specs

_PATIENCE = 10  # Seconds.
# For each queue: the items that have arrived; locks to receive and to store.
_ARRIVED: Any = weakref.WeakKeyDictionary()


def drain(queue: Any, add: Callable[[Episodes], None]) -> int:
  """Calls `add` with each episode that the table gives now, and counts them."""
  fresh: Any = collections.deque(), threading.Lock(), threading.RLock()
  items, lock, storing = _ARRIVED.setdefault(queue, fresh)
  spec, count = specs.Spec(queue.data_spec), 0
  failures = []
  try:
    if _ready(queue) or lock.locked():
      _receive(queue, items, lock)
  except Exception as error:
    failures.append(error)
  with storing:
    while items:
      try:
        frames = spec.pack(items[0])
        split = fragments.split(frames, np.array([len(frames.step_type)]))
        add(episodes_lib.from_split(split))
        count += len(split.lengths)
      except Exception as error:  # A refused episode costs no other.
        failures.append(error)
      items.popleft()
  if failures:
    raise failures[0]
  return count


def _ready(queue: Any) -> int:
  """Returns how many items the table's rate limiter would let go at once."""
  import reverb

  table, length = queue._table_name, queue._sequence_length
  try:
    info = queue.py_client.server_info(_PATIENCE)[table]
  except reverb.DeadlineExceededError:
    raise _silent(queue) from None
  if length is not None or info.max_times_sampled != 1:
    raise errors.InputError(
      f'The table {table!r} is no queue of whole episodes. Make it with '
      'reverb.Table.queue, and its buffers with sequence_length=None.'
    )
  limiter = info.rate_limiter_info  # As in Reverb's RateLimiter::CanSample.
  earned = limiter.insert_stats.completed * limiter.samples_per_insert
  allowed = earned - limiter.sample_stats.completed - limiter.min_diff
  spare = info.current_size - max(limiter.min_size_to_sample - 1, 0)
  return int(max(min(allowed, spare), 0))


def _receive(queue: Any, items: collections.deque[Any], lock: Any) -> None:
  done: futures.Future[None] = futures.Future()

  def work() -> None:
    try:
      with lock:
        if count := _ready(queue):
          for item in queue.py_client.sample(
            queue._table_name, count, emit_timesteps=False
          ):
            items.append(item.data)
      done.set_result(None)
    except Exception as error:
      done.set_exception(error)

  threading.Thread(target=work, daemon=True).start()
  seen = len(items)
  while not futures.wait([done], _PATIENCE).done:
    if seen == len(items):
      raise _silent(queue)
    seen = len(items)
  done.result()


def _silent(queue: Any) -> errors.InputError:
  return errors.InputError(
    f'The Reverb server at {queue.py_client.server_address} has sent nothing '
    f'for {_PATIENCE} seconds. Check that it runs and that nothing else reads '
    'the queue, and drain again.'
  )
