"""Formats of named arrays, in which episodes lie end to end."""
