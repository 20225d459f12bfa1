"""Lets an outside controller, such as a joystick, replace planned actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.planning import planner as planner_lib
from relabel.planning import simulator, vectors

# From one observation and its planned action to another action, or None.
Controller = Callable[[nest.Nest, nest.Nest], nest.Nest | None]


def apply(
  controller: Controller,
  planner: planner_lib.Planner,
  time_step: Any,
  planned: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
  """Asks the controller about each row in turn. It runs in a graph.

  A row whose episode has ended is not asked about: its action is never taken.

  Returns:
    The actions to take [B, A], and which of them are the controller's [B].
  """

  def ask(
    ended: np.ndarray, actions: np.ndarray, *leaves: np.ndarray
  ) -> tuple[np.ndarray, np.ndarray]:
    actions, overridden = actions.copy(), np.zeros(len(actions), bool)
    observations = nest.pack(planner.observation, [x.copy() for x in leaves])
    proposals = planner_lib.to_actions(planner, actions)
    rows = zip(nest.rows(observations), nest.rows(proposals), strict=True)
    for row, (observation, proposal) in enumerate(rows):
      answer = None if ended[row] else controller(observation, proposal)
      if answer is not None:
        actions[row] = _flat(answer, proposal).clip(planner.low, planner.high)
        overridden[row] = True
    return actions, overridden

  actions, overridden = tf.numpy_function(
    ask,
    [time_step.is_last(), planned, *tf.nest.flatten(time_step.observation)],
    [tf.float32, tf.bool],
  )
  return (
    tf.ensure_shape(actions, planned.shape),
    tf.ensure_shape(overridden, planned.shape[:1]),
  )


def _flat(answer: Any, proposal: nest.Nest) -> np.ndarray:
  action = simulator.as_arrays('The override', answer)
  found, wanted = (
    {name: leaf.shape for name, leaf in nest.named({'action': x}).items()}
    for x in (action, proposal)
  )
  if found != wanted:
    raise errors.InputError(
      f'The override returned the shapes {found}. Return one action, with '
      f'{wanted}, or None.'
    )
  return simulator.finite('The override', vectors.flatten(action, 0))
