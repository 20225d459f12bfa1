"""Draws predicted beside actual trajectories. Imports matplotlib on use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relabel.episodes import errors
from relabel.inspection import picture

_COLUMNS, _STEPS = 3, 100


def draw(arrays: Mapping[str, np.ndarray]) -> Any:
  """Returns a figure of what `relabel-plan --mode=predict` writes."""
  from matplotlib import figure, ticker

  start, actual = arrays['start'], arrays['actual']
  ahead = np.arange(actual.shape[1] + 1)
  moved = np.abs(actual - start[:, None]).mean(axis=(0, 1))
  columns = np.sort(np.argsort(-moved, kind='stable')[:_COLUMNS])
  episode = np.bincount(arrays['episode']).argmax()
  rows = np.flatnonzero(arrays['episode'] == episode)[:_STEPS]
  with picture.styled():
    result = figure.Figure(figsize=(10, 5), layout='constrained')
    axes = result.subplot_mosaic(
      [['error', str(column)] for column in columns], width_ratios=(1, 1.8)
    )
    for name, label in (('error', 'model'), ('no_change_error', 'no change')):
      axes['error'].plot(ahead[1:], arrays[name], '.-', label=label)
    axes['error'].set(
      title=f'Mean Euclidean error, {len(start):,} windows',
      xlabel='Steps ahead',
      ylim=(0, None),
    )
    axes['error'].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes['error'].legend()
    for column in columns:
      panel = axes[str(column)]
      # Each prediction starts where the one before it ends.
      for name, colour, shown in (
        ('actual', '0.65', rows),
        ('predicted', 'C0', rows[:: actual.shape[1]]),
      ):
        paths = np.column_stack(
          [start[shown, column], arrays[name][shown, :, column]]
        )
        times = arrays['time'][shown, None] + ahead
        panel.plot(times.T, paths.T, color=colour)[0].set_label(name)
      panel.plot(times[:, 0], paths[:, 0], 'C0.')
      panel.set_title(errors.plain(arrays['columns'][column])[:80])
    panel.set_xlabel(f'Step of episode {episode}')
    axes[str(columns[0])].legend(ncols=2)
  return result
