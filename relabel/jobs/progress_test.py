import contextlib
import io

from absl.testing import absltest

from relabel.jobs import progress


class ProgressTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.err = self.enter_context(contextlib.redirect_stderr(io.StringIO()))

  def test_short_work_is_quiet(self):
    with progress.meter(delay=1e6) as report:
      report(0.5, 1)
    self.assertEqual(self.err.getvalue(), '')

  def test_long_work_is_shown(self):
    with progress.meter(delay=0) as report:
      report(0.5, 1234)
    self.assertRegex(self.err.getvalue(), '50%.*1,234 frames out')


if __name__ == '__main__':
  absltest.main()
