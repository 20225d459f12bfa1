import io
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import errors
from relabel.formats import goal_files

_GOALS = [[1.5, -2.0], [0.25, 3.0]]


def _saved(save, array):
  file = io.BytesIO()
  save(file, array)
  return file.getvalue()


class GoalFilesTest(parameterized.TestCase):
  def read(self, content, shape=(2,)):
    path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), 'g')
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return goal_files.read(str(path), shape).tolist()

  @parameterized.parameters(
    '1.5,-2\n0.25,3',
    '\ufeffx,y\r\n1.5, -2\r\n\r\n,\r\n.25, +3\r\n',
    'Goals for 2024\n\nx;y\n1,5;-2\n0,25;3;\n',
    'sep=;\r"1.5";"\u22122"\r2.5e-1;3',
    '# x y\n 1,5  -2 # left\n0,25 3',
    '"1,5",-2\n"0,25",3',
    ',0,1\n0,1.5,-2\n1,0.25,3',
    'id,x,y\n1,1.5,-2\n2,0.25,3',
    'name,x,y\nleft,1.5,-2\nright,0.25,3',
    'x,y\n1.5,-2\nx,y\n0.25,3',
    'x\ty\n1.5\t-2\n0.25\t3'.encode('utf-16'),
    'x\ty\n1.5\t-2\n0.25\t3'.encode('utf-16-be'),
    'Höhe;Tiefe\n1,5;-2\n0,25;3'.encode('cp1252'),
    '[[1.5, -2], [0.25, 3]]',
    '{"goals": [[1.5, -2], [0.25, 3]], "task": "a"}',
    '[{"x": 1.5, "y": -2}, {"y": 3, "x": 0.25}]',
    '```json\n// Two.\n[[1.5, -2,], [0.25, 3],]\n```',
    'x,y,note\n1.5,-2,checked\n0.25,3,',
    'Axis 0,Axis 1\n1.5,-2\n0.25,3',
    '2024-01-02\nx,y\n1.5,-2\n0.25,3',
    '(1.5, -2),\n(0.25, 3)',
    '[1.5, -2]\n[0.25, 3]\n',
    str(np.array(_GOALS)),
  )
  def test_spellings(self, content):
    self.assertEqual(self.read(content), _GOALS)

  def test_what_numpy_saves(self):
    for save in (np.save, np.savez, np.savetxt):
      self.assertEqual(self.read(_saved(save, _GOALS)), _GOALS)

  def test_the_shape_settles_flat_lists_and_commas(self):
    self.assertEqual(self.read('[1, 5]'), [[1, 5]])
    self.assertEqual(self.read('[1, 5]', (1,)), [[1], [5]])
    self.assertEqual(self.read('1,5\n2,5'), [[1, 5], [2, 5]])
    self.assertEqual(self.read('1,5\n2,5', (1,)), [[1.5], [2.5]])

  @parameterized.parameters(
    ('', 'no rows'),
    ('[]', 'no goals'),
    ('1,2,3', r'shape \[1, 3\].*shape \[2\]'),
    ('1,2\n3\n', 'Line 2 has 1 numbers'),
    ('1,2x\n3,4', "Line 1 holds '2x'"),
    ('l.5,2\n3,4', "Line 1 holds 'l.5'"),
    ('x,y\n#DIV/0!,2\n3,4', "Line 2 holds '#DIV/0!'"),
    ('1,2\n,4', "Line 2 holds ''"),
    ('nan,2\n3,4', 'Goal 1 holds nan'),
    ('1,250;2\n3;4', 'decimals or thousands'),
    ('0,1\n0.5,2.0', 'may number the columns'),
    ('[[1, 2], [3', 'not valid JSON'),
    ('[[1, 2], [3]]', 'not all of one size'),
    ('{"a": [1, 2], "b": [3, 4]}', 'goals or coordinates'),
    (b'PK\3\4xl/workbook.xml', 'spreadsheet'),
    (_saved(np.save, _GOALS)[:-3], 'cut short'),
  )
  def test_refusals(self, content, message):
    with self.assertRaisesRegex(errors.InputError, f'g: .*{message}'):
      self.read(content)


if __name__ == '__main__':
  absltest.main()
