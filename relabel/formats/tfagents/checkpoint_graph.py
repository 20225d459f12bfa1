"""Finds a replay buffer, and its nest, in the object graph of a checkpoint."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from relabel.episodes import errors, nest, structure
from relabel.episodes.frames import Frames
from relabel.formats import support

_MEMBERS = {'_data_table', '_id_table', '_last_id'}
_REQUIRED = {'step_type', 'next_step_type', 'discount'}
_BY_HAND = 'Restore it with `common.Checkpointer`, and call `read_episodes`.'
_MAX_GAP = 64  # Empty members of a tuple, which a checkpoint leaves out.


class SavedBuffer(NamedTuple):
  """The keys of the tensors of a `TFUniformReplayBuffer`."""

  frames: Frames
  ids: str
  last_id: str


def find(nodes: Sequence[Any]) -> SavedBuffer:
  """Returns the one buffer among the nodes of a `TrackableObjectGraph`."""
  edges = [{c.local_name: c.node_id for c in node.children} for node in nodes]
  if not edges or not all(
    0 <= child < len(edges) for node in edges for child in node.values()
  ):
    raise errors.InputError('Its object graph is broken. Save it again.')
  names, queue = {0: ''}, collections.deque([0])
  while queue:
    parent = queue.popleft()
    for name, child in edges[parent].items():
      if child not in names:
        names[child] = f'{names[parent]}/{name}'[:200].lstrip('/')
        queue.append(child)
  found = [node for node in names if edges[node].keys() >= _MEMBERS]
  if not found:
    raise errors.InputError(
      f'It holds {", ".join(list(edges[0])[:12]) or "nothing"}, but no '
      'TFUniformReplayBuffer. Pass the folder that the buffer was saved to; '
      'restore a buffer of another class, and call `read_episodes`.'
    )
  if len(found) > 1:
    raise errors.InputError(
      f'It holds {len(found)} buffers: {", ".join(names[n] for n in found)}. '
      'Restore the one you want with `common.Checkpointer`, and call '
      '`read_episodes`.'
    )
  members = edges[found[0]]
  data, ids = (edges[members[t]] for t in ('_data_table', '_id_table'))
  if '_storage' not in data.keys() & ids.keys():
    raise errors.InputError(f'Its buffer has a table_fn of its own. {_BY_HAND}')
  count = 0

  def describe(node: int, depth: int) -> Any:
    nonlocal count
    count += 1
    support.check_limit('levels of nesting', depth, support.MAX_DEPTH)
    support.check_limit('arrays and nests', count, 2 * support.MAX_COLUMNS)
    for attribute in nodes[node].attributes:
      if attribute.name == 'VARIABLE_VALUE':
        return attribute.checkpoint_key
    kind, children = _container(edges[node])
    items = {key: describe(child, depth + 1) for key, child in children.items()}
    if kind != 'tuple':
      return {'type': kind, 'name': 'Fields', 'items': list(items.items())}
    size = max(map(int, items), default=-1) + 1
    empty = {'type': 'tuple', 'items': []}
    return {
      'type': kind,
      'items': [items.get(str(i), empty) for i in range(size)],
    }

  def keys(node: int) -> nest.Nest:
    return structure.build(describe(node, 1), str)

  fields = edges[data['_storage']]
  if not fields.keys() >= _REQUIRED:
    held = [name for name in fields if not name.isdigit()] or ['plain tensors']
    raise errors.InputError(
      f'Its buffer holds {", ".join(held[:12])}, not a Trajectory. Restore it, '
      'and pass its frames to `Episodes.from_trajectory`.'
    )
  frames = [keys(fields[f]) if f in fields else () for f in Frames._fields]
  return SavedBuffer(
    Frames(*frames), keys(ids['_storage']), keys(members['_last_id'])
  )


def _container(children: dict[str, int]) -> tuple[str, dict[str, int]]:
  """Tells a container's type from its edges, and drops those that repeat."""
  numbered = {
    key: child
    for key, child in children.items()
    if key.isdecimal() and len(key) < 9 and str(int(key)) == key
  }
  named = {k: child for k, child in children.items() if k not in numbered}
  if not named and all(int(k) < len(numbered) + _MAX_GAP for k in numbered):
    return 'tuple', numbered
  # A named tuple lists each member under its name, and under its position.
  if sorted(named.values()) == sorted(numbered.values()):
    return 'namedtuple', named
  return 'dict', children
