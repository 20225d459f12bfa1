"""Reads rows of numbers as people type them and as spreadsheets save them.

Each delimiter is tried with each decimal mark. The text is accepted only if all
the readings that give rows of the wanted size agree.
"""

import csv
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from relabel.episodes import errors

# Delimiters and decimal marks, the likeliest to explain a failure first.
_DIALECTS = (
  *[(delimiter, '.') for delimiter in ',;\t| '],
  *[(delimiter, ',') for delimiter in ';\t| ,'],
)
_NUMBER = re.compile(
  r'[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)', re.IGNORECASE
)
# Neither a spreadsheet's `#DIV/0!` nor a column named `#` is a comment.
_COMMENT = re.compile(r'(^|\s)(//|#(?![,;\t#]|[A-Z/0]+[!?]|N/A)|#+ ).*')
_MISSING = re.compile(
  r'<?(n[./]?a\.?|null|none|nil|missing|unknown|tbd|[-?.]|--)>?', re.IGNORECASE
)
_SUMMARY = re.compile(
  r'((grand|sub|column)[- ]?)?(totals?|sum|mean|average|avg|median|count|std'
  r'|stdev|min|max|summe|gesamt|mittelwert|somme|moyenne|suma|totale)'
  r'\W*(\(.*\))?',
  re.IGNORECASE,
)
_THOUSANDS = re.compile(r'[-+]?[1-9]\d{0,2},\d{3}')


class _Row(NamedTuple):
  line: int
  cells: list[str]
  values: list[float | None]


class Table(NamedTuple):
  header: list[str]  # The last line of text above the numbers, if any.
  numbers: np.ndarray  # [rows, columns].


class _Misfit(errors.InputError):
  """A dialect doesn't fit. `score` says how nearly it does."""

  score = 0


def parse(text: str, size: int) -> Table:
  """Returns the table, with `size` columns if the text allows it."""
  text = unicodedata.normalize('NFKC', text)
  lines = re.sub('[\u2212\u2013]', '-', text).replace('\u200b', '').splitlines()
  tables, misfits = [], []
  for delimiter, decimal in _DIALECTS:
    rows = _rows(lines, delimiter, decimal, size)
    try:
      tables.append(_table(rows, size))
    except _Misfit as misfit:
      misfit.score = sum(v is not None for row in rows for v in row.values)
      misfits.append(misfit)
  fitting = [table for table in tables if table.numbers.shape[1] == size]
  if not fitting:
    best = max(tables, key=lambda table: table.numbers.size, default=None)
    nearest = max(misfits, key=lambda misfit: misfit.score, default=_Misfit())
    if best is None or nearest.score > best.numbers.size:
      raise nearest
    return best
  best = fitting[0]
  if not all(
    np.array_equal(t.numbers, best.numbers, equal_nan=True) for t in fitting
  ):
    raise errors.InputError(
      'Its delimiters can be read in more than one way. Use commas between '
      'numbers and points within them, throughout.'
    )
  return best


def _rows(
  lines: list[str], delimiter: str, decimal: str, size: int
) -> list[_Row]:
  """Splits the lines that are neither blank nor comments."""
  rows = []
  for number, line in enumerate(lines, 1):
    cells = _cells(_COMMENT.sub('', line), delimiter)
    if cells and sum(map(_is_value, cells)) < size:
      # A mark ahead of the numbers is part of a name, as in `shelf #3`.
      whole = _cells(re.sub(r'(?<=\d)\s+(#|//) .*', '', line), delimiter)
      needed = size if delimiter == ' ' else 1  # Prose has spaces too.
      if sum(map(_is_value, whole[len(cells) :])) >= needed:
        cells = whole
    if cells:
      rows.append(_Row(number, cells, [_number(c, decimal) for c in cells]))
  return rows


def _cells(line: str, delimiter: str) -> list[str]:
  line = re.sub(r'^\s*\((.*)\),?\s*$', r'\1', line)
  if delimiter == ' ':
    line = ' '.join(line.split())
  try:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
  except csv.Error:
    cells = [line]
  cells = [cell.strip() for cell in cells]
  while cells and not cells[-1]:
    cells.pop()
  return cells


def _is_value(cell: str) -> bool:
  """Says whether it is a number, or stands for a missing one."""
  cell = cell.strip("'").replace(',', '.')
  return bool(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell))


def _number(cell: str, decimal: str) -> float | None:
  if decimal == ',' and '.' in cell:
    return None
  cell = cell.strip("'").replace(decimal, '.')
  return float(cell) if _NUMBER.fullmatch(cell) else None


def _is_title(row: _Row, size: int) -> bool:
  """Tells a title or a header from a row of numbers with a mistake in it."""
  if len(row.cells) >= size and all(map(_is_value, row.cells[-size:])):
    return False
  has_number = any(_NUMBER.fullmatch(c.replace(',', '.')) for c in row.cells)
  begins_with_word = not re.match(r'[-+.,;|\s]*\d', ' '.join(row.cells))
  is_date = bool(re.match(r'\d{4}-\d\d-\d\d', row.cells[0]))
  return (begins_with_word or is_date) and (
    not has_number or len(row.cells) < size
  )


def _table(rows: list[_Row], size: int) -> Table:
  first = next((i for i, r in enumerate(rows) if not _is_title(r, size)), None)
  if first is None:
    raise _Misfit('It holds no rows of numbers. Save one goal a row.')
  titles = [row.cells for row in rows[:first]]
  rows = [row for row in rows[first:] if row.cells not in titles]
  header = titles[-1] if titles else []
  if rows[0].cells == ['', *map(str, range(size))]:
    header, rows = rows[0].cells, rows[1:] or rows  # What pandas writes.
  for row in rows:
    if label := next(filter(_SUMMARY.fullmatch, row.cells), None):
      raise _Misfit(
        f'Line {row.line} is named {label[:40]!r}, so it may be a summary. '
        'Remove the line, or rename it if it is a goal.'
      )
  while all(len(row.cells) > size for row in rows) and (
    all(_is_note(row.cells[:1]) for row in rows) or _is_index(header, rows)
  ):
    rows = [_Row(row.line, row.cells[1:], row.values[1:]) for row in rows]
    header = header[1:]
  if all(_is_note(row.cells[size:]) for row in rows):
    rows = [_Row(r.line, r.cells[:size], r.values[:size]) for r in rows]
  for row in rows:
    if None in row.values:
      cell = row.cells[row.values.index(None)]
      raise _Misfit(
        f'Line {row.line} holds {cell[:40]!r} where a number should be. '
        'Correct it, or remove the line.'
      )
    if len(row.cells) != len(rows[0].cells):
      raise _Misfit(
        f'Line {row.line} has {len(row.cells)} numbers, but line '
        f'{rows[0].line} has {len(rows[0].cells)}. Give every goal as many.'
      )
  _refuse_ambiguity(rows, bool(titles))
  return Table(header, np.array([row.values for row in rows], np.float64))


def _is_note(cells: list[str]) -> bool:
  return all(
    not c or (c[0].isalpha() and not _NUMBER.fullmatch(c)) for c in cells
  )


def _is_index(header: list[str], rows: list[_Row]) -> bool:
  """Says whether the first column only numbers the rows."""
  return (
    len(header) == len(rows[0].cells)
    and header[0].lower() in ('', '#', 'id', 'index', 'unnamed: 0')
    and all(row.cells[0].isdigit() for row in rows)
  )


def _refuse_ambiguity(rows: list[_Row], has_header: bool) -> None:
  top = rows[0]
  if (
    not has_header
    and top.cells == [str(i) for i in range(len(top.cells))]
    and len(rows) > 1
    and not any(c.lstrip('-').isdigit() for r in rows[1:] for c in r.cells)
  ):
    raise _Misfit(
      f'Line {top.line} may be a goal or may number the columns. Remove it, or '
      'write its numbers with decimal points.'
    )
  commas = [(r.line, c) for r in rows for c in r.cells if ',' in c]
  if commas and all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
    raise _Misfit(
      f'Line {commas[0][0]} holds {commas[0][1]}, whose comma may mark '
      'decimals or thousands. Use decimal points, and no marks for thousands.'
    )
