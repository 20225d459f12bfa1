"""Tests that a message carries the names of its arguments."""

import pickle

from absl.testing import absltest, parameterized

from relabel.episodes import errors

_FLAGS = ('goal_size', 'terminate')


class MarksTest(parameterized.TestCase):
  @parameterized.parameters(
    ('goal_size', 'goal_size', '--goal_size'),
    ('goal_size=3', 'goal_size=3', '--goal_size=3'),
    ('terminate=True', 'terminate=True', '--terminate'),
    ('terminate=False', 'terminate=False', '--noterminate'),
    ('no_flag=True', 'no_flag=True', 'no_flag=True'),
    ('dims|--goal_dims', 'dims', '--goal_dims'),
    ('in Python|', 'in Python', ''),
  )
  def test_each_reader_gets_their_own_words(self, mark, python, binary):
    error = errors.InputError(f'Set \0[{mark}].')
    self.assertEqual(error.args, (f'Set {python}.',))
    self.assertEqual(f'{error}', f'Set {python}.')
    self.assertEqual(errors.spell(error.marked, _FLAGS), f'Set {binary}.')

  @parameterized.parameters('goal_size', '[goal_size]', '`goal_size`', 'a\0')
  def test_wrapping_and_pickling_keep_marks_and_other_text(self, own):
    with self.assertRaises(ValueError) as caught:
      errors.whole_number('goal_size', 0)
    error = errors.InputError(f'{own} : {caught.exception.marked}')
    error = pickle.loads(pickle.dumps(error))
    self.assertStartsWith(str(error), f'{own} : goal_size must')
    self.assertStartsWith(
      errors.spell(error.marked, _FLAGS), f'{own} : --goal_size must'
    )

  def test_a_warning_is_plain_and_carries_its_marks(self):
    with self.assertWarnsRegex(UserWarning, '^Set goal_size.$') as caught:
      errors.warn('Set \0[goal_size].')
    self.assertEqual(
      errors.spell(caught.warning.marked, _FLAGS), 'Set --goal_size.'
    )


if __name__ == '__main__':
  absltest.main()
