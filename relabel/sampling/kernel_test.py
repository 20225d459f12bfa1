"""Holds the compiled kernel equal to the NumPy code."""

import importlib.util
import os
from unittest import mock

import hypothesis
import numpy as np
import tree
from absl.testing import absltest
from hypothesis import strategies as st

import relabel
from relabel.sampling import buffer as buffer_lib
from relabel.testing import data


@absltest.skipUnless(importlib.util.find_spec('numba'), 'Needs the fast extra.')
class KernelTest(absltest.TestCase):
  @data.examples(150)
  @hypothesis.given(
    st.integers(0, 9999),
    st.sampled_from(['flat', 'dict']),
    st.sampled_from([relabel.Future(), relabel.Visited()]),
    st.booleans(),
    st.sampled_from([None, [1], [-1, 0], 'bytes']),
    st.sampled_from([0.0, 0.7, 1.0]),
    st.sampled_from([None, 0.5]),
  )
  def test_same_bytes(
    self, seed, kind, strategy, terminate, dims, probability, exponent
  ):
    world = data.World(seed, kind, np.uint8 if dims == 'bytes' else np.float32)
    dims = None if dims == 'bytes' else dims
    episodes = world.episodes([*world.rng.integers(1, 7, 9), 4], damage=0.3)
    reward = relabel.SparseReward(world.reward.tolerance, dims, 0.3, -0.1)
    hindsight = relabel.Hindsight(
      world.layout, reward, strategy, terminate=terminate
    )
    arguments = episodes[:0].frames, 23, hindsight, probability, 0.9, exponent
    fast = buffer_lib.Buffer(*arguments, seed)
    with mock.patch.dict(os.environ, RELABEL_NO_NUMBA='1'):
      plain = buffer_lib.Buffer(*arguments, seed)
    self.assertIsNotNone(fast._cutter._kernel)
    self.assertIsNone(plain._cutter._kernel)
    with data.caught():
      fast.add([episodes])
      plain.add([episodes])
    for count, size in [(1, 2), (70, 2), (70, 3), (40, 9)]:
      a, b = [tree.flatten(x.sample(count, size)) for x in (fast, plain)]
      self.assertEqual(
        [(x.dtype, x.shape, x.tobytes()) for x in a],
        [(x.dtype, x.shape, x.tobytes()) for x in b],
      )
      if exponent:
        priorities = world.rng.exponential(size=count)
        for buffer in (fast, plain):
          buffer.update_priorities(a[-4], priorities)

  def test_other_settings_stay_with_numpy(self):
    frames = data.line([0, 1])[:0].frames
    for like, strategy, options in [
      (frames, relabel.Final(), {}),
      (frames, relabel.Future(gamma=0.9), {}),
      (frames, relabel.Future(), {'keep_other_rewards': True}),
      (frames._replace(action=np.zeros(0, np.uint8)), relabel.Future(), {}),
      (frames._replace(observation=np.zeros((0, 2))), relabel.Future(), {}),
    ]:
      hindsight = relabel.Hindsight(data.LINE, data.MATCH, strategy, **options)
      buffer = buffer_lib.Buffer(like, 9, hindsight, 1, None, None, 0)
      self.assertIsNone(buffer._cutter._kernel)


if __name__ == '__main__':
  absltest.main()
