import io
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from relabel.episodes import errors, nest
from relabel.formats import goal_files

_GOALS = [[1.5, -2.0], [0.25, 3.0]]
_LIKE = {'arm': {'tip': np.zeros((0, 2))}, 'door': np.zeros(0, np.int32)}


def _saved(save, *arrays, **named):
  file = io.BytesIO()
  save(file, *arrays, **named)
  return file.getvalue()


class GoalFilesTest(parameterized.TestCase):
  def read(self, content, shape=(2,), like=None):
    path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), 'g')
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    goals = goal_files.read(str(path), like or np.zeros((0, *shape)))
    return nest.map(np.ndarray.tolist, goals)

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
    'shelf #3,1.5,-2\nbin,0.25,3',
    'name;x;y\nshelf # 3;1,5;-2 # top\n"bin #4";0,25;3\n#old;7;8',
    'a // b,1.5,-2\nTotal recall,0.25,3',
    'Goals - run 3\nmin,max # in m\n1.5,-2 #was 7,8,9\n0.25,3',
    'x,y\n1.5,-2\nx,y\n0.25,3',
    'x\ty\n1.5\t-2\n0.25\t3'.encode('utf-16'),
    'x\ty\n1.5\t-2\n0.25\t3'.encode('utf-16-be'),
    'Höhe;Tiefe\n1,5;-2\n0,25;3'.encode('cp1252'),
    'x°;y°\n1,5;\u20132\n0,25;3\n'.encode('cp1252'),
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
    np.array2string(np.array(_GOALS), separator=', '),
    '{"x": 1.5, "y": -2}\n{"x": 0.25, "y": 3}',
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
    (b'\x89PNG\0\0\0\r1', 'neither an .npy nor text'),
    ('1,2,3', r'shape \[1, 3\].*shape \[2\]'),
    ('1,2\n3\n', 'Line 2 has 1 numbers'),
    ('1,2x\n3,4', "Line 1 holds '2x'"),
    ('l.5,2\n3,4', "Line 1 holds 'l.5'"),
    ('name,x,y\nshelf #3,,2\nbin,3,4', "Line 2 holds ''"),
    ('NA,NA\n3,4', "Line 1 holds 'NA'"),
    ('x,y\nNA,NA\n3,4', "Line 2 holds 'NA'"),
    ('x,y\n3,4\nNA,NA', "Line 3 holds 'NA'"),
    ('x y\nnull null\n3 4', "Line 2 holds 'null'"),
    ('name;x;y\nshelf #3;n/a;-\nbin;3;4', "Line 2 holds 'n/a'"),
    ('a,1.1,2\nb,3,0.2\nTotal,4.1,2.2', "Line 3 is named 'Total'"),
    ('1.1,2\n3,0.2\nTotal,4.1,2.2', "Line 3 is named 'Total'"),
    ('x;y\n1;2\n3;4\n2;3;Mean:', "Line 4 is named 'Mean:'"),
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

  @parameterized.parameters(
    '[{"arm": {"tip": [1.5, -2]}, "door": 1},'
    ' {"door": 0, "arm": {"tip": [0.25, 3]}}]',
    '{"arm/tip": [1.5, -2], "door": 1}\n{"arm/tip": [0.25, 3], "door": 0}',
    '{"door": [1, 0], "arm": {"tip": [[1.5, -2], [0.25, 3]]}}',
    '{"goals": {"door": [1, 0], "arm/tip": [[1.5, -2], [0.25, 3]]}, "n": 2}',
    '{"door": ["1", "0"], "arm/tip": [["1.5", -2], [0.25, 3]]}',
    'door,arm/tip_1,arm/tip_0\n1,-2,1.5\n0,3,0.25',
    'Kitchen\nid;Arm tip x;Door;Arm tip y;note\n1;1,5;1;-2;a\n2;0,25;0;3;',
    'arm.tip[0] arm.tip[1] door\n1.5 -2 1\n0.25 3 0',
    _saved(np.savez, door=[1, 0], **{'arm/tip': _GOALS}),
  )
  def test_goals_of_several_arrays(self, content):
    self.assertEqual(
      self.read(content, like=_LIKE), {'arm': {'tip': _GOALS}, 'door': [1, 0]}
    )

  def test_a_heading_goes_to_the_longest_name_that_begins_it(self):
    like = {'door': np.zeros((0, 2)), 'door_2': np.zeros((0, 1))}
    self.assertEqual(
      self.read('door_2_0,door_10,door_9\n1,2,3', like=like),
      {'door': [[3, 2]], 'door_2': [[1]]},
    )

  @parameterized.parameters(
    ('1,2,3', 'No header'),
    ('x,y,door\n1,2,3', "heading 'x'"),
    ('arm/tip,door_0,door_1\n1,2,3', r'shape \[1, 1\] for arm/tip'),
    ('arm/tip_0,arm/tip_0,door\n1,2,3', 'columns of arm/tip once each'),
    ('arm/tip_0,arm/tip_2,door\n1,2,3', 'columns of arm/tip once each'),
    ('arm/tip_0,arm/tip_1,door_speed\n1,2,3', 'columns of door once each'),
    ('[[1, 2, 3]]', 'parts arm/tip, door, but the file names none'),
    ('{"door": [1]}', 'names door'),
    ('{"door": [1, 0], "arm/tip": [1, 2]}', '1 for arm/tip, 2 for door'),
    ('{"door": 1, "arm/tip": 1}\n' * 2, r'shape \[2, 1\] for arm/tip'),
    ('{"door": NaN, "arm/tip": [1, 2]}', 'nan for door'),
    ('{"door": [1, 0], "arm/tip": [[1, 2], [3]]}', 'not all of one size'),
  )
  def test_refusals_of_parts(self, content, message):
    with self.assertRaisesRegex(errors.InputError, f'g: .*{message}'):
      self.read(content, like=_LIKE)


if __name__ == '__main__':
  absltest.main()
