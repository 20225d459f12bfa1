"""Relabeling on Apache Beam: `Read | Apply | Write`."""

from relabel.formats import support as _support

_support.require('apache_beam', 'beam')

from relabel.beam.applying import Apply, summary  # noqa: E402
from relabel.beam.reading import Read  # noqa: E402
from relabel.beam.writing import Write  # noqa: E402

__all__ = ['Apply', 'Read', 'Write', 'summary']
