"""Cuts and alters a file or a folder, and checks what `load` makes of it."""

import collections
import glob
import pathlib
import warnings

import numpy as np

from relabel.episodes import errors, nest
from relabel.formats import files
from relabel.formats.arrays import trajectories


def assert_same(got, want):
  """Checks that two `Episodes` agree in every array, dtype and name."""
  got, want = [nest.named(trajectories.as_fields(e)) for e in (got, want)]
  np.testing.assert_equal(nest.row_types(got), nest.row_types(want))
  for name in want:
    np.testing.assert_array_equal(got[name], want[name], err_msg=name)


def check(
  path, *, count=60, seed=0, unguarded=(), may_shorten=False, cuts=True
):
  """Checks that damage gives an `InputError` or the right data.

  Each trial cuts one file short or flips one of its bits, loads with and
  without `salvage`, and restores the file. What is salvaged must be the first
  episodes of the whole. A hang shows as the test's timeout.

  Args:
    path: A sound file, with any sidecars, or a folder. It must be writable.
    count: How many cuts, and how many flips.
    seed: Chooses them.
    unguarded: Patterns like `*.json` for files with no checksum, in which a
      flipped bit may give other data, but still no other exception.
    may_shorten: Whether a cut may go unnoticed, as at the edge of a record.
      All episodes but the last must then be right.
    cuts: False only flips, for a format in which a cut can lose a column.

  Returns:
    How many loads ended as `error`, `right`, `salvaged` or `unnoticed`.
  """
  path = pathlib.Path(path)
  parts = [path, *path.parent.glob(f'{glob.escape(path.name)}.*')]
  parts += path.rglob('*') if path.is_dir() else ()
  parts = sorted(p for p in parts if p.is_file() and p.stat().st_size)
  want = _load(path, salvage=False)
  rng = np.random.default_rng(seed)
  outcomes = collections.Counter()
  for trial in range(2 * count):
    if trial % 2 == 0 and not cuts:
      continue
    part = parts[trial // 2 % len(parts)]
    data = part.read_bytes()
    at, is_cut = int(rng.integers(len(data))), trial % 2 == 0
    flipped = bytes([data[at] ^ 1 << int(rng.integers(8))])
    is_open = not is_cut and any(part.match(name) for name in unguarded)
    part.write_bytes(data[:at] + (b'' if is_cut else flipped + data[at + 1 :]))
    try:
      for salvage in (False, True):
        outcome = _judge(path, want, salvage, is_open, is_cut and may_shorten)
        outcomes[outcome] += 1
    except Exception as error:
      what = 'cut' if is_cut else f'with {flipped!r}'
      raise AssertionError(f'{part.name} {what} at byte {at}') from error
    finally:
      part.write_bytes(data)
  return outcomes


def _load(path, salvage):
  with warnings.catch_warnings():
    warnings.simplefilter('ignore', errors.RelabelWarning)
    return files.load(path, salvage=salvage)


def _judge(path, want, salvage, is_open, may_shorten):
  try:
    got = _load(path, salvage)
  except errors.InputError as error:
    np.testing.assert_equal(path.name in str(error), True, str(error))
    return 'error'
  if is_open:
    return 'unnoticed'
  if got.num_frames < want.num_frames and (salvage or may_shorten):
    whole = len(got) - may_shorten
    if whole > 0:
      assert_same(got[:whole], want[:whole])
    return 'salvaged' if salvage else 'unnoticed'
  assert_same(got, want)
  return 'right'
