"""What other projects call their columns, and names that look like mistakes."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from relabel.episodes import errors
from relabel.formats import columns

# For the names that `rows` uses, those that are taken for them.
ALIASES = {
  'observations': ('obs',),
  'actions': ('acs', 'act', 'acts', 'action'),
  'next_observations': ('next_obs',),
  'rewards': ('reward', 'rews', 'rew'),
  'terminals': ('terminated', 'terminations'),
  'timeouts': ('truncated', 'truncations'),
  'done': ('dones',),  # An end of either kind.
}


def spellings(*usual: str) -> tuple[str, ...]:
  """Returns the usual names, each with its aliases."""
  return tuple(name for key in usual for name in (key, *ALIASES[key]))


FIELDS = ('observations', 'actions', 'next_observations', 'rewards')
STEPS = (*FIELDS, 'terminals', 'timeouts')
ENDS = spellings('timeouts', 'done')
# The other ways to say where episodes end, each with its names.
MARKS = {
  'done': ('dones', 'episode_terminals', 'is_last', 'dones_float'),
  'episode_starts': ('episode_start', 'is_first'),
  'episode_index': ('episode_id', 'episode_ids', 'episode_idx', 'traj_id'),
  'episode_step': ('frame_index', 'step', 'steps', 'timestep', 'timesteps'),
  'episode_sizes': ('episode_lengths',),
  'episode_ends': ('episode_end',),
}
WITH_MARKS = (*spellings(*STEPS), *MARKS)
# What marks starts, ends or terminations somewhere, in words joined by _.
_LIKE_A_MARK = re.compile(
  r'(.*_)?(done|terminal|terminated|termination|time_?out|trunc(ated|ation)?'
  r'|(auto)?reset)s?(_(float|flag|mask)s?)?'
  r'|(is_)?(mask|discount|first|last|start|end|valid|episode)s?'
  r'|(new|end_of|start_of)_episode'
  r'|(ep|episode|traj|trajectory|path|rollout|demo|env)_(start|begin|end|over'
  r'|id|idx|index|indice|len|length|size|boundarie)s?'
)


def usual(table: columns.Table, keys: Iterable[str]) -> columns.Table:
  """Renames the aliases of `keys`: `obs` to `observations`, and so on."""
  roots = columns.roots(table)
  names = {}
  for key in keys:
    found = [name for name in spellings(key) if name in roots]
    if len(found) > 1:
      raise errors.InputError(
        f'It has both {found[0]} and {found[1]}. Map one to extras/NAME with '
        f'{errors.option("columns=")}.'
      )
    names.update(dict.fromkeys(found, key))
  result = {}
  for name, column in table.items():
    root, slash, rest = name.partition('/')
    result[names.get(root, root) + slash + rest] = column
  return result


def is_mark(name: str) -> bool:
  """Says whether a column's name suggests that it marks ends or starts."""
  return not name.startswith('extras/') and bool(
    _LIKE_A_MARK.fullmatch(re.split('[/.]', name.lower())[-1])
  )


def warn_of_marks(unread: Iterable[str]) -> None:
  """Warns of the columns that may say where episodes end, but are not read."""
  if marks := list(filter(is_mark, unread)):
    errors.warn(
      f'{", ".join(marks)} may mark where or how episodes end, but played no '
      f'part in that. {mark_advice()}, and any other to extras/NAME.'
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


def ends_are_given() -> str:
  return (
    f'It gives its episodes, so {errors.option("autoreset")} and '
    f'{errors.option("episode_rows")} play no part.'
  )


def mark_advice() -> str:
  return (
    f'With {errors.option("columns=")}, map a column that is 1 in last rows to '
    'terminals or timeouts, one that is 1 in first rows to episode_starts, '
    'numbers to episode_index, episode_step, episode_sizes or episode_ends'
  )
