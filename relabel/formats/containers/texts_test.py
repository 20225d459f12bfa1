"""Tests that long text is stored once."""

import pathlib
import tracemalloc
from unittest import mock

import numpy as np
from absl.testing import absltest

import relabel
from relabel.formats import base, in_place, mapped
from relabel.formats.containers import texts
from relabel.testing import damage, data

_DATA = pathlib.Path(__file__).parents[3] / 'testdata'


def with_text(items):
  episodes = data.line(list(range(len(items))))
  return episodes.replace(extras={'text': np.array(items, object)})


class TextsTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.path = pathlib.Path(self.create_tempdir().full_path, 'a.npz')

  def test_a_megabyte_on_5000_rows(self):
    episodes = with_text(['x' * 2**20] * 5000)
    tracemalloc.start()
    self.addCleanup(tracemalloc.stop)
    relabel.save(episodes, self.path)
    got = relabel.load(self.path).extras['text']
    for kind in ('minari', 'rlds'):
      if kind == 'rlds':  # It imports TensorFlow.
        self.assertLess(tracemalloc.get_traced_memory()[1], 50 << 20)
        tracemalloc.stop()
      with self.assertRaisesRegex(relabel.InputError, 'Save an .npz'):
        relabel.save(episodes, self.path.parent / kind, format=kind)
    self.assertLess(self.path.stat().st_size, 2 << 20)
    self.assertLen(got, 5000)
    self.assertEqual(set(got), {'x' * 2**20})

  def test_any_mix_comes_back_whatever_the_chunks(self):
    rng = np.random.default_rng(0)
    self.enter_context(mock.patch.object(texts, '_MEMORY_BYTES', 900))
    for unit in ('é', b'\0'):
      pool = [unit * n for n in (0, 3, 128, 129, 256, 257, 300, 400, 500)]
      parts = [
        with_text([pool[i] for i in rng.integers(9, size=9)]).renumbered(k)
        for k in range(9)
      ]
      want = relabel.Episodes.concatenate(parts)
      relabel.save(want, self.path)
      whole = self.path.read_bytes()
      relabel.save(parts, self.path)
      self.assertEqual(self.path.read_bytes(), whole)
      damage.assert_same(relabel.load(self.path), want)
      column, rows = (
        in_place.open_all(self.path, base.Options())[0].extras['text'],
        [80, 3, 40],
      )
      self.assertIsInstance(column, mapped.Text)
      for key in (rows, slice(None)):
        self.assertEqual(list(column[key]), list(want.extras['text'][key]))

  def test_the_stored_file_of_version_2_opens(self):
    got = relabel.load(_DATA / 'format_v2.npz')
    damage.assert_same(got, with_text(['ab' * 200, 'c', 'ab' * 200]))


if __name__ == '__main__':
  absltest.main()
