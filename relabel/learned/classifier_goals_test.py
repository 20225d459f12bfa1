"""Tests classifiers on goals of several arrays, and on an `OffsetLayout`."""

import json
import pathlib

import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel import learned
from relabel.learned import reward, view
from relabel.testing import buffers

_DATA = pathlib.Path(__file__).parents[2] / 'testdata'
_FLAT = relabel.load(_DATA / 'tabletop.npz')


def _goal(rows):
  """Returns a goal whose parts are a vector, an integer and an image."""
  image = np.broadcast_to(rows[:, None, None, :1] > 0.5, (len(rows), 2, 2, 1))
  return {
    'place': rows.copy(),
    'side': (rows[:, 1] > 0.5).astype(np.int32),
    'image': image.astype(np.uint8),
  }


_NESTED = _FLAT.replace(
  observation={
    'achieved_goal': _goal(_FLAT.observation[:, :2]),
    'desired_goal': _goal(_FLAT.observation[:, -2:]),
    'offset': _FLAT.observation[:, -2:] - _FLAT.observation[:, :2],
  }
)
_OFFSET = relabel.OffsetLayout(
  relabel.DictLayout(), 0, key='offset', scale=np.eye(7)[4:6]
)


class GoalsTest(parameterized.TestCase):
  def test_each_part_pairs_the_next_state_with_the_present_goal(self):
    seen = view.View(relabel.DictLayout(), None, None, False, None, None)
    steps = reward.steps_of(_NESTED)
    before, after = steps.observation(0), steps.observation(1)
    got = seen.inputs(before, (), after)
    self.assertCountEqual(got, ['goals/image', 'goals/place', 'goals/side'])
    for part, join in [
      ('image', np.concatenate),
      ('place', np.concatenate),
      ('side', np.stack),
    ]:
      pair = after['achieved_goal'][part], before['desired_goal'][part]
      np.testing.assert_array_equal(got[f'goals/{part}'], join(pair, axis=-1))

  def test_fit_update_relabel_save_and_load(self):
    model = learned.GoalClassifier(layout=_OFFSET, batch_size=8, seed=0)
    self.assertIn('auc', model.fit(_NESTED, steps=2))
    buffer = buffers.uniform(_NESTED.frames, length=_NESTED.num_frames)
    relabel.add_episodes(buffer, _NESTED)
    first = model.logits(_NESTED)
    model.update(buffer, _NESTED[0].observation)
    self.assertFalse(np.array_equal(model.logits(_NESTED), first))
    folder = self.create_tempdir().full_path
    model.save(folder)
    hindsight = relabel.Hindsight(
      _OFFSET, learned.load(folder), relabel.Final(), keep_original=False
    )
    copies = relabel.apply(hindsight, _NESTED)
    np.testing.assert_allclose(
      np.delete(copies.reward, copies.boundaries),
      model.logits(copies),
      atol=1e-5,
    )

  @parameterized.parameters(
    ('has the parts', relabel.DictLayout(), [0]),
    ('same parts', relabel.DictLayout('offset', 'desired_goal'), None),
  )
  def test_bad_goals(self, text, layout, columns):
    model = learned.GoalClassifier(layout=layout, columns=columns)
    with self.assertRaisesRegex(relabel.InputError, text):
      model.fit(_NESTED, steps=1)

  def test_version_2_still_loads(self):
    model = learned.load(_DATA / 'classifier_v2')
    want = np.loadtxt(_DATA / 'classifier_v2' / 'logits.txt')
    np.testing.assert_allclose(model.logits(_NESTED[0]), want, atol=1e-4)
    self.assertTrue(model.terminates)  # Its threshold is a chosen 0.5.

  def test_version_1_takes_the_offset_layout_that_it_could_not_hold(self):
    folder = pathlib.Path(self.create_tempdir().full_path)
    with np.load(_DATA / 'classifier_v1' / 'model.npz') as file:
      header = json.loads(file['header'].item())
      header['settings']['layout'] = 'own'
      np.savez(folder / 'model.npz', **{**file, 'header': json.dumps(header)})
    with self.assertRaisesRegex(relabel.InputError, 'layout=...'):
      learned.load(folder)
    layout = relabel.OffsetLayout(relabel.ConcatLayout(2), 2)
    np.testing.assert_allclose(
      learned.load(folder, layout=layout).logits(_FLAT[0]),
      np.loadtxt(_DATA / 'classifier_v1' / 'logits.txt'),
      atol=1e-4,
    )


if __name__ == '__main__':
  absltest.main()
