"""Stand-ins, which read like live objects but keep all changes to themselves.

An environment's functions may draw a new goal or advance its random state. A
deep copy is no remedy: it takes milliseconds, MuJoCo's tasks come back as they
were constructed, and it misses later changes, such as a curriculum's. A
stand-in is made in microseconds, and copies only the attributes that are read.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

# Stand-ins by the id of their original.
Made = dict[int, Any]

_FIXED = {bool, int, float, str, bytes, type(None), object}
_FIXED |= {types.ModuleType, types.FunctionType, *np.sctypeDict.values()}
_CONTAINERS = (dict, list, tuple, set)
# A larger array is lent read-only.
_COPIED_BYTES = 1 << 16
# Networks and compiled functions have one of these, and are shared.
_NETWORK = {'trainable_variables', 'state_dict', 'get_concrete_function'}
_get = object.__getattribute__


def of(value: Any, made: Made) -> Any:
  """Returns a stand-in; for a method, the same method of a stand-in."""
  kind: Any = type(value)
  if kind in _FIXED:
    return value
  if kind is types.MethodType:
    return kind(value.__func__, of(value.__self__, made))
  key = id(value)
  if key not in made:
    made[key] = _maker(kind)(value, made)
  return made[key]


@functools.lru_cache(1024)
def _maker(kind: Any) -> Callable[[Any, Made], Any]:
  if kind is dict:
    return lambda value, made: {
      key: item if type(item) in _FIXED else of(item, made)
      for key, item in value.items()
    }
  if kind in _CONTAINERS:
    return lambda value, made: kind(
      [item if type(item) in _FIXED else of(item, made) for item in value]
    )
  if kind is np.ndarray:
    return _array
  if kind is functools.partial:
    return lambda value, made: kind(
      of(value.func, made), *of(value.args, made), **of(value.keywords, made)
    )
  if kind in (types.BuiltinMethodType, types.MethodWrapperType):
    return _builtin
  if issubclass(kind, type) or _NETWORK.intersection(dir(kind)):
    return lambda value, made: value
  slots = any(vars(base).get('__slots__') for base in kind.__mro__)
  if slots or not kind.__dictoffset__ or hasattr(kind, '__array__'):
    return _copy
  try:
    subclass = type(kind)(kind.__name__, (kind,), dict(_MEMBERS))
    object.__new__(subclass)
  except Exception:  # It is final, or part of its state is in C.
    return _copy

  new, set_origin = object.__new__, vars(subclass)['__origin__'].__set__

  def make(value: Any, made: Made) -> Any:
    result = new(subclass)
    set_origin(result, (value.__dict__, made))
    return result

  return make


def _read(self: Any, name: str) -> Any:
  own = _get(self, '__dict__')
  if name not in own:
    live, made = _get(self, '__origin__')
    if name in live:
      own[name] = of(live[name], made)
    elif name == '__dict__':
      own.update({key: of(live[key], made) for key in live.keys() - own.keys()})
  return _get(self, name)


_MEMBERS = {
  '__slots__': ('__origin__',),
  '__getattribute__': _read,
  '__del__': lambda self: None,  # It must not close what the two share.
}


def _builtin(value: Any, made: Made) -> Any:
  owner = of(value.__self__, made)
  return value if owner is value.__self__ else getattr(owner, value.__name__)


def _array(value: np.ndarray, made: Made) -> np.ndarray:
  if value.nbytes <= _COPIED_BYTES:
    return value.copy()
  view = value.view()
  view.flags.writeable = False
  return view


def _copy(value: Any, made: Made) -> Any:
  try:
    return copy.deepcopy(value)
  except Exception:  # A lock, a file or a connection.
    return value
