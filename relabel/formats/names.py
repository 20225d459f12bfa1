"""What other projects call their columns, and names that look like mistakes."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from relabel.episodes import errors
from relabel.formats import columns

# For the names that `rows` uses, those that are taken for them.
ALIASES = {
  'observations': ('obs',),
  'actions': ('acs', 'act', 'action'),
  'next_observations': ('next_obs',),
  'rewards': ('reward', 'rews', 'rew'),
  'terminals': ('terminated', 'terminations'),
  'timeouts': ('truncated', 'truncations'),
  'done': ('dones',),  # An end of either kind. Only formats with `obs` read it.
}


def spellings(*usual: str) -> tuple[str, ...]:
  """Returns the usual names, each with its aliases."""
  return tuple(name for key in usual for name in (key, *ALIASES[key]))


FIELDS = ('observations', 'actions', 'next_observations', 'rewards')
STEPS = (*FIELDS, 'terminals', 'timeouts')
ENDS = spellings('timeouts', 'done')
WITH_DONE = spellings(*ALIASES)
WITHOUT_DONE = spellings(*STEPS)
# What marks starts, ends or terminations somewhere, with any final s removed.
_MARKS = {
  *('done', 'is_done', 'not_done', 'mask', 'discount', 'reset'),
  *('terminal', 'is_terminal', 'terminated', 'termination', 'is_terminated'),
  *('timeout', 'time_out', 'truncated', 'truncation', 'is_truncated'),
  *('first', 'is_first', 'episode_start', 'last', 'is_last', 'episode_end'),
  *('episode_id', 'episode_index', 'episode_length'),
}


def usual(table: columns.Table, keys: Iterable[str]) -> columns.Table:
  """Renames the aliases of `keys`: `obs` to `observations`, and so on."""
  roots = columns.roots(table)
  names = {}
  for key in keys:
    found = [name for name in spellings(key) if name in roots]
    if len(found) > 1:
      raise errors.InputError(
        f'It has both {found[0]} and {found[1]}. Map one to extras/NAME with '
        '\0[columns=].'
      )
    names.update(dict.fromkeys(found, key))
  result = {}
  for name, column in table.items():
    root, slash, rest = name.partition('/')
    result[names.get(root, root) + slash + rest] = column
  return result


def warn_of_marks(unread: Iterable[str]) -> None:
  """Warns of the columns that may say where episodes end, but are not read."""
  if marks := [n for n in unread if n.lower().removesuffix('s') in _MARKS]:
    errors.warn(
      f'{", ".join(marks)} may mark where or how episodes end, but played no '
      'part in that. With \0[columns=], map a column that is 1 in last rows to '
      'terminals or timeouts, and any other to extras/NAME.'
    )


def warn_of_targets(mapping: Mapping[str, str], known: Collection[str]) -> None:
  """Warns where `Options.columns` maps to a name that means nothing."""
  for ours, theirs in mapping.items():
    root = ours.split('/')[0]
    if root not in known and not ours.startswith('extras/'):
      near = difflib.get_close_matches(root, [*known, 'extras'], 1)
      advice = (
        f'Did you mean {near[0]}?' if near else f'It knows {", ".join(known)}.'
      )
      errors.warn(
        f'{theirs} is mapped to {ours}, which means nothing in this format. '
        f'{advice} For an extra, map it to extras/{ours}.'
      )


def as_extras(rest: Mapping[str, Any]) -> dict[str, Any]:
  """Returns nests of spare columns, with `extras/NAME` as the extra NAME."""
  others = dict(rest)
  named = others.pop('extras') if isinstance(rest.get('extras'), dict) else {}
  if twice := sorted(named.keys() & others.keys()):
    raise errors.InputError(f'{twice[0]} is also under extras/. Rename one.')
  return {**others, **named}
