"""Turns TF-Agents' `Trajectory` and `Transition` into episodes, and back."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors, fragments, nest
from relabel.episodes import frames as frames_lib
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import FIRST, LAST, Frames
from relabel.formats import columns, support
from relabel.formats.arrays import autoreset, trajectories

_TRANSITION = ('time_step', 'action_step', 'next_time_step')


def is_transition(record: Any) -> bool:
  return getattr(record, '_fields', None) == _TRANSITION


def frames_of(record: Any) -> Frames:
  """Returns a frame for each row of a `Trajectory` or a `Transition`."""
  try:
    if not is_transition(record):
      return Frames(*[getattr(record, name) for name in Frames._fields])
    now, act, after = record
    if problem := nest.differences(
      nest.row_types({'observation': after.observation}),
      nest.row_types({'observation': now.observation}),
    ):
      raise errors.InputError(
        f'In next_time_step, {problem} in time_step. Record both alike.'
      )
    return Frames(
      now.step_type,
      now.observation,
      act.action,
      act.info,
      after.step_type,
      after.reward,
      after.discount,
    )
  except AttributeError as error:
    raise errors.InputError(
      f'Its records hold {", ".join(list(nest.named(record))[:12]) or "a leaf"}'
      ', which is neither a Trajectory nor a Transition. Read them with '
      'TF-Agents, and pass their frames to `Episodes.from_trajectory`.'
    ) from error


def run_ends(record: Any) -> np.ndarray:
  """[rows - 1], whether the next row fails to go on from each."""
  frames = frames_of(record)
  ends = trajectories.run_ends((frames, {}))
  if not is_transition(record):
    return ends
  return ends | autoreset.jumps(
    {
      'observations': frames.observation,
      'next_observations': record.next_time_step.observation,
    }
  )


def without_open_end(record: Any) -> Any:
  """Drops the last run of rows, unless it ends with a boundary."""
  frames = frames_of(record)
  if not len(frames.step_type) or frames.step_type[-1] == LAST:
    return record
  stop = run_ends(record).nonzero()[0].max(initial=-1) + 1
  return columns.part(record, slice(stop))


def to_episodes(
  record: Any, rest: Any, first_id: int, boundary_terminates: bool
) -> Episodes:
  """Cuts a block of rows into episodes; `rest` holds rows that follow it."""
  frames, following = frames_of(record), frames_of(rest)
  extras, jumps = {}, 0
  if is_transition(record):
    # Where no record holds the observation after a run, its last step does.
    steps = len(frames.step_type)
    is_open = np.append(run_ends(record), True)[:steps]
    is_open &= (frames.step_type != LAST) & (frames.next_step_type != FIRST)
    unmarked = is_open & (frames.next_step_type != LAST)
    jumps = int(unmarked[: None if len(following.step_type) else -1].sum())
    index = np.arange(steps).repeat(is_open + 1)
    boundaries = (is_open + 1).cumsum()[is_open] - 1
    frames = frames_lib.gather_episodes(frames, index, boundaries)
    after = nest.named(record.next_time_step.observation)
    for name, column in nest.named(frames.observation).items():
      column[boundaries] = after[name][is_open]
    if nest.flatten(state := getattr(record.action_step, 'state', ())):
      extras['policy_state'] = nest.take(state, index)
  split = fragments.split(
    frames,
    np.array([len(frames.step_type)]),
    extras=extras,
    boundary_terminates=boundary_terminates,
  )
  if jumps:
    split.fragments['jump'] += jumps
  if len(frames.step_type) and trajectories.reset_between(frames, following):
    split.fragments['reset'] += 1
  return episodes_lib.from_split(split, first_id)


def as_transition(frames: Frames) -> Any:
  """Returns a `Transition` for each frame of whole episodes.

  As from a driver, a boundary has one too, from LAST to FIRST. Its next
  observation repeats its own.
  """
  from tf_agents.trajectories import policy_step, time_step, trajectory

  rows = np.arange(len(frames.step_type))
  reward, discount = nest.take((frames.reward, frames.discount), rows - 1)
  is_first = frames.step_type == FIRST
  discount[is_first] = 1
  for column in nest.flatten(reward):
    column[is_first] = 0
  after = nest.take(frames.observation, rows + (frames.step_type != LAST))
  return trajectory.Transition(
    time_step.TimeStep(frames.step_type, reward, discount, frames.observation),
    policy_step.PolicyStep(frames.action, (), frames.policy_info),
    time_step.TimeStep(
      frames.next_step_type, frames.reward, frames.discount, after
    ),
  )


def bare_frames(chunks: Iterable[Episodes], holder: str) -> Iterator[Frames]:
  """Yields frames with their filler marked, then names what else there was."""
  lost: dict[str, None] = {}
  count = 0
  for chunk in chunks:
    filler = chunk.boundaries[chunk.facts['filler']]
    frames = fragments.mark_filler(chunk.frames, filler)
    ids = np.arange(count, count + len(chunk))
    restored = episodes_lib.complete_facts({'id': ids}, len(chunk))
    if frames is not chunk.frames:
      restored['filler'] = chunk.facts['filler']
    facts = {
      name: column
      for name, column in chunk.facts.items()
      if name not in restored or (column != restored[name]).any()
    }
    names = nest.named({'extras': chunk.extras, 'facts': facts})
    lost.update(dict.fromkeys(names))
    count += len(chunk)
    yield frames
  support.left_out(holder, lost)
