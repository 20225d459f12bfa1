"""Tables, targets and the chart."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.peers import contest, jobs, workloads

NOTES = """\
Times are microseconds, the median over turns of a turn's mean; in brackets, the
ratio to relabel's. One step is added before each sample, or one episode where
the row says so, and no one's adds are counted there. Datasets are read back to
back. Bytes are resident memory. A * refers to the output check below.
- Peers run with OMP_NUM_THREADS=1; relabel uses one thread as it is.
- Peers call a NumPy reward function, and relabel its own SparseReward.
- No peer recomputes termination. Only cpprb is run with priorities.
- cpprb relabels when it adds: its samples only copy rows, with fixed goals.
- Tianshou gives all of a batch's samples from one episode the same goal.
- TF-Agents' buffer relabels nothing, and np.take only gathers rows."""


class Target(NamedTuple):
  what: str
  value: float
  bound: float
  at_most: bool = False

  @property
  def met(self) -> bool:
    low, high = self.bound, self.value
    return high <= low if self.at_most else low <= high

  def __str__(self) -> str:
    side = 'most' if self.at_most else 'least'
    return (
      f'{"met" if self.met else "MISSED":7}{self.what}: {self.value:,.2f} '
      f'(at {side} {self.bound:,g})'
    )


def _name(contender: str) -> str:
  if contender == 'small':
    return 'relabel, small buffer'
  return jobs.CONTENDERS[contender][0]


def _title(row: contest.Row) -> str:
  return jobs.JOBS[row.job].title.format(row.size)


def line(row: contest.Row) -> str:
  """Returns each contender's figure, and its ratio to relabel's."""
  medians, cells = row.medians, []
  for name, value in medians.items():
    cell = f'{_name(name)} {value:,.{1 if value < 1000 else 0}f}'
    if name != 'relabel' and 'relabel' in medians:
      cell += f' ({value / medians["relabel"]:,.2f}x)'
    cells.append(cell + '*' * (name in row.problems))
  return f'  {_title(row):33}' + ''.join(f'{c:16}  ' for c in cells).rstrip()


def faults(rows: Sequence[contest.Row]) -> Iterator[str]:
  for row in rows:
    for name, found in row.problems.items():
      where = f'{_name(name)}, {row.workload}, {_title(row)}'
      yield f'* {where}: {"; ".join(found)}'


def targets(row: contest.Row) -> Iterator[Target]:
  """Yields those that the row's contenders allow to be judged."""
  medians, peer = row.medians, row.best_peer
  if 'relabel' not in medians:
    return
  ours, where = medians['relabel'], f'{row.workload}, {_title(row)}'
  vectors = row.workload == 'vectors'
  speedups: list[tuple[str | None, float]] = []
  if row.job in ('sample', 'prioritized', 'update', 'add'):
    speedups.append((peer, 2 if row.job == 'add' else 3))
  if vectors and row.size == 256:
    if row.job == 'sample':
      speedups += [('sb3', 8), ('cpprb', 1.5)]
    elif row.job == 'dataset':
      speedups.append(('tf_agents', 3))
    elif row.job == 'growth':
      what = f"{where}, time over the small buffer's"
      yield Target(what, ours / medians['small'], 1.5, True)
  for rival, bound in speedups:
    if rival is not None and rival in medians:
      what = f'{where}, times as fast as {_name(rival)}'
      yield Target(what, medians[rival] / ours, bound)
  if 'limit' in medians and row.size == 4096:
    what = f"{where}, time over np.take's"
    yield Target(what, ours / medians['limit'], 2.5, True)
  if vectors and row.job == 'bytes':
    yield Target(where, ours, 180, True)


def copy_targets(rates: dict[str, float]) -> list[Target]:
  """Judges the frames a second of `copies.rates`."""
  loop = rates['buffer to buffer'] / rates['frame loop']
  plain = rates['plain copy'] / rates['in memory']
  return [
    Target('copies, buffer to buffer, times as fast as the loop', loop, 20_000),
    Target("copies, in memory, time over a plain copy's", plain, 8, True),
  ]


def chart(
  rows: Sequence[contest.Row], shapes: dict[str, workloads.Workload], path: str
) -> None:
  """Draws the first workload's adds and samples, a panel for each."""
  from matplotlib import figure

  workload = rows[0].workload
  shown = [
    r for r in rows if r.workload == workload and r.job in ('add', 'sample')
  ]
  canvas = figure.Figure((1.4 + 2.9 * len(shown), 2.9), layout='constrained')
  panels = canvas.subplots(1, len(shown), sharey=True, squeeze=False)[0]
  for axes, row in zip(panels, shown, strict=True):
    times = {k: v for k, v in row.medians.items() if k != 'limit'}
    rates = [max(row.size, 1) * 1e6 / time for time in times.values()]
    colors = ['#1565c0' if name == 'relabel' else '#b0b7bf' for name in times]
    bars = axes.barh([_name(name) for name in times], rates, color=colors)
    labels = [f'{t:,.{1 if t < 10 else 0}f} µs' for t in times.values()]
    axes.bar_label(bars, labels, padding=3)
    axes.set(xlim=(0, 1.4 * max(rates)), xticks=[])
    axes.set_title(_title(row).capitalize(), loc='left', fontweight='bold')
    axes.tick_params(left=False)
    axes.spines[['top', 'right', 'bottom']].set_visible(False)
  panels[0].invert_yaxis()
  shape = shapes[workload]
  canvas.supxlabel(
    'Bars show speed (longer is faster), labels the time of a call.\n'
    f'{shape.transitions:,} transitions, {shape.title}.',
    fontsize=9,
    color='#555555',
  )
  canvas.savefig(path, dpi=150)
