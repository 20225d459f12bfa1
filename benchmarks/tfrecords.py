"""Times `load` on a TFRecord, beside TF-Agents' batched reader."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app
from tf_agents.utils import example_encoding_dataset

import relabel
from benchmarks import measure
from relabel.episodes import nest

_EPISODES, _STEPS, _BATCH = 500, 100, 4096


def _record(path: str, episodes: relabel.Episodes) -> None:
  """Writes the file with TF-Agents' own observer."""
  frames = episodes.to_trajectory()
  spec = nest.map(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), frames)
  observer = example_encoding_dataset.TFRecordObserver(path, spec, py_mode=True)
  for frame in nest.rows(frames):
    observer(frame)
  observer.close()


def _stock(path: str) -> Any:
  dataset = example_encoding_dataset.load_tfrecord_dataset(
    [path], buffer_size=1 << 20, add_batch_dim=False
  )
  return nest.concatenate([nest.to_numpy(x) for x in dataset.batch(_BATCH)])


def main(argv: Sequence[str]) -> None:
  del argv
  episodes = measure.walks(_EPISODES, _STEPS)
  with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, 'walks.tfrecord')
    _record(path, episodes)
    outputs: dict[str, Any] = {}
    seconds = measure.interleaved(
      {
        'load_tfrecord_dataset': lambda: outputs.update(stock=_stock(path)),
        'relabel.load': lambda: outputs.update(ours=relabel.load(path).frames),
      },
      rounds=5,
    )
  for output in outputs.values():
    want = episodes.frames
    np.testing.assert_equal(nest.row_types(output), nest.row_types(want))
    np.testing.assert_equal(nest.named(output), nest.named(want))
  for name, time in seconds.items():
    print(
      f'{name:22} {episodes.num_frames / time:10,.0f} frames a second: '
      f'{seconds["load_tfrecord_dataset"] / time:5.1f} x'
    )


if __name__ == '__main__':
  app.run(main)
