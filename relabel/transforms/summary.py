"""`Summary`, the account of a piece of work."""

import dataclasses

from relabel.episodes import fragments as fragments_lib


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
  """What went in and what came out. `str()` words it.

  Attributes:
    episodes_in: The episodes that were read.
    frames_in: Their frames, boundaries included.
    episodes_out: The episodes that came out, originals and copies.
    frames_out: Their frames.
    copies: How many relabeled copies were made.
    success_before: The share of the episodes given to `Hindsight` whose last
      step was a success; None if nothing was relabeled.
    success_after: The same for the episodes that came out of it.
    truncated: How many terminations `TimeLimits` turned into truncations; None
      if it didn't run.
    fragments: How many fragments of each kind the sources held.
  """

  episodes_in: int
  frames_in: int
  episodes_out: int
  frames_out: int
  copies: int
  success_before: float | None
  success_after: float | None
  truncated: int | None
  fragments: dict[str, int]

  def __str__(self) -> str:
    before = _line(self.episodes_in, self.frames_in, self.success_before)
    after = _line(self.episodes_out, self.frames_out, self.success_after)
    copies = f' (copies: {self.copies:,})' if self.copies else ''
    limits = ''
    if self.truncated is not None:
      limits = f'Terminations read as time limits: {self.truncated:,}\n'
    return (
      f'In:  {before}\nOut: {after}{copies}\n{limits}'
      f'Fragments: {fragments_lib.describe(self.fragments)}'
    )


def _line(episodes: int, frames: int, success: float | None) -> str:
  share = '' if success is None else f', {success:.1%} end in success'
  return f'{episodes:,} episodes, {frames:,} frames{share}'
