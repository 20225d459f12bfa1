"""Finds the label that says whether a state is unsafe."""

import numbers
from collections.abc import Iterable, Mapping

import numpy as np

from relabel.episodes import errors, nest

# A key of a dictionary observation, or a column of a flat one.
Key = str | int
# The extra in which `AddGoal` marks the frames where episodes end in failure.
CRASH = 'crash_frame'


def check_key(name: str, key: Key) -> Key:
  if isinstance(key, bool) or not isinstance(key, str | numbers.Integral):
    raise errors.InputError(
      f'{errors.option(name)} must be a key of the observation, or a flat '
      f"one's column number; got {key!r}."
    )
  return key if isinstance(key, str) else int(key)


def view(observation: nest.Nest, key: Key) -> np.ndarray:
  """Returns the labels of observations [N, ...], as a view [N]."""
  if isinstance(key, str):
    labels = nest.field(observation, key)
    if any(size != 1 for size in labels.shape[1:]):
      raise errors.InputError(
        f'The unsafe label {key!r} has shape {labels.shape[1:]}. Name a field '
        'with one number for each frame.'
      )
    return labels.squeeze(tuple(range(1, labels.ndim)))
  if not (
    isinstance(observation, np.ndarray)
    and observation.ndim == 2
    and -observation.shape[1] <= key < observation.shape[1]
  ):
    raise errors.InputError(
      f'There is no column {key} for the unsafe label in '
      f'{nest.row_types({"observation": observation})}. Give a column of a '
      "flat observation, or a dictionary's key."
    )
  return observation[:, key]


def raw_name(observation: nest.Nest, key: Key) -> str:
  """Names the extra that holds the labels as they were before discounting."""
  if isinstance(key, str):
    return f'raw_{key.replace("/", "_")}'
  return f'raw_column_{key % observation.shape[1]}'


def raw(
  observation: nest.Nest, extras: Mapping[str, nest.Nest], key: Key
) -> np.ndarray:
  """Returns the labels [N] as the environment gave them."""
  stored = view(observation, key)
  return extras.get(raw_name(observation, key), stored)


def crashes(extras: Mapping[str, nest.Nest]) -> np.ndarray | None:
  """Returns which frames [N] are marked as crashes; None if no frame is."""
  marks = extras.get(CRASH)
  return marks.reshape(-1) != 0 if marks is not None and marks.any() else None


def discounted_key(
  observation: nest.Nest, extras: Mapping[str, nest.Nest]
) -> Key | None:
  """Returns the key of a label whose raw form is among the extras, if any."""
  keys: Iterable[Key] = nest.named(observation)
  if isinstance(observation, np.ndarray):
    keys = range(observation.shape[1] if observation.ndim == 2 else 0)
  found = (key for key in keys if raw_name(observation, key) in extras)
  return next(found, None) if extras else None


def check_values(labels: np.ndarray, key: Key) -> None:
  """Refuses a field that can't be a label, such as a wrong column."""
  bad = ~((labels >= 0) & (labels <= 1))
  if bad.any():
    raise errors.InputError(
      f'The unsafe label {key!r} holds {labels[bad][0]}. Name a field that is '
      '1 where the state is unsafe and 0 elsewhere.'
    )
