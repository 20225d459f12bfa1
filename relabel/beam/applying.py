"""`Apply`: runs a transform on workers, and counts what it does."""

import collections
import copy
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam import metrics

from relabel.beam import claims
from relabel.episodes import episodes as episodes_lib
from relabel.episodes import errors
from relabel.episodes.episodes import Episodes
from relabel.transforms import run as run_lib
from relabel.transforms import runner as runner_lib
from relabel.transforms import summary as summary_lib


class Apply(beam.PTransform):
  """Does `relabel.stream` to a collection of `Episodes`.

  Args:
    transform: `Hindsight`, a `Chain`, or any other that can be pickled. An
      unset `terminate` counts as true, unless the reward knows better.
    seed: With the episodes' ids, this fixes the result. None draws one here,
      for all workers.
    namespace: That of the counters. Give each `Apply` of a pipeline its own.

  Attributes:
    seed: The seed that was given or drawn.
  """

  def __init__(
    self,
    transform: run_lib.Transform,
    *,
    seed: int | None = None,
    namespace: str = 'relabel',
  ) -> None:
    super().__init__()
    self.seed = runner_lib.Runner(transform, seed).seed
    self._namespace = namespace
    self._step = _Feed(_settled(transform), self.seed, namespace)

  def expand(self, episodes: Any) -> Any:
    claims.claim(episodes.pipeline, f'the namespace {self._namespace!r}')
    return episodes | 'Feed' >> beam.ParDo(self._step)


class _Feed(beam.DoFn):
  """Keeps one runner, so that a worker audits and warns only once."""

  def __init__(
    self, transform: run_lib.Transform, seed: int, namespace: str
  ) -> None:
    super().__init__()
    self._transform, self._seed, self._namespace = transform, seed, namespace

  def setup(self) -> None:
    self._runner = runner_lib.Runner(self._transform, self._seed)

  def start_bundle(self) -> None:
    self._before = _counters(self._runner)

  def process(self, element: Episodes) -> Iterator[Episodes]:
    for episodes in episodes_lib.chunks_of(element):
      # A result must not depend on what this worker happened to get before.
      for run in self._runner.run.walk():
        run.state.clear()
      yield from self._runner.feed(episodes)

  def finish_bundle(self) -> None:
    # Only now, so that an attempt that failed on the way counts for nothing.
    for name, count in _counters(self._runner).items():
      counter = metrics.Metrics.counter(self._namespace, name)
      counter.inc(int(count - self._before[name]))


def _settled(transform: Any) -> Any:
  """Returns a transform in which no `terminate` is left for episodes to decide.

  Workers see different episodes, so they would decide it differently.
  """
  if hasattr(transform, 'transforms'):
    transform = copy.copy(transform)
    transform.transforms = tuple(map(_settled, transform.transforms))
  elif hasattr(transform, 'terminate'):
    transform = copy.copy(transform)
    transform.terminate = bool(transform.terminate)
  return transform


def _counters(runner: runner_lib.Runner) -> collections.Counter[str]:
  """Names a runner's counts: `frames_in`, `fragments/KIND`, `run/0/copies`."""
  result = runner.totals.copy()
  result.update({f'fragments/{k}': n for k, n in runner.fragments.items()})
  for run in runner.run.walk():
    place = '/'.join(['run', *map(str, run.path)])
    result.update({f'{place}/{name}': n for name, n in run.counts.items()})
  return result


def summary(result: Any, namespace: str = 'relabel') -> summary_lib.Summary:
  """Returns the account of an `Apply`, from a finished pipeline's counters.

  Args:
    result: What `Pipeline.run` returned, after `wait_until_finish`.
    namespace: As given to `Apply`.
  """
  wanted = metrics.MetricsFilter().with_namespace(namespace)
  counters = result.metrics().query(wanted)['counters']
  if not counters:
    raise errors.InputError(
      f'The pipeline has no counters under {namespace!r}. Wait until it has '
      'finished, and check that its runner reports metrics.'
    )
  runner = runner_lib.Runner(None)
  for counter in counters:
    *place, name = counter.key.metric.name.split('/')
    counts = runner.fragments if place else runner.totals
    if place[:1] == ['run']:
      run = runner.run
      for index in place[1:]:
        run = run.stage(int(index))
      counts = run.counts
    counts[name] += counter.result
  return runner.summary()
