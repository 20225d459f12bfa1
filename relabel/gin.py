"""Importing this makes the public classes and functions configurable with gin.

Each goes by its own name, which `relabel.` or `relabel.envs.` and so on may
precede. As with TF-Agents' classes, a binding reaches a call in Python as well
as a reference such as `@Future()`.
"""

import inspect
import types

import gin

import relabel

# These are built for every batch, from arrays that no configuration holds.
_DATA = ('Copies', 'Episodes', 'GoalPool', 'Run', 'Steps', 'Summary')


def _register(package: types.ModuleType) -> None:
  for name in package.__all__:
    value, module = getattr(package, name), package.__name__
    if not inspect.isclass(value):
      function = gin.external_configurable(value, name, module)
      # Only the public name changes, so relabel's own calls take no bindings.
      function.__module__ = module
      setattr(package, name, function)
    elif (
      name in _DATA
      or issubclass(value, tuple | Exception)
      or getattr(value, '_is_protocol', False)
    ):
      gin.register(name, module)(value)  # Leaves the class as it is.
    else:
      gin.configurable(name, module)(value)


for _package in (
  relabel,
  relabel.envs,
  relabel.learned,
  relabel.multitask,
  relabel.planning,
):
  _register(_package)
