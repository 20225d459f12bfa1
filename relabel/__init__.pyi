# The public interface, for type checkers and for `lazy_loader`.

from . import beam as beam
from . import envs as envs
from . import learned as learned
from . import multitask as multitask
from . import planning as planning
from .episodes.episodes import Episodes as Episodes
from .episodes.errors import InputError as InputError
from .episodes.errors import RelabelWarning as RelabelWarning
from .formats.files import load as load
from .formats.files import save as save
from .goals.goal_env import GoalEnvReward as GoalEnvReward
from .goals.layouts import ConcatLayout as ConcatLayout
from .goals.layouts import DictLayout as DictLayout
from .goals.layouts import Layout as Layout
from .goals.layouts import StackedLayout as StackedLayout
from .goals.offsets import OffsetLayout as OffsetLayout
from .goals.pool import Copies as Copies
from .goals.pool import GoalPool as GoalPool
from .goals.rewards import DistanceReward as DistanceReward
from .goals.rewards import ObservationReward as ObservationReward
from .goals.rewards import Reward as Reward
from .goals.rewards import SparseReward as SparseReward
from .goals.scored import Scored as Scored
from .goals.steps import Steps as Steps
from .goals.strategies import AnyDesired as AnyDesired
from .goals.strategies import AnyEpisode as AnyEpisode
from .goals.strategies import Current as Current
from .goals.strategies import EveryState as EveryState
from .goals.strategies import Final as Final
from .goals.strategies import Future as Future
from .goals.strategies import Mixture as Mixture
from .goals.strategies import Preset as Preset
from .goals.strategies import SameEpisode as SameEpisode
from .goals.strategies import Strategy as Strategy
from .goals.strategies import Visited as Visited
from .offline.datasets import as_dataset as as_dataset
from .offline.goal_sampler import GoalSampler as GoalSampler
from .online.goal_buffer import GoalBuffer as GoalBuffer
from .replay.bulk import add_episodes as add_episodes
from .replay.bulk import copy_replay_buffer as copy_replay_buffer
from .replay.hindsight_buffer import (
  HindsightReplayBuffer as HindsightReplayBuffer,
)
from .replay.observers import RelabelObserver as RelabelObserver
from .replay.observers import (
  UnsafeLabelObserver as UnsafeLabelObserver,
)
from .replay.readers import read_episodes as read_episodes
from .replay.reverb_target import ReverbTarget as ReverbTarget
from .sampling.movement import Movement as Movement
from .sampling.windows import SampleInfo as SampleInfo
from .transforms.add_goal import AddGoal as AddGoal
from .transforms.goal_changes import (
  SplitOnGoalChange as SplitOnGoalChange,
)
from .transforms.hindsight import Hindsight as Hindsight
from .transforms.rescore import Rescore as Rescore
from .transforms.run import Run as Run
from .transforms.run import Transform as Transform
from .transforms.runner import Chain as Chain
from .transforms.runner import apply as apply
from .transforms.runner import stream as stream
from .transforms.summary import Summary as Summary
from .transforms.time_limits import TimeLimits as TimeLimits
from .transforms.unsafe import UnsafeLabels as UnsafeLabels

__version__: str
