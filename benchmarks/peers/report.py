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
- All call the same NumPy reward function, unless another reward is named.
- No peer recomputes termination. Only cpprb is run with priorities.
- cpprb relabels when it adds: its samples only copy rows, with fixed goals.
- Tianshou gives all of a batch's samples from one episode the same goal.
- GoalBuffer is given whole episodes, so its figures leave out recording.
- TF-Agents' buffer relabels nothing, and np.take only gathers rows."""
# By workload, job and batch size: a peer, and how many times its speed each of
# relabel's contenders should have.
_SPEEDUPS: dict[tuple[str, str, int], tuple[str, dict[str, float]]] = {
  ('vectors', 'sample', 256): (
    'cpprb',
    {'relabel': 2.5, 'goal_env': 2.5, 'sparse': 3, 'goal_buffer': 3},
  ),
  ('vectors', 'sample', 4096): ('cpprb', {'relabel': 4, 'goal_env': 4}),
  ('vectors', 'episode', 256): ('cpprb', {'relabel': 2}),
  ('vectors', 'update', 256): ('cpprb', {'relabel': 3}),
  ('vectors', 'add', 0): ('sb3', {'relabel': 1.5}),
  ('images', 'sample', 256): ('cpprb', {'sparse': 1}),
  ('images', 'sample', 4096): ('cpprb', {'sparse': 1}),
}
_MOST_BYTES = 180
_MOST_SECONDS = {'compiling': 15, 'cached': 1}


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
  medians, where = row.medians, f'{row.workload}, {_title(row)}'
  peer, bounds = _SPEEDUPS.get((row.workload, row.job, row.size), ('', {}))
  for name, bound in bounds.items():
    if name in medians and peer in medians:
      what = f'{where}, {_name(name)}, times as fast as {_name(peer)}'
      yield Target(what, medians[peer] / medians[name], bound)
  if (row.workload, row.job) == ('vectors', 'bytes') and 'relabel' in medians:
    yield Target(where, medians['relabel'], _MOST_BYTES, True)


def first_batch_targets(seconds: dict[str, float]) -> Iterator[Target]:
  """Judges the result of `first_batch.seconds`."""
  for case, value in seconds.items():
    what = f'seconds to the first batch, {case}'
    yield Target(what, value, _MOST_SECONDS[case], True)


def chart(
  rows: Sequence[contest.Row], shapes: dict[str, workloads.Workload], path: str
) -> None:
  """Draws the first workload's adds and samples, a panel for each."""
  from matplotlib import figure

  workload = rows[0].workload
  shown = [
    r for r in rows if r.workload == workload and r.job in ('add', 'sample')
  ]
  canvas = figure.Figure((4.2 * len(shown), 2.9), layout='constrained')
  panels = canvas.subplots(1, len(shown), squeeze=False)[0]
  for axes, row in zip(panels, shown, strict=True):
    times = {
      k: v for k, v in row.medians.items() if k not in ('limit', 'goal_env')
    }
    rates = [max(row.size, 1) * 1e6 / time for time in times.values()]
    colors = ['#1565c0' if name in jobs.OURS else '#b0b7bf' for name in times]
    bars = axes.barh([_name(name) for name in times], rates, color=colors)
    labels = [f'{t:,.{1 if t < 10 else 0}f} µs' for t in times.values()]
    axes.bar_label(bars, labels, padding=3)
    axes.set(xlim=(0, 1.4 * max(rates)), xticks=[])
    axes.set_title(_title(row).capitalize(), loc='left', fontweight='bold')
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[['top', 'right', 'bottom']].set_visible(False)
  shape = shapes[workload]
  canvas.supxlabel(
    'Bars show speed (longer is faster), labels the time of a call.\n'
    f'{shape.transitions:,} transitions, {shape.title}.',
    fontsize=9,
    color='#555555',
  )
  canvas.savefig(path, dpi=150)
