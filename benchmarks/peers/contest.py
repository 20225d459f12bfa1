"""Starts a process for each contender, and lets them take turns."""

import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.peers import jobs, workloads
from tools import run

_HERE = pathlib.Path(__file__).resolve().parent
_TURN_SECONDS = 0.06
# A contender whose turns are long stops after this, and after three turns.
_SECONDS_A_ROUND = 0.2
# PyTorch's threads make a sample up to 40 times slower when a core is busy. Set
# OMP_NUM_THREADS yourself to try more.
_PEER_SETTINGS = {'OMP_NUM_THREADS': '1', 'RL_LOGGING_LEVEL': 'WARNING'}
_BUFFERS: dict[str, dict[str, Any]] = {
  'uniform': {},
  'prioritized': {'prioritized': True},
  'large': {'repeats': jobs.GROWTH},
}


class Row(NamedTuple):
  """The outcome of one job.

  Attributes:
    workload: A key of `WORKLOADS`.
    job: A key of `JOBS`.
    size: The batch size, or 0.
    turns: Each contender's microseconds, or bytes, in each of its turns.
    problems: What the check found wrong with each contender's output.
  """

  workload: str
  job: str
  size: int
  turns: dict[str, list[float]]
  problems: dict[str, list[str]]

  @property
  def medians(self) -> dict[str, float]:
    return {name: statistics.median(all) for name, all in self.turns.items()}

  @property
  def best_peer(self) -> str | None:
    peers = [name for name in self.turns if name in jobs.PEERS]
    return min(peers, key=self.medians.__getitem__) if peers else None


def pins() -> list[str]:
  lines = (_HERE / 'requirements.txt').read_text().splitlines()
  return [line for line in lines if not line.startswith('#')]


class _Worker:
  """The near end of `worker.main`."""

  def __init__(self, name: str, stack: contextlib.ExitStack) -> None:
    python, settings = sys.executable, {'TF_CPP_MIN_LOG_LEVEL': '3'}
    if name in jobs.PEERS:
      python = str(run.environment('.venv-peers', pins(), pinned_python=True))
      settings = _PEER_SETTINGS
    self._name = name
    self._process: Any = stack.enter_context(
      subprocess.Popen(
        [python, '-m', f'{__package__}.worker', name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=_HERE.parents[1],
        env={**settings, **os.environ},
      )
    )

  def send(self, *request: Any) -> None:
    print(json.dumps(request), file=self._process.stdin, flush=True)

  def receive(self) -> Any:
    if line := self._process.stdout.readline():
      return json.loads(line)
    sys.exit(f'{self._name} failed. Leave it out with --contenders.')

  def ask(self, *request: Any) -> Any:
    self.send(*request)
    return self.receive()


def _buffers(job: str) -> list[str]:
  if job == 'growth':
    return ['large', 'uniform']
  return ['prioritized' if jobs.JOBS[job].prioritized else 'uniform']


def _take_turns(
  entrants: dict[str, tuple[_Worker, str]], method: str, size: int, rounds: int
) -> dict[str, list[float]]:
  """Returns each entrant's turns, without the first, which warms it up."""
  turns: dict[str, list[float]] = {name: [] for name in entrants}
  spent = dict.fromkeys(entrants, 0.0)
  for done in range(rounds + 1):
    for name, (worker, buffer) in entrants.items():
      if done < 3 or spent[name] < _SECONDS_A_ROUND * rounds:
        start = time.perf_counter()
        turns[name].append(worker.ask(buffer, method, size, _TURN_SECONDS))
        spent[name] += (time.perf_counter() - start) * bool(done)
  return {name: times[1:] for name, times in turns.items()}


def _compete(
  workers: dict[str, _Worker], workload: str, job: str, size: int, rounds: int
) -> Row:
  buffers = _buffers(job)
  entrants = {name: (worker, buffers[0]) for name, worker in workers.items()}
  if job == 'bytes':
    sizes = {name: [w.ask(b, 'bytes')] for name, (w, b) in entrants.items()}
    return Row(workload, job, size, sizes, {})
  if job == 'growth':
    entrants['small'] = workers['relabel'], buffers[1]
  turns = _take_turns(entrants, jobs.JOBS[job].method, size, rounds)
  problems = {
    name: found
    for name, (worker, buffer) in entrants.items()
    if (found := worker.ask(buffer, 'finish', size or jobs.SIZES[0]))
  }
  return Row(workload, job, size, turns, problems)


def rows(
  shapes: dict[str, workloads.Workload],
  chosen: Sequence[str],
  contenders: Sequence[str],
  sizes: Sequence[int],
  rounds: int,
) -> Iterator[Row]:
  """Runs the `chosen` jobs on each workload. Only one process times at once."""
  with contextlib.ExitStack() as stack:
    workers: dict[str, _Worker] = {}
    for workload, shape in shapes.items():
      entries = {
        job: [name for name in contenders if name in spec.contenders]
        for job, spec in jobs.JOBS.items()
        if job in chosen and (job != 'growth' or workload == 'vectors')
      }
      for name in contenders:
        needs = [b for j in entries if name in entries[j] for b in _buffers(j)]
        if needs and name not in workers:
          workers[name] = _Worker(name, stack)
        if name in workers:
          workers[name].send('', 'load', shape, {b: _BUFFERS[b] for b in needs})
      for worker in workers.values():
        worker.receive()

      fastest: dict[int, str | None] = {}
      for job, names in entries.items():
        for size in sizes if '{' in jobs.JOBS[job].title else [0]:
          entered = {name: workers[name] for name in names}
          if job == 'episode' and size in fastest:
            kept = (*jobs.OURS, 'cpprb', fastest[size])
            entered = {name: workers[name] for name in names if name in kept}
          if entered:
            row = _compete(entered, workload, job, size, rounds)
            if job == 'sample':
              fastest[size] = row.best_peer
            yield row
