"""Tests that a message spells arguments as its reader types them."""

from absl.testing import absltest, parameterized

from relabel.episodes import errors

_FLAGS = ('goal_size', 'terminate')


class OptionTest(parameterized.TestCase):
  @parameterized.parameters(
    (['goal_size'], '--goal_size'),
    (['goal_size=3'], '--goal_size=3'),
    (['terminate=True'], '--terminate'),
    (['terminate=False'], '--noterminate'),
    (['no_flag=True'], 'no_flag=True'),
    (['dims', '--goal_dims'], '--goal_dims'),
    (['in Python', ''], ''),
  )
  def test_each_reader_gets_their_own_words(self, words, in_binary):
    with errors.in_binary(_FLAGS):
      self.assertEqual(errors.option(*words), in_binary)
    self.assertEqual(errors.option(*words), words[0])

  @parameterized.parameters('goal_size', '[goal_size]', '`goal_size`')
  def test_the_text_of_a_user_stays_as_it_is(self, own):
    with errors.in_binary(_FLAGS), self.assertRaises(ValueError) as caught:
      errors.whole_number('goal_size', own)
    self.assertStartsWith(str(caught.exception), '--goal_size must')
    self.assertEndsWith(str(caught.exception), f'got {own!r}.')


if __name__ == '__main__':
  absltest.main()
