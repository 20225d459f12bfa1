"""What `RelabelObserver` costs for each step, against plain `add_batch`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app
from tf_agents.drivers import dynamic_step_driver, py_driver
from tf_agents.environments import tf_py_environment
from tf_agents.policies import random_py_policy, random_tf_policy
from tf_agents.replay_buffers import tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec
from tf_agents.utils import common, nest_utils

import relabel
from benchmarks import measure
from relabel import envs
from relabel.episodes import nest

_STEPS = 1000
_ROWS = (100, 1000, 10_000)
_HINDSIGHT = relabel.Hindsight(
  relabel.ConcatLayout(2), relabel.SparseReward(0.1), relabel.Visited(4)
)


def _env() -> envs.Tabletop:
  """A random policy nearly always uses all of its 50 steps."""
  return envs.Tabletop(max_steps=50, seed=0)


def _buffer(policy: Any) -> Any:
  spec = tensor_spec.from_spec(policy.trajectory_spec)
  return tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1, 200_000)


def _eager() -> dict[str, float]:
  """Times the observers alone, on the frames that a `PyDriver` delivered."""
  env = _env()
  policy = random_py_policy.RandomPyPolicy(
    env.time_step_spec(), env.action_spec(), seed=0
  )
  frames: list[Any] = []
  py_driver.PyDriver(env, policy, [frames.append], max_steps=_STEPS).run(
    env.reset()
  )
  batched = [nest_utils.batch_nested_array(frame) for frame in frames]
  add_batch = _buffer(policy).add_batch
  observer = relabel.RelabelObserver(_buffer(policy), _HINDSIGHT, seed=0)
  seconds = measure.interleaved(
    {
      'add_batch': lambda: [add_batch(frame) for frame in batched],
      'observer': lambda: [observer(frame) for frame in frames],
    },
    rounds=5,
  )
  return {name: time / len(frames) for name, time in seconds.items()}


def _graph() -> dict[str, float]:
  """Times whole steps of a `DynamicStepDriver` in a graph."""

  def run(make_observer: Callable[[Any], Any]) -> Callable[[], Any]:
    env = tf_py_environment.TFPyEnvironment(_env())
    policy = random_tf_policy.RandomTFPolicy(
      env.time_step_spec(), env.action_spec()
    )
    driver = dynamic_step_driver.DynamicStepDriver(
      env, policy, [make_observer(_buffer(policy))], num_steps=_STEPS
    )
    return common.function(driver.run)

  seconds = measure.interleaved(
    {
      'add_batch': run(lambda buffer: buffer.add_batch),
      'observer': run(lambda b: relabel.RelabelObserver(b, _HINDSIGHT, seed=0)),
    },
    rounds=11,
  )
  return {name: time / _STEPS for name, time in seconds.items()}


def _rows() -> dict[str, float]:
  """Times a frame, with many rows, whose episodes end at different times."""
  episode = measure.walks(1, 49).to_trajectory()
  spec = nest.map(
    lambda x: tensor_spec.TensorSpec(x.shape[1:], x.dtype), episode
  )

  def run(rows: int) -> Callable[[], Any]:
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, rows, 200)
    observer = relabel.RelabelObserver(buffer)
    steps = [nest.take(episode, (np.arange(rows) + t) % 50) for t in range(50)]
    return lambda: [observer(frames) for frames in steps]

  seconds = measure.interleaved({str(n): run(n) for n in _ROWS}, rounds=3)
  return {rows: time / (50 * int(rows)) for rows, time in seconds.items()}


def main(argv: Sequence[str]) -> None:
  del argv
  for name, benchmark in (('PyDriver', _eager), ('graph', _graph)):
    plain, ours = benchmark().values()
    print(
      f'{name:9} add_batch {plain * 1e6:6.0f} us a step, observer '
      f'{ours * 1e6:6.0f} us: {ours / plain:.2f} x'
    )
  for rows, time in _rows().items():
    print(f'{int(rows):6,} rows {time * 1e6:6.2f} us a frame')


if __name__ == '__main__':
  app.run(main)
