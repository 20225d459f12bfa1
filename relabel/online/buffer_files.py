"""The file of a `GoalBuffer`: a zip of small archives, with no pickle in it.

The member `goal_buffer` holds the settings and all else but the stored frames.
The members `0`, `1` and so on hold runs of those frames, oldest first.
"""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from typing import Any

from relabel.episodes import archive, errors
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import saving, snapshots

_VERSION = 2
_HEAD = 'goal_buffer'


def write(file: Any, settings: str, core: buffer_lib.BufferCore | None) -> None:
  """Writes to a path or an open file. `core` is None before the first use."""
  head: dict[str, Any] = {'settings': settings}
  with contextlib.ExitStack() as stack:
    members = stack.enter_context(zipfile.ZipFile(file, 'w'))
    pieces = []
    if core:
      stack.enter_context(core.lock)
      state = saving.snapshot(core)
      pieces = list(snapshots.pieces(state['store']))
      state['store'] = snapshots.head(state['store'])
      head.update(core=state, like=core.store.like, pieces=len(pieces))
    for name, part in [(_HEAD, head), *enumerate(pieces)]:
      members.writestr(str(name), archive.dumps(part, _VERSION))


@contextlib.contextmanager
def reading(file: Any) -> Iterator[tuple[dict[str, Any], Iterator[Any]]]:
  """Checks a whole file, and yields its head and an iterator of its pieces."""
  with contextlib.ExitStack() as stack:
    try:
      members = stack.enter_context(zipfile.ZipFile(file))
      # Damage must be found before a buffer gives up what it holds.
      if damaged := members.testzip():
        raise zipfile.BadZipFile(f'its part {damaged} is damaged')
      head = archive.loads(members.read(_HEAD), _VERSION)
      parts = [members.getinfo(str(i)) for i in range(head.get('pieces', 0))]
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
      raise errors.InputError(
        f'{file} is not a whole file from GoalBuffer.save ({error}). For a '
        'file of episodes, call buffer.add_episodes(relabel.load(path)).'
      ) from error
    yield head, (archive.loads(members.read(x), _VERSION) for x in parts)


def is_buffer_file(path: str) -> bool:
  if not (os.path.isfile(path) and zipfile.is_zipfile(path)):
    return False
  with zipfile.ZipFile(path) as members:
    return _HEAD in members.namelist()
