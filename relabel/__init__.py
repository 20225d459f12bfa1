"""Goal relabeling for TF-Agents replay data.

`__init__.pyi` lists the public interface. Each name is imported on first use,
so that `import relabel` is quick and loads no TensorFlow.
"""

import lazy_loader as _lazy_loader

from relabel import _startup

__version__ = '0.1.0'

_startup.prepare_tf_agents()

__getattr__, _, _names = _lazy_loader.attach_stub(__name__, __file__)
# `from relabel import *` must not need what only a subpackage does, like Beam.
__all__ = sorted(
  {*_names} - {'beam', 'envs', 'learned', 'multitask', 'planning'}
)


def __dir__() -> list[str]:
  return [*_names, '__version__']
