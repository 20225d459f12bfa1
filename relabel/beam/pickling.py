"""Lets all `Episodes` through Beam's default coder, which is pickle.

A named tuple that was read from a file has a class that no module holds, so
pickle can't find it again. A registered coder would not do: Beam drops it
wherever a step has no type hint, as inside `Reshuffle`.
"""

import copyreg
from typing import Any

import tree

from relabel.episodes import episodes as episodes_lib
from relabel.episodes import structure
from relabel.episodes.episodes import Episodes


def register() -> None:
  """Teaches pickle, for the rest of this process."""
  copyreg.pickle(Episodes, _reduce_episodes)


def _reduce_episodes(episodes: Episodes) -> tuple[Any, ...]:
  tree.traverse(_register_tuple, (episodes.frames, episodes.extras))
  return _restore, (
    episodes.frames,
    episodes.lengths,
    episodes.extras,
    episodes.facts,
    episodes.fragments,
  )


def _restore(*parts: Any) -> Episodes:
  register()  # The process that receives episodes may pass them on.
  return episodes_lib.unchecked(*parts)


def _register_tuple(node: Any) -> None:
  if type(node).__module__ == structure.__name__:
    copyreg.pickle(type(node), _reduce_tuple)


def _reduce_tuple(value: Any) -> tuple[Any, ...]:
  description = structure.describe(value._make(value._fields))
  return structure.build, (description, value._asdict().get)
