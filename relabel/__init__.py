"""Goal relabeling for TF-Agents replay data.

The names below are the public interface. Each is imported on first use, so that
`import relabel` is quick and loads no TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from relabel import _startup

__version__ = '0.1.0'

_startup.prepare_tf_agents()

_MODULES = {
  'episodes.episodes': ['Episodes'],
  'episodes.errors': ['InputError', 'RelabelWarning'],
  'formats.files': ['load', 'save'],
  'goals.goal_env': ['GoalEnvReward'],
  'goals.layouts': ['ConcatLayout', 'DictLayout', 'Layout', 'StackedLayout'],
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
    'Current',
    'EveryState',
    'Final',
    'Future',
    'Mixture',
    'Preset',
    'SameEpisode',
    'Strategy',
    'Visited',
  ],
  'replay.bulk': ['add_episodes', 'copy_replay_buffer', 'read_episodes'],
  'replay.datasets': ['as_dataset'],
  'replay.hindsight_buffer': ['HindsightReplayBuffer'],
  'replay.observers': ['RelabelObserver', 'UnsafeLabelObserver'],
  'replay.reverb_target': ['ReverbTarget'],
  'sampling.windows': ['SampleInfo'],
  'transforms.add_goal': ['AddGoal'],
  'transforms.goal_changes': ['SplitOnGoalChange'],
  'transforms.hindsight': ['Hindsight'],
  'transforms.rescore': ['Rescore'],
  'transforms.run': ['Run', 'Transform'],
  'transforms.runner': ['Chain', 'apply', 'stream'],
  'transforms.summary': ['Summary'],
  'transforms.time_limits': ['TimeLimits'],
  'transforms.unsafe': ['UnsafeLabels'],
}
_SUBPACKAGES = ('beam', 'envs', 'learned', 'multitask', 'planning')
_HOMES = {name: home for home, names in _MODULES.items() for name in names}

if TYPE_CHECKING:
  from relabel import beam as beam
  from relabel import envs as envs
  from relabel import learned as learned
  from relabel import multitask as multitask
  from relabel import planning as planning
  from relabel.episodes.episodes import Episodes as Episodes
  from relabel.episodes.errors import InputError as InputError
  from relabel.episodes.errors import RelabelWarning as RelabelWarning
  from relabel.formats.files import load as load
  from relabel.formats.files import save as save
  from relabel.goals.goal_env import GoalEnvReward as GoalEnvReward
  from relabel.goals.layouts import ConcatLayout as ConcatLayout
  from relabel.goals.layouts import DictLayout as DictLayout
  from relabel.goals.layouts import Layout as Layout
  from relabel.goals.layouts import StackedLayout as StackedLayout
  from relabel.goals.pool import Copies as Copies
  from relabel.goals.pool import GoalPool as GoalPool
  from relabel.goals.rewards import DistanceReward as DistanceReward
  from relabel.goals.rewards import ObservationReward as ObservationReward
  from relabel.goals.rewards import Reward as Reward
  from relabel.goals.rewards import SparseReward as SparseReward
  from relabel.goals.steps import Steps as Steps
  from relabel.goals.strategies import AnyEpisode as AnyEpisode
  from relabel.goals.strategies import Current as Current
  from relabel.goals.strategies import EveryState as EveryState
  from relabel.goals.strategies import Final as Final
  from relabel.goals.strategies import Future as Future
  from relabel.goals.strategies import Mixture as Mixture
  from relabel.goals.strategies import Preset as Preset
  from relabel.goals.strategies import SameEpisode as SameEpisode
  from relabel.goals.strategies import Strategy as Strategy
  from relabel.goals.strategies import Visited as Visited
  from relabel.replay.bulk import add_episodes as add_episodes
  from relabel.replay.bulk import copy_replay_buffer as copy_replay_buffer
  from relabel.replay.bulk import read_episodes as read_episodes
  from relabel.replay.datasets import as_dataset as as_dataset
  from relabel.replay.hindsight_buffer import (
    HindsightReplayBuffer as HindsightReplayBuffer,
  )
  from relabel.replay.observers import RelabelObserver as RelabelObserver
  from relabel.replay.observers import (
    UnsafeLabelObserver as UnsafeLabelObserver,
  )
  from relabel.replay.reverb_target import ReverbTarget as ReverbTarget
  from relabel.sampling.windows import SampleInfo as SampleInfo
  from relabel.transforms.add_goal import AddGoal as AddGoal
  from relabel.transforms.goal_changes import (
    SplitOnGoalChange as SplitOnGoalChange,
  )
  from relabel.transforms.hindsight import Hindsight as Hindsight
  from relabel.transforms.rescore import Rescore as Rescore
  from relabel.transforms.run import Run as Run
  from relabel.transforms.run import Transform as Transform
  from relabel.transforms.runner import Chain as Chain
  from relabel.transforms.runner import apply as apply
  from relabel.transforms.runner import stream as stream
  from relabel.transforms.summary import Summary as Summary
  from relabel.transforms.time_limits import TimeLimits as TimeLimits
  from relabel.transforms.unsafe import UnsafeLabels as UnsafeLabels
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
