"""Words a report for the terminal."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from relabel.episodes import errors, fragments

_PLACES = 3
# The summary says what there is to say of these.
_FACTS = ('id', 'source_id', 'filler', 'headless', 'unscored')
_HIDDEN = ('step_type', 'next_step_type', *(f'facts/{n}' for n in _FACTS))
_DEFAULTS = {'facts/task': -1, 'facts/imagined': 0}


def counted(count: int, noun: str) -> str:
  return f'{count:,} {noun}{"" if count == 1 else "s"}'


def title(report: Mapping[str, Any]) -> str:
  """Names the files."""
  first, *rest = report['files']
  more = f' and {counted(len(rest), "other file")}' if rest else ''
  return errors.plain(first['path']) + more


def render(report: Mapping[str, Any]) -> str:
  """Returns the lines for a report of `Survey`."""
  lines = [title(report), '']
  for label, value in _summary(report):
    lines += _wrapped(value, f'{label:<11}')
  lines += ['', *_specs(report['specs']), '']
  if setup := report.get('setup'):
    lines += [*_setup(setup), '']
  for label, key in (('Fault: ', 'faults'), ('Hint:  ', 'hints')):
    for finding in report[key]:
      lines += _wrapped(finding['message'], label)
      lines += _where(finding, len(report['files']) > 1)
  faults = len(report['faults'])
  lines.append(f'{counted(faults, "fault")}.' if faults else 'No faults.')
  return '\n'.join(lines)


def _wrapped(text: str, label: str) -> list[str]:
  return textwrap.wrap(
    errors.plain(text),
    80,
    initial_indent=label,
    subsequent_indent=' ' * len(label),
    break_long_words=False,
    break_on_hyphens=False,
  )


def _summary(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
  yield (
    'Episodes',
    '{episodes:,}: {terminated:,} terminated, {truncated:,} truncated'.format(
      **report
    ),
  )
  yield 'Steps', '{steps:,}, in {frames:,} frames'.format(**report)
  for label, key in (('Length', 'lengths'), ('Return', 'returns')):
    if span := _span(report[key]):
      yield label, f'{span}, mean {_number(report[key]["mean"])}'
  yield 'Fragments', fragments.describe(report['fragments'])
  share = report['reset_sensitivity']
  verdict = 'checked' if share > 0.5 else "can't tell"
  yield 'Resets', f'{verdict}: {share:.0%} of unmarked trial resets are noticed'
  if unsafe := report['unsafe']:
    yield (
      'Unsafe',
      f'{unsafe["key"]}: {counted(unsafe["frames"], "frame")} in '
      f'{counted(unsafe["episodes"], "episode")}, of which '
      f'{unsafe["episodes_ending"]:,} end unsafe; '
      f'{counted(unsafe["discounted_frames"], "discounted label")}',
    )
  if not (audit := report['audit']):
    return
  yield (
    'Success',
    f'{audit["success_rate"]:.1%} of episodes at the end, '
    f'{audit["ever_successful"] / audit["episodes"]:.1%} at some step; '
    f'{counted(audit["successful_steps"], "step")}',
  )
  if went_on := audit['went_on_after_success']:
    hint = 'see relabel-goals --noterminate'
    yield '', f'episodes that go on after one: {went_on:,} ({hint})'
  if steps := audit['compared_steps']:
    same = steps - audit['differing_rewards']
    yield 'Audit', f'{same:,} of {steps:,} steps get the stored reward'
  if skipped := report['episodes'] - audit['episodes']:
    yield '', f'episodes left out for NaN or infinity: {skipped:,}'


def _setup(setup: Mapping[str, Any]) -> list[str]:
  if setup['problem']:
    first, *rest = f'No suggestion. {setup["problem"]}'.splitlines()
    lines = _wrapped(first, 'Set-up     ')
    for line in rest:
      is_candidate = line.startswith(' ')
      whole = [' ' * 11 + errors.plain(line)]
      lines += whole if is_candidate else _wrapped(line, ' ' * 11)
    return lines
  # The flags stay on one line, so that they can be copied.
  lines = ['Set-up     ' + errors.plain(shlex.join(setup['flags']))]
  for note in setup['notes']:
    lines += _wrapped(note, ' ' * 11)
  return lines


def _specs(specs: Mapping[str, Any]) -> list[str]:
  rows = [
    (errors.plain(name), f'{spec["dtype"]}{spec["shape"]}', _span(spec))
    for name, spec in specs.items()
    if name not in _HIDDEN
    and not spec['min'] == spec['max'] == _DEFAULTS.get(name, '')
  ]
  wide = [max(len(row[i]) for row in rows) for i in (0, 1)]
  return [f'{a:<{wide[0]}}  {b:<{wide[1]}}  {c}'.rstrip() for a, b, c in rows]


def _where(finding: Mapping[str, Any], name_files: bool) -> list[str]:
  if finding['count'] is None or finding['kind'] == 'empty':
    return []
  places = [
    (f'{errors.plain(place["file"])}, ' if name_files else '')
    + f'episode {place["episode"]}, frame {place["frame"]}'
    for place in finding['places'][:_PLACES]
  ]
  more = ['...'] if places and finding['count'] > len(places) else []
  times = counted(finding['count'], 'time')
  text = f'{times}: {"; ".join(places + more)}' if places else times
  return _wrapped(text, ' ' * 7)


def _span(values: Mapping[str, Any]) -> str:
  low, high = values['min'], values['max']
  if low is None:
    return ''
  return _number(low) if low == high else f'{_number(low)} to {_number(high)}'


def _number(value: float | None) -> str:
  if value is None:
    return 'too large'
  if isinstance(value, int) or 1000 <= abs(value) < 1e9:
    return f'{round(value):,}'
  return f'{value:.4g}'
