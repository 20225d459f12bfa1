"""Holds the compiled kernels equal to the NumPy code."""

from unittest import mock

import hypothesis
import numpy as np
import tree
from absl.testing import absltest
from hypothesis import strategies as st

import relabel
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import optional
from relabel.testing import data


@absltest.skipUnless(optional.kernels(), 'Needs the fast extra.')
class KernelTest(absltest.TestCase):
  @data.examples(60)
  @hypothesis.given(
    st.integers(0, 9999),
    st.sampled_from(data.World.KINDS),
    st.sampled_from([np.uint8, np.float32]),
    st.sampled_from([0.0, 0.7, 1.0]),
    st.sampled_from([None, 0.5]),
  )
  def test_same_bytes(self, seed, kind, dtype, probability, exponent):
    world = data.World(seed, kind, dtype)
    episodes = world.episodes([*world.rng.integers(1, 7, 9), 4], damage=0.3)
    hindsight = relabel.Hindsight(
      world.layout, world.reward, relabel.Future(), audit='off'
    )

    def batches():
      buffer = buffer_lib.BufferCore(
        episodes[:0].frames, 23, hindsight, probability, 0.9, exponent, seed
      )
      with data.caught():
        buffer.add([episodes])
      for count, size in [(1, 2), (70, 2), (70, 3), (40, 9)]:
        batch = buffer.sample(count, size)
        yield [(x.dtype, x.shape, x.tobytes()) for x in tree.flatten(batch)]
        if exponent:
          buffer.update_priorities(batch[1].ids, np.sqrt(np.arange(count)))

    compiled = list(batches())
    with mock.patch.object(optional, 'kernels', lambda: None):
      self.assertEqual(list(batches()), compiled)


if __name__ == '__main__':
  absltest.main()
