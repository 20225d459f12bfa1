import collections
import os
import pickle
import struct
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.formats.containers import pickles

_DATA = {
  'big_endian': np.arange(6, dtype='>f4').reshape(2, 3),
  'fortran': np.asfortranarray(np.arange(6).reshape(2, 3)),
  'empty': np.zeros((0, 2), bool),
  'text': np.array(['a', 'éé']),
  'objects': np.array([{'a': np.ones(2)}, b'x', None], object),
  'scalars': [np.float32(1.5), np.True_, np.str_(''), 1j, b'', (1, 'a')],
  'ordered': collections.OrderedDict(b={1}, a=frozenset([2])),
}


class PicklesTest(parameterized.TestCase):
  @parameterized.parameters(range(6))
  def test_every_protocol(self, protocol):
    data = pickle.dumps(_DATA, protocol)
    self.assertTrue(pickles.looks_pickled(data[:64]))
    self.assertEqual(repr(pickles.loads(data)), repr(pickle.loads(data)))

  @parameterized.parameters(b'numpy.core.', b'numpy._core.')
  def test_numpy_1_and_2(self, module):
    data = pickle.dumps(_DATA, 2)  # Its module names carry no length.
    data = data.replace(b'numpy._core.', b'numpy.core.')
    got = pickles.loads(data.replace(b'numpy.core.', module))
    self.assertEqual(got['fortran'].tolist(), [[0, 1, 2], [3, 4, 5]])
    self.assertEqual(got['scalars'][0], 1.5)

  def test_default_dictionaries_become_plain(self):
    data = collections.defaultdict(list, a=collections.deque([1], 5))
    self.assertEqual(pickles.loads(pickle.dumps(data)), {'a': [1]})

  @parameterized.parameters(range(6))
  def test_every_cut_is_refused(self, protocol):
    data = pickle.dumps(_DATA, protocol)
    for size in range(len(data)):
      self.assertRaises(errors.InputError, pickles.loads, data[:size])

  @parameterized.parameters(pickle.BINBYTES8, pickle.BYTEARRAY8, pickle.FRAME)
  def test_the_start_of_a_huge_pickle_allocates_nothing(self, opcode):
    with self.assertRaisesRegex(errors.InputError, 'cut short'):
      pickles.loads(b'\x80\x05' + opcode + struct.pack('<Q', 1 << 50) + b'ab')

  def test_code_is_not_run(self):
    folder = self.enter_context(tempfile.TemporaryDirectory())

    class MakesFolder:
      def __reduce__(self):
        return os.mkdir, (os.path.join(folder, 'made'),)

    with self.assertRaisesRegex(errors.InputError, 'mkdir.*plain containers'):
      pickles.loads(pickle.dumps({'a': MakesFolder()}))
    self.assertEmpty(os.listdir(folder))

  def test_a_second_pickle_is_not_lost(self):
    with self.assertRaisesRegex(errors.InputError, 'More data follows'):
      pickles.loads(pickle.dumps({}) * 2)


if __name__ == '__main__':
  absltest.main()
