"""Stores a nest of arrays as bytes, with a version, for use in checkpoints."""

import importlib
import io
import json
import zipfile
from typing import Any

import numpy as np

from relabel.episodes import nest, structure, versions


def dumps(state: nest.Nest, version: int) -> bytes:
  """Returns an `.npz` without pickles. Text comes back as UTF-8 bytes."""
  leaves = [np.asarray(leaf) for leaf in nest.flatten(state)]
  names = [str(number) for number in range(len(leaves))]
  arrays: dict[str, Any] = {}
  for name, leaf in zip(names, leaves, strict=True):
    if leaf.dtype.hasobject:  # `tf.string`. Padding would lose trailing zeros.
      items = [x.encode() if isinstance(x, str) else x for x in leaf.flat]
      sizes = np.fromiter(map(len, items), np.int64)
      arrays[f'{name}.sizes'] = sizes.reshape(leaf.shape)
      leaf = np.frombuffer(b''.join(items), np.uint8)
    arrays[name] = leaf
  layout = json.dumps(structure.describe(nest.pack(state, names)))
  output = io.BytesIO()
  np.savez(output, format_version=version, structure=layout, **arrays)
  return output.getvalue()


def loads(data: bytes, version: int) -> nest.Nest:
  """Reverses `dumps`, for data of `version` or older. Numbers become arrays."""
  # `np.load` searches a list for each name.
  with zipfile.ZipFile(io.BytesIO(data)) as members:
    names = set(members.namelist())

    def read(name: str) -> np.ndarray:
      with members.open(f'{name}.npy') as member:
        return np.lib.format.read_array(member, allow_pickle=False)

    def leaf(name: str) -> np.ndarray:
      array = read(name)
      if array.dtype == 'V2':  # How NumPy writes bfloat16.
        return array.view(importlib.import_module('ml_dtypes').bfloat16)
      if f'{name}.sizes.npy' not in names:
        return array
      sizes, text = read(f'{name}.sizes'), io.BytesIO(array.tobytes())
      items = [text.read(size) for size in sizes.flat]
      return np.array(items, object).reshape(sizes.shape)

    versions.check('the checkpoint', read('format_version'), version)
    return structure.build(json.loads(read('structure').item()), leaf)
