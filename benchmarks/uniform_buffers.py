"""Sampling and copying a `TFUniformReplayBuffer`, against its own methods."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app

import relabel
from benchmarks import measure
from relabel.episodes import nest
from relabel.testing import buffers

_STORED = 200_000
_ROUNDS = 400


def _fetch_sized() -> relabel.Episodes:
  sizes = {'observation': 25, 'achieved_goal': 3, 'desired_goal': 3, 'a': 4}
  rng = np.random.default_rng(0)
  columns = {
    name: rng.random((_STORED // 51 + 1, 51, size), np.float32)
    for name, size in sizes.items()
  }
  action = columns.pop('a')
  return measure.truncated(columns, action)


def _after(
  prepare: Callable[[], Any],
  contenders: Mapping[str, Callable[[], Any]],
  rounds: int = _ROUNDS,
) -> list[float]:
  """As `measure.interleaved`, with an untimed `prepare` before each call."""
  seconds = np.zeros((rounds, len(contenders)))
  for row in seconds:
    for i, call in enumerate(contenders.values()):
      prepare()
      start = time.perf_counter()
      call()
      row[i] = time.perf_counter() - start
  return np.median(seconds, axis=0).tolist()


def _report(name: str, seconds: Sequence[float]) -> None:
  theirs, ours = seconds
  print(
    f'{name:46} {theirs * 1e6:5.0f} us, relabel {ours * 1e6:5.0f} us: '
    f'{ours / theirs:.2f} x'
  )


def _frame(episodes: relabel.Episodes, position: int) -> Any:
  frames = episodes.to_trajectory()
  return nest.map(lambda x: tf.constant(x[position][None]), frames)


def _sample() -> None:
  """Times batches of 256 x 2: 50 after each episode, and one after a frame."""
  episodes = _fetch_sized()
  buffer = buffers.uniform(episodes.frames, 1, _STORED)
  relabel.add_episodes(buffer, episodes[: _STORED // 51])
  # A boundary frame, so that the next episode finds no open one before it.
  write = functools.partial(buffer.add_batch, _frame(episodes, 50))
  add_episode = functools.partial(relabel.add_episodes, buffer, episodes[:1])
  datasets = {
    'stock': buffer.as_dataset(256, 2),
    'relabel': relabel.as_dataset(buffer, 256, 2),
  }

  def repeat(call: Callable[[], Any]) -> None:
    for _ in range(50):
      call()

  for mode, wrap in (('eager', lambda f: f), ('tf.function', tf.function)):
    calls = {
      name: wrap(lambda batches=iter(dataset): next(batches))  # noqa: B008
      for name, dataset in datasets.items()
    }
    fifty = {name: functools.partial(repeat, f) for name, f in calls.items()}
    seconds = [s / 50 for s in _after(add_episode, fifty, _ROUNDS // 10)]
    _report(f'as_dataset, {mode}, 50 an episode: stock', seconds)
    _report(f'as_dataset, {mode}, 1 a frame: stock', _after(write, calls))


def _copy() -> None:
  """Times VaPRL's loop: collect an episode, copy it for 5 goals, and clear."""
  episode = measure.walks(1, 60)
  source = buffers.uniform(episode.frames, 1, 1000)
  target, other = [buffers.uniform(episode.frames, 1, _STORED) for _ in 'ab']
  goals = np.random.default_rng(0).normal(size=(20, 6))
  hindsight = relabel.Hindsight(
    relabel.ConcatLayout(6), relabel.SparseReward(0.2), relabel.Preset(goals)
  )
  episode = episode.replace(reward=np.zeros(61, np.float32))

  def collect() -> None:
    source.clear()
    relabel.add_episodes(source, episode)

  calls: dict[str, Callable[[], Any]] = {
    'add_batch': functools.partial(other.add_batch, _frame(episode, 1)),
    'copy': lambda: relabel.copy_replay_buffer(source, target, hindsight),
  }
  _report('copy_replay_buffer: one add_batch', _after(collect, calls))


def main(argv: Sequence[str]) -> None:
  del argv
  _sample()
  _copy()


if __name__ == '__main__':
  app.run(main)
