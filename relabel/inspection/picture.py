"""Draws a survey. Imports matplotlib on use."""

import collections
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.formats import atomic, support
from relabel.inspection import sample as sample_lib
from relabel.inspection import survey as survey_lib
from relabel.inspection import text

_BLUE, _ORANGE, _GREEN, _GREY = '#3b75af', '#e8a33d', '#3f9b6b', '#9aa0a6'
_TRACKS = (
  *('#3b75af', '#e07b28', '#3f9b6b', '#c9484d', '#8666b5', '#8c5f4d'),
  *('#d56fb0', '#1fa9bd'),
)
_MARKS: dict[str, dict[str, Any]] = {
  'start': {'marker': 'o', 'ms': 5, 'mfc': 'white', 'zorder': 3},
  'goal': {'marker': '*', 'ms': 14, 'mec': 'white', 'mew': 0.6, 'zorder': 4},
  'first success (cut point)': {'marker': 'o', 'ms': 11, 'mfc': 'none'},
  'terminated': {'marker': 's', 'ms': 5, 'zorder': 5},
  'truncated': {'marker': 'x', 'ms': 7, 'mew': 1.8, 'zorder': 5},
  'jump': {'marker': 'D', 'ms': 7, 'mfc': 'red', 'mec': 'black', 'zorder': 6},
}
_STYLE = {
  'text.parse_math': False,  # A file's name may hold dollar signs.
  'font.size': 10,
  'axes.spines.top': False,
  'axes.spines.right': False,
  'axes.titlelocation': 'left',
  'axes.titlesize': 11,
  'legend.frameon': False,
  'legend.fontsize': 9,
}
_BINS = 30
_LARGEST = 1e100  # Beyond it, the arithmetic of axes overflows.

# Takes frames [P] and points [P, D], and returns positions [P, 2].
_Projection = Callable[[np.ndarray, np.ndarray], np.ndarray]


def check(path: str) -> None:
  """Raises unless a picture can be drawn, and written at `path`."""
  if not path.lower().endswith('.png'):
    raise errors.InputError(f'The picture is a PNG: end {path} in .png.')
  atomic.check(path, overwrite=True)
  support.require('matplotlib', 'plot')


def styled() -> Any:
  """Returns the context in which figures are drawn and saved."""
  from matplotlib import style

  return style.context(['default', _STYLE])


def save(picture: Any, path: str) -> None:
  """Writes a figure of `draw`, whole or not at all."""
  try:
    with (
      styled(),
      warnings.catch_warnings(),
      atomic.replacing(path, overwrite=True) as draft,
    ):
      warnings.filterwarnings('ignore', 'Glyph .* missing')
      picture.savefig(draft, format='png', dpi=110)
  except OSError as error:
    raise errors.InputError(
      f'{path} was not written: {error.strerror or error}. Write it elsewhere.'
    ) from error


def draw(
  survey: survey_lib.Survey,
  sample: sample_lib.Sample,
  report: Mapping[str, Any],
) -> Any:
  """Returns a figure with some episodes, and two histograms of them all."""
  from matplotlib import figure

  with styled():
    picture = figure.Figure(figsize=(10, 5.6), layout='constrained')
    axes = picture.subplot_mosaic('TL\nTS', width_ratios=(1.45, 1))
    picture.suptitle(_heading(report), x=0.01, ha='left', weight='bold')
    _draw_tracks(axes['T'], sample, report)
    _histogram(
      axes['L'],
      [
        ('terminated', _BLUE, survey.terminated),
        ('truncated', _ORANGE, survey.truncated),
      ],
    )
    axes['L'].set(title='Length', xlabel='Steps')
    if survey.successes and report['audit']:
      _draw_successes(axes['S'], survey, survey.successes.first)
    else:
      returns = sample.returns[np.abs(sample.returns) < _LARGEST]
      _histogram(axes['S'], [('', _GREEN, collections.Counter(returns))])
      axes['S'].set(title='Return', xlabel='Sum of the stored rewards')
  return picture


def _heading(report: Mapping[str, Any]) -> str:
  first, *rest = report['files']
  name = errors.plain(os.path.basename(first['path'].rstrip(os.sep)))
  name = name if len(name) <= 44 else f'{name[:20]}...{name[-20:]}'
  name = text.title({'files': [{'path': name}, *rest]})
  faults = len(report['faults'])
  return (
    f'{name}: {text.counted(report["episodes"], "episode")}, '
    f'{text.counted(faults, "fault") if faults else "no faults"}'
  )


def _draw_tracks(
  axes: Any, sample: sample_lib.Sample, report: Mapping[str, Any]
) -> None:
  from matplotlib import lines

  tracks = [track for track in sample.tracks if track.points.size]
  if not tracks:
    axes.text(0.5, 0.5, 'No numbers to draw', ha='center', color=_GREY)
    axes.set_axis_off()
    return
  jumps = collections.defaultdict(list)
  for fault in report['faults']:
    for place in fault['places'] if fault['kind'] == 'jump' else ():
      jumps[place['file'], place['episode']].append(place['frame'])
  project = _projection(axes, sample, tracks)
  used = set()
  for track, colour in zip(tracks, _TRACKS, strict=False):
    path = project(track.time, _drawable(track.points))
    axes.plot(*path.T, color=colour, lw=1.4, alpha=0.85)
    leaps = track.time.searchsorted(jumps[track.start[:2]], side='right') - 1
    marks = {
      'start': path[:1],
      'first success (cut point)': path[
        (track.time == track.success) & (track.time > 0)
      ],
      'terminated' if track.terminated else 'truncated': path[-1:],
      'jump': path[leaps],
    }
    if track.goals is not None:
      goals = project(track.time[1:], _drawable(track.goals[:-1]))
      # The last step under each goal.
      kept = np.append(np.diff(track.goals[:-1], axis=0).any(axis=1), True)
      marks['goal'] = goals[kept][-10:]
      missing = np.array([path[-1], goals[-1]])
      axes.plot(*missing.T, color=colour, lw=0.9, ls=':', alpha=0.7)
    for name, points in marks.items():
      if len(points):
        axes.plot(*points.T, color=colour, ls='', **_MARKS[name])
        used.add(name)
  handles = [
    lines.Line2D([], [], color='#444444', ls='', label=name, **look)
    for name, look in _MARKS.items()
    if name in used
  ]
  axes.figure.legend(
    handles=handles, loc='outside lower left', ncols=6, handletextpad=0.2
  )
  shown = text.counted(report['episodes'], 'episode')
  if len(tracks) < report['episodes']:
    shown = f'{len(tracks)} of {shown}'
  space = 'observation' if sample.space == 'observation' else 'goal'
  axes.set_title(f'{shown} in {space} space')
  axes.grid(alpha=0.2)


def _drawable(points: np.ndarray) -> np.ndarray:
  return np.where(np.abs(points) < _LARGEST, points, np.nan)


def _projection(
  axes: Any, sample: sample_lib.Sample, tracks: Sequence[sample_lib.Track]
) -> _Projection:
  """Chooses the two axes of the picture, and labels them."""
  names = [f'{sample.space.capitalize()}[{i}]' for i in sample.columns]
  width = tracks[0].points.shape[1]
  if width == 1:
    far = sample.space == 'distance'
    axes.set(xlabel='Frame', ylabel='Distance to the goal' if far else names[0])
    axes.xaxis.get_major_locator().set_params(integer=True)
    return lambda time, points: np.column_stack([time, points])
  if sample.space == 'goal':
    axes.set_aspect('equal', adjustable='datalim')
  if width == 2:
    axes.set(xlabel=names[0], ylabel=names[1])
    return lambda _, points: points
  cloud = [p for t in tracks for p in (t.points, t.goals) if p is not None]
  rows = _drawable(np.concatenate(cloud))
  rows = rows[~np.isnan(rows).any(axis=1)]
  centre = rows.sum(axis=0) / max(len(rows), 1)
  spread, directions = np.linalg.eigh((rows - centre).T @ (rows - centre))
  shares = spread[::-1].clip(0) / (spread.sum() or 1)
  for axis, i in ((axes.xaxis, 0), (axes.yaxis, 1)):
    axis.set_label_text(
      f'Principal component {i + 1} ({shares[i]:.0%} of the variance)'
    )
  return lambda _, points: (points - centre) @ directions[:, :-3:-1]


def _draw_successes(
  axes: Any, survey: survey_lib.Survey, first: collections.Counter[int]
) -> None:
  lengths = survey.terminated + survey.truncated
  reached = collections.Counter({k: n for k, n in first.items() if k})
  edges = _edges(np.array([1, max(lengths)]))
  _histogram(axes, [('', _GREEN, reached)], edges)
  size = edges[-1] - edges[0]
  width = max(edges[1] - edges[0], size / 15)
  never = edges[-1] + size / 10 + width / 2
  axes.bar(never, first[0], width, color=_GREY)
  ticks = [t for t in axes.get_xticks() if 0 <= t <= edges[-1] and t % 1 == 0]
  axes.set_xticks([*ticks, never], [*(f'{t:,.0f}' for t in ticks), 'never'])
  axes.set(
    title=f'Success: {reached.total() / first.total():.0%} reach their goal',
    xlabel='Steps to the first success',
  )


def _edges(values: np.ndarray) -> np.ndarray:
  """Returns the edges of bins; whole numbers get bins of a whole width."""
  low, high = (values.min(), values.max()) if len(values) else (0, 0)
  if (values % 1 == 0).all() and max(-low, high) < 1e12:
    width = np.ceil((high - low + 1) / _BINS)
    return low - 0.5 + width * np.arange((high - low) // width + 2)
  margin = max(abs(low), abs(high)) * 1e-3
  return np.linspace(low - margin, high + margin, _BINS + 1)


def _histogram(
  axes: Any,
  groups: Sequence[tuple[str, str, Mapping[Any, int]]],
  edges: np.ndarray | None = None,
) -> None:
  """Stacks groups, each a label, a colour and the episodes for each value."""
  if edges is None:
    edges = _edges(np.array([v for *_, counts in groups for v in counts]))
  widths, bottom = np.diff(edges), np.zeros(len(edges) - 1)
  for label, colour, counts in groups:
    if counts:
      heights, _ = np.histogram(list(counts), edges, weights=[*counts.values()])
      centres = edges[:-1] + widths / 2
      bars = axes.bar(centres, heights, 0.9 * widths, bottom, color=colour)
      bars.set_label(label and f'{label} ({heights.sum():,})')
      bottom = bottom + heights
  if any(label and counts for label, _, counts in groups):
    axes.legend(loc='upper left', ncols=2, borderaxespad=0)
    axes.set_ylim(0, 1.22 * bottom.max())
  if len(widths) < 5:  # A lone bar should not fill the panel.
    axes.update_datalim([(edges[0] - 2, 0), (edges[-1] + 2, 0)])
    axes.autoscale_view(scaley=False)
  axes.set_ylabel('Episodes')
  for axis in (axes.xaxis, axes.yaxis):
    axis.get_major_locator().set_params(integer=True, nbins=6)
