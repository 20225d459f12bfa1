"""Stored copies: relabel against two loops and a plain copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.trajectories import trajectory

import relabel
from benchmarks import measure
from relabel.episodes import nest
from relabel.episodes.frames import FIRST, LAST, Frames

_TOLERANCE = 0.2
# The loop gets only so many episodes: its cost for each frame is constant.
_LOOP_EPISODES = 2


def _buffer(like: relabel.Episodes, frames: int) -> Any:
  spec = nest.map(
    lambda column: tf.TensorSpec(column.shape[1:], column.dtype),
    like.to_trajectory(),
  )
  return tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1, frames)


def _frame_loop(source: Any, target: Any, goals: list[list[int]]) -> None:
  """What people write by hand: eager ops and `add_batch` for every frame."""
  stored = source.gather_all()
  target.clear()

  def frame(t: int) -> trajectory.Trajectory:
    return tf.nest.map_structure(lambda x: x[:, t], stored)

  def with_goal(observation: Any, goal: Any) -> Any:
    return tf.concat([observation[:, :6], goal], axis=1)

  length = stored.step_type.shape[1] // len(goals)
  for episode, frames in enumerate(goals):
    first = episode * length
    for t in range(first, first + length):
      target.add_batch(frame(t))
    for j in frames:
      goal = stored.observation[:, first + j, :6]
      for t in range(first, first + j):
        step, reached = frame(t), stored.observation[:, t + 1]
        done = bool(tf.norm(reached[:, :6] - goal) <= _TOLERANCE)
        step = step.replace(
          observation=with_goal(step.observation, goal),
          reward=tf.constant([float(done)]),
          discount=tf.constant([1.0 - done]),
          next_step_type=tf.constant([LAST]) if done else step.next_step_type,
        )
        target.add_batch(step)
        if done:
          break
      target.add_batch(
        step.replace(
          step_type=tf.constant([LAST]),
          observation=with_goal(reached, goal),
          next_step_type=tf.constant([FIRST]),
          reward=tf.zeros(1),
          discount=tf.ones(1),
        )
      )


def _numpy_loop(episodes: relabel.Episodes, goals: list[list[int]]) -> Any:
  """What a careful user writes: a few NumPy calls for each copy."""
  parts = []
  for first, last, frames in zip(
    episodes.starts, episodes.boundaries, goals, strict=True
  ):
    whole = Frames(
      *(
        x if isinstance(x, tuple) else x[first : last + 1]
        for x in episodes.frames
      )
    )
    parts.append(whole)
    for j in frames:
      reached = whole.observation[1 : j + 1, :6]
      done = np.linalg.norm(reached - reached[-1], axis=1) <= _TOLERANCE
      end = done.argmax() + 1
      copy = Frames(
        *(x if isinstance(x, tuple) else x[: end + 1].copy() for x in whole)
      )
      copy.observation[:, 6:] = reached[-1]
      copy.reward[:end], copy.discount[:end] = done[:end], ~done[:end]
      copy.step_type[end], copy.next_step_type[end - 1 :] = LAST, (LAST, FIRST)
      copy.action[end] = copy.action[end - 1]
      copy.reward[end], copy.discount[end] = 0, 1
      parts.append(copy)
  return nest.concatenate(parts)


def rates() -> dict[str, float]:
  """Checks each contender's output, and returns its frames out a second."""
  episodes = measure.walks(2000, 100)
  hindsight = relabel.Hindsight(
    relabel.ConcatLayout(6),
    relabel.SparseReward(_TOLERANCE),
    relabel.Visited(4),
  )
  output = relabel.apply(hindsight, episodes, seed=0)
  source = _buffer(episodes, episodes.num_frames)
  target = _buffer(episodes, output.num_frames)
  few = episodes[:_LOOP_EPISODES]
  expected = output[: 5 * _LOOP_EPISODES]
  loop_source = _buffer(few, few.num_frames)
  loop_target = _buffer(few, expected.num_frames)
  relabel.add_episodes(source, episodes)
  relabel.add_episodes(loop_source, few)
  # The loops are told the frames that relabel drew, so that results compare.
  drawn = output.observation[output.starts, 6:].reshape(-1, 5, 1, 6)[:, 1:]
  reached = episodes.observation[:, :6].reshape(len(episodes), 1, -1, 6)
  goals = (reached == drawn).all(axis=3).argmax(axis=2).tolist()
  looped = _numpy_loop(episodes, goals)
  np.testing.assert_equal(nest.flatten(looped), nest.flatten(output.frames))

  seconds = measure.interleaved(
    {
      'frame loop': lambda: _frame_loop(
        loop_source, loop_target, goals[:_LOOP_EPISODES]
      ),
      'NumPy loop': lambda: _numpy_loop(episodes, goals),
      'buffer to buffer': lambda: relabel.copy_replay_buffer(
        source, target, hindsight, seed=0
      ),
      'in memory': lambda: relabel.apply(hindsight, episodes, seed=0),
      'plain copy': lambda: nest.map(np.copy, output.frames),
    },
    rounds=5,
  )
  for buffer, right in ((loop_target, expected), (target, output)):
    found = relabel.read_episodes(buffer).frames
    np.testing.assert_equal(nest.flatten(found), nest.flatten(right.frames))

  result = {name: output.num_frames / time for name, time in seconds.items()}
  result['frame loop'] = expected.num_frames / seconds['frame loop']
  return result


def show(found: dict[str, float]) -> None:
  for name, rate in found.items():
    print(
      f'{name:18}{rate:14,.0f} frames/s{rate / found["frame loop"]:10,.0f} x '
      f'the loop{found["plain copy"] / rate:12,.1f} x the time of a plain copy'
    )


def main(argv: Sequence[str]) -> None:
  del argv
  show(rates())


if __name__ == '__main__':
  app.run(main)
