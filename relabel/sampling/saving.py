"""Takes a snapshot of a `BufferCore`, and restores one."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from relabel.episodes.episodes import Episodes
from relabel.sampling import buffer as buffer_lib
from relabel.sampling import intake, snapshots, store_source
from relabel.sampling import store as store_lib


def snapshot(core: buffer_lib.BufferCore) -> dict[str, Any]:
  """Returns a nest for `restore`. Hold `core.lock` while it is in use."""
  ours = core.priorities
  state: dict[str, Any] = {
    'store': snapshots.take(core.store, ours.mass if ours else None),
    'rng': json.dumps(core.rng.bit_generator.state),
    **{name: getattr(core, name) for name in buffer_lib.DEFAULTS},
  }
  core.ids.saved(state['store']['counts'])
  if facts := core.store.facts():
    state['facts'] = facts
  if core.goes_on:
    state['goes_on'] = True
  if core.intake.unsafe_key is None and core.store.columns.extras:
    state['crashes'] = True
  if ours:
    state.update(exponent=ours.exponent, highest=ours.highest)
    ours.follow()
  if core.shown:
    shown = core.episodes(core.shown[0].store)
    fields = shown.frames, shown.lengths, shown.extras, shown.facts
    state['demonstrations'] = (*fields, core.shown[1])
  return state


def restore(
  core: buffer_lib.BufferCore,
  state: dict[str, Any],
  pieces: Iterable[snapshots.Snapshot] | None = None,
) -> int:
  """Takes a snapshot. A refusal changes nothing; a failure leaves it empty.

  Args:
    state: The snapshot. Without priorities in it, all steps start anew.
      Without demonstrations, any that are here stay.
    pieces: Those of its store, if `state` holds only the head.

  Returns:
    How many of the oldest frames found no room.
  """
  stored, ours = state['store'], core.priorities
  if 'mass' in state:  # Version 1.
    stored = {**stored, 'mass': state['mass']}
  names = sorted(stored.get('infos', {}))
  if ours and state.get('exponent', ours.exponent) != ours.exponent:
    raise snapshots.mismatch(
      f'has priority_exponent {state["exponent"]}, not {ours.exponent}'
    )
  if (names or stored['counts'][3]) and names != sorted(core.intake.infos):
    raise snapshots.mismatch(
      f'holds the infos {names}, not {sorted(core.intake.infos)}'
    )
  indexed = core.intake.unsafe_key is not None or 'crashes' in state
  index = store_source.all_safe(np.arange(0)) if indexed else {}
  snapshots.check(store_lib.Store(core.store.like, 2, index), stored)
  if pieces is None:
    pieces = snapshots.pieces(stored)
  with core.lock:
    if stored['capacity'] == core.store.capacity:  # Else all ids are new.
      core.ids.restored(stored['counts'], core.store.end)
    core.clear()
    store_source.keep_index(core.store, indexed)
    core.goes_on = core.intake.goes_on = 'goes_on' in state
    core.rng.bit_generator.state = json.loads(str(state['rng']))
    for name in buffer_lib.DEFAULTS.keys() & state.keys():
      setattr(core, name, float(state[name]))
    if ours:
      ours.highest = float(state.get('highest', 1))
      ours.trust(0)
    snapshots.restore(core.store, stored, pieces, ours.mass if ours else None)
    if 'facts' in state:
      core.store.set_facts(state['facts'])
    if ours and 'mass' in stored:
      ours.trust(core.store.end)
    if 'demonstrations' in state:
      frames, lengths, extras, facts, share = state['demonstrations']
      shown = Episodes(frames, lengths, extras=extras, facts=facts)
      source, infos = core.intake.source_of(shown), core.intake.infos_of(shown)
      part = intake.Part(source, infos, None, None)
      core.shown = core.with_demonstrations(None, [part]), float(share)
    return int(stored['counts'][3]) - core.num_frames
