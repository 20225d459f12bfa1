"""Times relabel beside other hindsight buffers, and checks what each returns.

The peers are installed in .venv-peers at the first run. The exit status is 1 if
relabel's output is wrong; a missed target is only reported.
"""

import json
import pathlib
import sys
from collections.abc import Iterable, Sequence

from absl import app, flags

from benchmarks.peers import contest, first_batch, jobs, report, workloads


def _selection(name: str, known: Iterable[object]) -> flags.FlagHolder:
  choices = [str(choice) for choice in known]
  holder = flags.DEFINE_list(name, choices, f'Which {name} to run.')
  flags.register_validator(
    name,
    lambda chosen: bool(chosen) and set(chosen) <= set(choices),
    f'Choose from {",".join(choices)}.',
  )
  return holder


_WORKLOADS = _selection('workloads', workloads.WORKLOADS)
_JOBS = _selection('jobs', [*jobs.JOBS, 'first_batch', 'copies'])
_CONTENDERS = _selection('contenders', jobs.CONTENDERS)
_SIZES = _selection('sizes', jobs.SIZES)
_ROUNDS = flags.DEFINE_integer('rounds', 7, 'Timed turns for each figure.', 1)
_SHRINK = flags.DEFINE_integer(
  'shrink', 1, 'Stores so many times fewer episodes, for a trial run.', 1
)
_JSON = flags.DEFINE_string('json', None, 'A file for all the results.')
_CHART = flags.DEFINE_string('chart', None, 'A PNG file for the chart.')


def main(argv: Sequence[str]) -> None:
  if argv[1:]:
    raise app.UsageError(f'Unexpected arguments: {argv[1:]}')
  if _CHART.value and not {'add', 'sample'} & set(_JOBS.value):
    raise app.UsageError('--chart needs the job add or sample.')
  shapes = {
    name: shape._replace(episodes=max(shape.episodes // _SHRINK.value, 20))
    for name, shape in workloads.WORKLOADS.items()
    if name in _WORKLOADS.value
  }
  contenders = [name for name in jobs.CONTENDERS if name in _CONTENDERS.value]
  sizes = [int(size) for size in _SIZES.value]

  print(report.NOTES, flush=True)
  rows: list[contest.Row] = []
  for row in contest.rows(
    shapes, _JOBS.value, contenders, sizes, _ROUNDS.value
  ):
    if not rows or row.workload != rows[-1].workload:
      shape = shapes[row.workload]
      print(
        f'\n{row.workload}: {shape.transitions:,} transitions, {shape.title}'
      )
    print(report.line(row), flush=True)
    rows.append(row)
  targets = [target for row in rows for target in report.targets(row)]
  first = {}
  if 'first_batch' in _JOBS.value:
    first = first_batch.seconds()
    cells = [f'{case} {value:.2f} s' for case, value in first.items()]
    print('\nFrom a new buffer to its first batch:', ', '.join(cells))
    targets += report.first_batch_targets(first)
  rates = {}
  if 'copies' in _JOBS.value:
    from benchmarks import copies  # Loads TensorFlow.

    rates = copies.rates()
    print('\nStored copies')
    copies.show(rates)

  print('\nOutput check', *report.faults(rows), sep='\n')
  print('All other output is right.')
  print('\nTargets', *targets, sep='\n')
  if _JSON.value:
    results = {
      'workloads': {name: shape._asdict() for name, shape in shapes.items()},
      'rows': [{**row._asdict(), 'medians': row.medians} for row in rows],
      'first_batch': first,
      'copies': rates,
      'targets': [{**each._asdict(), 'met': each.met} for each in targets],
      'peer_environment': contest.pins(),
    }
    pathlib.Path(_JSON.value).write_text(json.dumps(results, indent=1) + '\n')
  if _CHART.value:
    report.chart(rows, shapes, _CHART.value)
  if any({*jobs.OURS, 'small'} & set(row.problems) for row in rows):
    sys.exit("relabel's output is wrong.")


if __name__ == '__main__':
  app.run(main)
