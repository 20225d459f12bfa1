"""Reads a table with one goal a row, as a spreadsheet or NumPy saves it."""

import csv
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from relabel.episodes import errors

_NUMBER = re.compile(
  r'[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)', re.IGNORECASE
)
_THOUSANDS = re.compile(r'[-+]?[1-9]\d{0,2},\d{3}')
# A whole line, or the end of a row. The mark in `shelf # 3,1,2` is neither.
_COMMENT = re.compile(r'^\s*#+( .*)?$|(?<=\d)\s+# [^,;\t]*$')
# A heading has a letter, and does not begin as a mistyped number would.
_HEADING = re.compile(r'(?![-+.,]?\d).*([^\W\d]|\ufffd)')
# What spreadsheets and people put in place of a number.
_MISSING = re.compile(r'[#<]?n/?a>?|null|none|tbd|[-?]|#\S+[!?]', re.IGNORECASE)
# Columns with these headings name the goals, even if the names are numbers.
_NAME_HEADINGS = ('name', 'id', 'index', '#', 'unnamed: 0')


class _Row(NamedTuple):
  line: int
  cells: list[str]


class Table(NamedTuple):
  header: list[str]  # Empty if the table has none.
  numbers: np.ndarray  # [rows, columns].


def parse(text: str, size: int, parts: Collection[str]) -> Table:
  """Returns the numbers in a table, without its titles and columns of names.

  Args:
    text: The table.
    size: How many numbers a goal has.
    parts: The names of a goal's parts. A column with such a heading is kept.
  """
  text = re.sub('[\u2212\u2013]', '-', text)  # Typographic minus signs.
  lines = [_COMMENT.sub('', line) for line in re.split(r'\r\n?|\n', text)]
  header, rows = _split_header(_rows(lines, _delimiter(lines, size)), size)
  width = max(len(row.cells) for row in rows)
  columns = [
    [row.cells[i] if i < len(row.cells) else '' for row in rows]
    for i in range(width)
  ]
  headings = [*header, *[''] * width]
  if len(header) == width > 1 and not header[0]:
    headings[0] = 'index'  # pandas gives its index no heading.
  kept = [
    i
    for i in range(width)
    if width == 1
    or headings[i] in parts
    or not holds_names(headings[i], columns[i])
  ]
  if len(kept) < size <= width and not any(
    heading.casefold() in _NAME_HEADINGS for heading in headings
  ):
    kept = list(range(width - size, width))  # Finds the cell to blame.
  with_names = rows
  rows = [
    _Row(row.line, [columns[i][at] for i in kept])
    for at, row in enumerate(rows)
  ]
  numbers = _numbers(rows, size)
  _check_marked_rows(with_names, lines)
  if not header:
    _check_first_row(rows)
  if len(kept) < width:
    _check_last_row(numbers, rows[-1].line)
  return Table([header[i] for i in kept if i < len(header)], numbers)


def holds_names(heading: str, values: Sequence[Any]) -> bool:
  """Says whether a column, or a field of records, only names the goals."""
  return heading.casefold() in _NAME_HEADINGS or all(
    isinstance(value, str) and not _is_number(value) for value in values
  )


def _is_number(cell: str) -> bool:
  return bool(_NUMBER.fullmatch(cell.strip()))


def _delimiter(lines: list[str], size: int) -> str:
  """Returns the mark that separates the cells in most rows."""
  bare = [re.sub('"[^"]*"', '0', line).strip() for line in lines]
  rows = [line for line in bare if re.search(r'\d', line)]
  for mark in '\t;|,':
    if rows and 2 * sum(mark in row for row in rows) >= len(rows):
      # Commas that would split a goal into too many numbers mark decimals.
      decimal = (
        mark == ','
        and len(rows[-1].split()) == size
        and all(_is_number(x) for x in ' '.join(bare).split() if ',' in x)
        and all(map(_is_number, rows[-1].split()))
      )
      return ' ' if decimal else mark
  return ' '


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
  """Returns the rows that are not blank, without their empty last cells."""
  reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
  rows, line = [], 1
  try:
    for cells in reader:
      cells = [cell.strip() for cell in cells]
      if reader.line_num > line and any(
        sum(map(_is_number, cell.split(delimiter))) > 1 for cell in cells
      ):
        raise csv.Error('a quotation mark is left open')
      while cells and not cells[-1]:
        cells.pop()
      if cells:
        rows.append(_Row(line, cells))
      line = reader.line_num + 1
  except csv.Error as error:
    raise errors.InputError(
      f'Line {line} is not valid CSV ({error}). Correct it.'
    ) from None
  return rows


def _split_header(rows: list[_Row], size: int) -> tuple[list[str], list[_Row]]:
  """Returns the header, and the rows below it. Rows above it are titles."""
  counts = [sum(map(_is_number, row.cells)) for row in rows]
  if not any(counts):
    raise errors.InputError(
      'It holds no rows of numbers. Save one goal a row, without brackets, or '
      'save JSON with no other text around it.'
    )
  enough = min(size, max(counts))
  first = next(i for i, count in enumerate(counts) if count >= enough)
  width = len(rows[first].cells)
  if rows[first].cells == ['', *map(str, range(size))] and rows[first + 1 :]:
    return rows[first].cells, rows[first + 1 :]  # The header that pandas gives.
  filled = {
    i: min(width, sum(map(bool, row.cells)))
    for i, row in enumerate(rows[:first])
    if not counts[i]
    and any(map(_HEADING.match, row.cells))
    and not all(map(_MISSING.fullmatch, row.cells[-size:]))
  }
  if not filled:
    return [], rows
  at = max(reversed(filled), key=filled.__getitem__)
  header = rows[at].cells
  return header, [row for row in rows[at + 1 :] if row.cells != header]


def _numbers(rows: list[_Row], size: int) -> np.ndarray:
  cells = [(row.line, cell) for row in rows for cell in row.cells]
  for line, cell in cells:
    if not _is_number(cell):
      found = repr(cell[:40]) if cell else 'nothing'
      remedy = 'Save the file as UTF-8' if '\ufffd' in cell else 'Correct it'
      remedy += ', or remove the line.'
      if len(rows[0].cells) > size:
        remedy += ' If the column holds names, give it the heading "name".'
      raise errors.InputError(
        f'Line {line} holds {found} where a number should be. {remedy}'
      )
    if not np.isfinite(float(cell.replace(',', '.'))):
      raise errors.InputError(
        f'Line {line} holds {cell[:40]}, which is not a finite number. Correct '
        'it, or remove the line.'
      )
  commas = [(line, cell) for line, cell in cells if ',' in cell]
  if commas and (
    all(_THOUSANDS.fullmatch(cell) for _, cell in commas)
    or any('.' in cell for _, cell in cells)
  ):
    raise errors.InputError(
      f'Line {commas[0][0]} holds {commas[0][1]}, and it is unclear whether '
      'commas in this file mark decimals or thousands. Use decimal points '
      'throughout, and no marks for thousands.'
    )
  values = [float(cell.replace(',', '.')) for _, cell in cells]
  return np.reshape(values, (len(rows), len(rows[0].cells)))


def _check_marked_rows(rows: list[_Row], lines: list[str]) -> None:
  marked = [
    row
    for row in rows
    if re.match(r'\s*#', lines[row.line - 1]) and _HEADING.match(row.cells[0])
  ]
  if 0 < len(marked) < len(rows):
    raise errors.InputError(
      f'Line {marked[0].line} begins with #, so it may be a comment or a goal. '
      'Put a space after the # of a comment, or put the name of a goal in '
      'double quotes.'
    )


def _check_first_row(rows: list[_Row]) -> None:
  top, below = rows[0], [cell for row in rows[1:] for cell in row.cells]
  if (
    top.cells == [str(i) for i in range(len(top.cells))]
    and below
    and not any(cell.lstrip('-').isdigit() for cell in below)
  ):
    raise errors.InputError(
      f'Line {top.line} may be a goal or may number the columns. Remove it, or '
      'write its numbers with decimal points.'
    )


def _check_last_row(numbers: np.ndarray, line: int) -> None:
  above, last = numbers[:-1], numbers[-1]
  if (
    above.any(axis=1).sum() > 1
    and last.any()
    and np.allclose(above.sum(axis=0), last, rtol=0.01)  # Cells are rounded.
  ):
    raise errors.InputError(
      f'Line {line} is the sum of the rows above it, so it may be a total. '
      'Remove the line, or move it up if it is a goal.'
    )
