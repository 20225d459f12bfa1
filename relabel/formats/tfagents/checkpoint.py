"""A `TFUniformReplayBuffer` in a folder of TF-Agents' `common.Checkpointer`."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors, nest, ranges, versions
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.formats import base, guards, support
from relabel.formats.datasets import rlds_minari
from relabel.formats.tfagents import checkpoint_graph, tfrecord_frames

_STATE = 'checkpoint'
_INDEX = '.index'
_INDEX_MAGIC = bytes.fromhex('57fb808b247547db')  # Its last bytes.
_GRAPH = '_CHECKPOINTABLE_OBJECT_GRAPH'
_KEYWORD = 'replay_buffer'
_NOTE = 'buffer.json'
_VERSION = 1
# Not the usual `ckpt`, so that a user's own checkpoint is never replaced.
_PREFIX = 'relabel'


def _detect(source: base.Input) -> bool:
  if source.is_folder:
    return os.path.isfile(os.path.join(source.path, _STATE))
  if len(source.head) < len(_INDEX_MAGIC):
    return False
  with open(source.path, 'rb') as file:
    file.seek(-len(_INDEX_MAGIC), os.SEEK_END)
    return file.read() == _INDEX_MAGIC


def _prefix(source: base.Input) -> str:
  """Returns the path of the checkpoint's files, without their endings."""
  import tensorflow as tf

  path = os.path.abspath(source.path)  # TensorFlow would follow a URL.
  if not source.is_folder:
    return path.removesuffix(_INDEX)
  state = None
  with contextlib.suppress(ValueError, tf.errors.OpError):
    state = tf.train.get_checkpoint_state(path)
  # Only this folder is read: a copy's state may still name the original's.
  name = os.path.basename(state.model_checkpoint_path) if state else ''
  if not name or not os.path.isfile(os.path.join(path, name + _INDEX)):
    fault = f'names {name}, which is missing' if name else 'is damaged'
    raise errors.InputError(
      f'Its file {_STATE} {fault}. Pass the {_INDEX} file of a checkpoint.'
    )
  return os.path.join(path, name)


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
  import tensorflow as tf
  from google.protobuf import message  # type: ignore[import-untyped]

  try:
    yield
  # The checkpoint reader turns some of its errors into built-in ones.
  except (
    tf.errors.OpError,
    message.DecodeError,
    IndexError,
    KeyError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
  ) as error:
    cause = str(getattr(error, 'message', error))[:200].rstrip('. ')
    raise support.DamageError(place, cause) from error


def _positions(ids: np.ndarray, last_id: np.ndarray) -> np.ndarray:
  """Returns [rows, time], where each row's frames lie, oldest first.

  Args:
    ids: [capacity], the number of the `add_batch` that wrote each frame.
    last_id: That of the latest, which each row holds once.
  """
  last = int(last_id)
  if last < 0:
    return np.zeros((1, 0), int)
  rows = int((ids == last).sum())
  if last == 0 and rows > 1:
    raise errors.InputError(
      'Its buffer has one frame in each row, which looks like empty space, so '
      "the number of rows can't be told. Save it after more steps."
    )
  if rows and len(ids) % rows == 0:
    length = len(ids) // rows
    wanted = last - np.arange(min(length, last + 1))[::-1]
    positions = wanted % length + length * np.arange(rows)[:, None]
    if (ids[positions] == wanted).all():
      return positions
  raise errors.InputError(
    "The ids of its frames fit no number of rows, so their order can't be "
    'told. It was saved during a write, or restored with another batch_size '
    'before. Restore it with `common.Checkpointer`, and call `read_episodes`.'
  )


def _read(source: base.Input, options: base.Options) -> Iterator[base.Chunk]:
  import tensorflow as tf
  from tensorflow.core.protobuf import trackable_object_graph_pb2 as graph_pb2

  prefix = _prefix(source)
  folder, name = os.path.split(prefix)
  if name == f'{_PREFIX}-0' and os.path.exists(os.path.join(folder, _NOTE)):
    note = rlds_minari.read_json(folder, _NOTE)
    versions.check(_NOTE, note.get('version', 1), _VERSION)
  alias = source.stack.enter_context(guards.no_pattern(prefix))
  with _reading(name + _INDEX):
    reader = tf.train.load_checkpoint(alias)
    shapes = reader.get_variable_to_shape_map()
    dtypes = reader.get_variable_to_dtype_map()
  if _GRAPH not in shapes:
    raise errors.InputError(
      'It has no object graph. Save the buffer with `common.Checkpointer`.'
    )
  with _reading(f'the object graph in {name}.data-*'):
    graph = graph_pb2.TrackableObjectGraph.FromString(reader.get_tensor(_GRAPH))
  buffer = checkpoint_graph.find(graph.nodes)
  keys = nest.named(buffer._asdict())
  with _reading(name + _INDEX):
    size = sum(math.prod(shapes[k]) * dtypes[k].size for k in keys.values())
  support.check_limit('bytes in its buffer', size, support.MAX_WHOLE_BYTES)

  def tensor(field: str, key: str) -> np.ndarray:
    with _reading(f'{field} in {name}.data-*'):
      return np.asarray(reader.get_tensor(key))

  ids, last_id = tensor('ids', buffer.ids), tensor('last_id', buffer.last_id)
  if (ids.ndim, last_id.ndim) != (1, 0) or last_id.dtype.kind != 'i':
    raise errors.InputError("Its buffer's ids are malformed. Save it again.")
  positions = _positions(ids, last_id)
  stored = nest.pack(
    buffer.frames, [tensor(*item) for item in nest.named(buffer.frames).items()]
  )
  frames_lib.check_columns(stored, ids.shape, 'frame')
  rows, time = positions.shape
  frame_bytes = max(size // max(len(ids), 1), 1)
  count = 0
  for group in ranges.groups(
    np.full(rows, time), options.chunk_bytes // frame_bytes
  ):
    episodes = Episodes.from_trajectory(
      nest.take(stored, positions[group]),
      boundary_terminates=options.boundary_terminates,
    )
    yield base.Chunk(episodes.renumbered(count), group.stop / rows)
    count += len(episodes)


def _variables(name: str, node: Any, as_bytes: list[str]) -> Any:
  """Returns a nest of variables, and notes the names of those with text."""
  import tensorflow as tf

  if isinstance(node, Mapping):
    return {
      str(key): _variables(f'{name}/{key}', value, as_bytes)
      for key, value in node.items()
    }
  if not isinstance(node, np.ndarray):
    keys = getattr(node, '_fields', range(len(node)))
    return getattr(node, '_make', type(node))(
      _variables(f'{name}/{key}', value, as_bytes)
      for key, value in zip(keys, node, strict=True)
    )
  if not len(node):  # A buffer has room for one frame at least.
    node = np.zeros((1, *node.shape[1:]), node.dtype)
    node = np.full(node.shape, b'', object) if node.dtype.hasobject else node
  if node.size and isinstance(node.flat[0], str):
    as_bytes.append(name[1:])
  try:
    return tf.Variable(node, trainable=False)
  except (TypeError, ValueError) as error:
    raise errors.InputError(
      f"A buffer can't hold {name[1:]}, of dtype {node.dtype}. Convert it to "
      'numbers or bytes.'
    ) from error


def _write(chunks: Iterable[Episodes], path: str) -> None:
  import tensorflow as tf

  from relabel.replay import tf_data

  tf_data.require_eager('save')
  frames = nest.concatenate(
    list(tfrecord_frames.bare_frames(chunks, 'A checkpoint'))
  )
  size = len(frames.step_type)
  as_bytes: list[str] = []
  # Not a real buffer, which also lists its variables by the names in its spec:
  # a user's spec may give the same names to other fields.
  with tf.device('CPU'):
    storage = _variables('', frames, as_bytes)
    ids = tf.Variable(np.arange(max(size, 1), dtype=np.int64))
    buffer = tf.train.Checkpoint(
      _data_table=tf.train.Checkpoint(_storage=storage),
      _id_table=tf.train.Checkpoint(_storage=ids),
      _last_id=tf.Variable(np.int64(size - 1)),
    )
    with support.tensorflow_writing():
      tf.train.CheckpointManager(
        tf.train.Checkpoint(**{_KEYWORD: buffer}),
        os.path.abspath(path),
        max_to_keep=1,
        checkpoint_name=_PREFIX,
      ).save(0)
  note = {
    'version': _VERSION,
    'keyword': _KEYWORD,
    'batch_size': 1,
    'max_length': max(size, 1),
    'data_spec': nest.row_types(frames),
  }
  with open(os.path.join(path, _NOTE), 'w') as file:
    file.write(json.dumps(note, indent=2) + '\n')
  if as_bytes:
    errors.warn(
      f'A checkpoint holds the text in {", ".join(as_bytes)} as UTF-8 bytes.'
    )


FORMAT = base.Format(
  'checkpoint',
  'a checkpoint of a TFUniformReplayBuffer',
  _detect,
  _read,
  write=_write,
  folder=(_STATE, _NOTE, f'{_PREFIX}-0.*'),
  is_ours=lambda path: os.path.isfile(os.path.join(path, _NOTE)),
)
