"""Imports the files given as arguments: Bazel's check of a package's `deps`."""

import importlib
import sys


def main(paths: list[str]) -> None:
  for path in paths:
    name = path.removesuffix('.py').removesuffix('/__init__')
    importlib.import_module(name.replace('/', '.'))


if __name__ == '__main__':
  main(sys.argv[1:])
