"""Stores a nest of arrays as bytes, with a version, for use in checkpoints."""

import io
import json
from typing import Any

import numpy as np

from relabel.episodes import nest, structure, versions


def dumps(state: nest.Nest, version: int) -> bytes:
  """Returns an `.npz` without pickles. Leaves hold numbers or bytes."""
  leaves = [np.asarray(leaf) for leaf in nest.flatten(state)]
  names = [str(number) for number in range(len(leaves))]
  arrays: dict[str, Any] = {}
  for name, leaf in zip(names, leaves, strict=True):
    if leaf.dtype.hasobject:  # `tf.string`. Padding would lose trailing zeros.
      arrays[f'{name}.sizes'] = np.vectorize(len, [np.int64])(leaf)
      leaf = np.frombuffer(b''.join(leaf.flat), np.uint8)
    arrays[name] = leaf
  layout = json.dumps(structure.describe(nest.pack(state, names)))
  output = io.BytesIO()
  np.savez(output, format_version=version, structure=layout, **arrays)
  return output.getvalue()


def loads(data: bytes, version: int) -> nest.Nest:
  """Reverses `dumps`, for data of `version` or older. Numbers become arrays."""
  with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
    versions.check('the checkpoint', arrays['format_version'], version)

    def leaf(name: str) -> np.ndarray:
      if f'{name}.sizes' not in arrays:
        return arrays[name]
      sizes, text = arrays[f'{name}.sizes'], io.BytesIO(arrays[name].tobytes())
      items = [text.read(size) for size in sizes.flat]
      return np.array(items, object).reshape(sizes.shape)

    return structure.build(json.loads(arrays['structure'].item()), leaf)
