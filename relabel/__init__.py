"""Goal relabeling for TF-Agents replay data.

The names below are the public interface. Each is imported on first use, so that
`import relabel` is quick and loads no TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = '0.1.0'

_MODULES = {
  'episodes.episodes': ['Episodes'],
  'episodes.errors': ['InputError', 'RelabelWarning'],
  'formats.files': ['load', 'save'],
  'goals.layouts': ['ConcatLayout', 'DictLayout', 'Layout'],
  'goals.pool': ['Copies', 'GoalPool'],
  'goals.rewards': [
    'DistanceReward',
    'ObservationReward',
    'Reward',
    'SparseReward',
  ],
  'goals.steps': ['Steps'],
  'goals.strategies': [
    'AnyEpisode',
    'EveryState',
    'Final',
    'Future',
    'Preset',
    'SameEpisode',
    'Strategy',
    'Visited',
  ],
  'replay.bulk': ['add_episodes', 'copy_replay_buffer', 'read_episodes'],
  'transforms.hindsight': ['Hindsight'],
  'transforms.rescore': ['Rescore'],
  'transforms.run': ['Run', 'Transform'],
  'transforms.runner': ['Chain', 'apply', 'stream'],
  'transforms.summary': ['Summary'],
  'transforms.time_limits': ['TimeLimits'],
}
_SUBPACKAGES = ('envs',)
_HOMES = {name: home for home, names in _MODULES.items() for name in names}

if TYPE_CHECKING:
  pass
else:
  __all__ = sorted(_HOMES)

  def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
      return importlib.import_module(f'{__name__}.{name}')
    if name not in _HOMES:
      raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    module = importlib.import_module(f'{__name__}.{_HOMES[name]}')
    globals()[name] = getattr(module, name)
    return globals()[name]

  def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBPACKAGES, '__version__'])
