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
    'name;x;y\nshelf # 3;1,5;-2 # top\n"#bin";0,25;3\n# old;7;8',
    'a // b,1.5,-2\nTotal recall,0.25,3',
    'Goals - run 3\nmin,max # in m\n1.5,-2 # was 7\n0.25,3',
    '2nd shelf,1.5,-2\n-left,0.25,3',
    '#1,1.5,-2\nbin,0.25,3',
    '[left],1.5,-2\n(right),0.25,3',
    'x,Name,y\n1.5,101,-2\n0.25,3rd,3',
    'x,place,y\n1.5,"a, b; c",-2\n0.25,"two\nlines",3',
    '[{"name": "2nd", "x": 1.5, "y": -2}, {"x": 0.25, "y": 3}]',
    '[{"name": "7", "at": [1.5, -2]}, {"name": "b", "at": [0.25, 3]}]',
    '[["2nd shelf", 1.5, -2], ["bin", 0.25, 3]]',
    'имя;x;y\r\nЌ полка;1,5;-2\r\nящик;0,25;3\r\n\r\n'.encode('cp1251'),
    '名前,x,y\n棚、上,1.5,-2\n箱,0.25,3'.encode('cp932'),
    'x,y\n1.5,-2\nx,y\n0.25,3',
    'x\ty\n1.5\t-2\n0.25\t3'.encode('utf-16'),
    'x\ty\n1.5\t-2\n0.25\t3'.encode('utf-16-be'),
    'Höhe;Tiefe\n1,5;-2\n0,25;3'.encode('cp1252'),
    'x°;y°\n1,5;-2\n0,25;3\n'.encode('cp1252'),
    'ширина;высота\n1,5;-2\n0,25;3'.encode('cp1251'),
    '[[1.5, -2], [0.25, 3]]',
    '{"goals": [[1.5, -2], [0.25, 3]], "task": "a"}',
    '[{"x": 1.5, "y": -2}, {"y": 3, "x": 0.25}]',
    'x,y,note\n1.5,-2,checked\n0.25,3,',
    'Axis 0,Axis 1\n1.5,-2\n0.25,3',
    '2024-01-02\nx,y\n1.5,-2\n0.25,3',
    '[1.5, -2]\n[0.25, 3]\n',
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
    ('1,2\n3\n', 'Line 2 holds nothing'),
    ('1,2x\n3,4', "Line 1 holds '2x'"),
    ('l.5,2\n3,4', "Line 1 holds 'l.5'"),
    ('name,x,y\nshelf #3,,2\nbin,3,4', 'Line 2 holds nothing'),
    ('NA,NA\n3,4', "Line 1 holds 'NA'"),
    ('x,y\nNA,NA\n3,4', "Line 2 holds 'NA'"),
    ('x,y\n3,4\nNA,NA', "Line 3 holds 'NA'"),
    ('x y\nnull null\n3 4', "Line 2 holds 'null'"),
    ('name;x;y\nshelf #3;n/a;-\nbin;3;4', "Line 2 holds 'n/a'"),
    ('a,1.1,2\nb,3,0.2\nSumme,4.1,2.2', 'Line 3 is the sum'),
    ('1.1,2\n3,0.2\nTotal,4.1,2.2', 'Line 1 holds nothing'),
    ('x;y\n1;2\n3;4\n4;6;Sum:', 'Line 4 is the sum'),
    ('name,x,y\nshelf,,\nbin,3,4', 'Line 2 holds nothing'),
    ('2nd shelf,1,2\n3rd shelf,3,4o', "Line 2 holds '4o'"),
    ('a,1,2\n#old,7,8', 'Line 2 begins with #'),
    ('1,2,"a\n3,4,b\n5,6,c', 'Line 1 is not valid CSV'),
    ('1.250;2,5', 'decimals or thousands'),
    ('id,x\n1,5', r'shape \[1, 1\]'),
    ('(1.5, -2)\n(0.25, 3)', 'no rows of numbers'),
    ('[[1, 2],\n[3, 4],]', 'Line 2 is not valid JSON'),
    (str(np.array(_GOALS)), 'Line 1 is not valid JSON'),
    ('[{"x": 1, "y": 2}, {"x": 1, "y": null}]', 'Goal 2 .* not all numbers'),
    ('[{"x": 1, "y": 2}, {"x": 1}]', 'Goal 2 has other keys'),
    ('x,y\n#DIV/0!,2\n3,4', "Line 2 holds '#DIV/0!'"),
    ('1,2\n,4', 'Line 2 holds nothing'),
    ('nan,2\n3,4', 'Line 1 holds nan'),
    ('1,250;2\n3;4', 'decimals or thousands'),
    ('0,1\n0.5,2.0', 'may number the columns'),
    ('[[1, 2], [3', 'not valid JSON'),
    ('[[1, 2], [3]]', 'Goal 2 .* unlike goal 1'),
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
    '{"name": ["a", "b"], "door": [1, 0], "arm/tip": [[1.5, -2], [0.25, 3]]}',
    '{"name": "2nd", "arm/tip": [1.5, -2], "door": 1}\n'
    '{"name": "3rd", "arm/tip": [0.25, 3], "door": 0}',
    'door,arm/tip_1,arm/tip_0\n1,-2,1.5\n0,3,0.25',
    'Kitchen\nid;Arm tip x;Door;Arm tip y;note\n1;1,5;1;-2;a\n2;0,25;0;3;',
    'arm.tip[0] arm.tip[1] door\n1.5 -2 1\n0.25 3 0',
    _saved(np.savez, door=[1, 0], **{'arm/tip': _GOALS}),
  )
  def test_goals_of_several_arrays(self, content):
    self.assertEqual(
      self.read(content, like=_LIKE), {'arm': {'tip': _GOALS}, 'door': [1, 0]}
    )

  def test_the_advice_on_ambiguous_rows_works(self):
    for refused, corrected, goals in (
      ('a,1,0\nb,0,1\nc,1,1', 'a,1,0\nc,1,1\nb,0,1', [[1, 0], [1, 1], [0, 1]]),
      ('a,1,2\n#b,7,8', 'a,1,2\n# b,7,8', [[1, 2]]),
      ('a,1,2\n#b,7,8', 'a,1,2\n"#b",7,8', [[1, 2], [7, 8]]),
      ('0,1\n0.5,2.0', '0.0,1.0\n0.5,2.0', [[0, 1], [0.5, 2]]),
      ('1;\u20132'.encode('cp1252'), '1;\u20132', [[1, -2]]),
      ('7,1,2\nb,3,4', 'name,x,y\n7,1,2\nb,3,4', [[1, 2], [3, 4]]),
      ('1,250;2', '1.250;2', [[1.25, 2]]),
    ):
      self.assertRaises(errors.InputError, self.read, refused)
      self.assertEqual(self.read(corrected), goals)

  def test_a_part_may_be_called_id(self):
    like = {'id': np.zeros(0), 'x': np.zeros(0)}
    for content in ('id,x\n1,2', '[{"id": 1, "x": 2}]'):
      self.assertEqual(self.read(content, like=like), {'id': [1], 'x': [2]})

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
    ('{"door": [1, 0], "arm/tip": [[1, 2], [3]]}', 'Goal 2 .* unlike goal 1'),
  )
  def test_refusals_of_parts(self, content, message):
    with self.assertRaisesRegex(errors.InputError, f'g: .*{message}'):
      self.read(content, like=_LIKE)


if __name__ == '__main__':
  absltest.main()
