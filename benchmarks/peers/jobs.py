"""Who competes, and at what."""

from typing import NamedTuple

# Each contender's name in print, and its class in this package.
CONTENDERS = {
  'relabel': ('relabel', 'ours.Relabel'),
  'goal_env': ('relabel, GoalEnvReward', 'ours.GoalEnv'),
  'sparse': ('relabel, SparseReward', 'ours.Sparse'),
  'goal_buffer': ('relabel, GoalBuffer', 'ours.GoalBuffer'),
  'cpprb': ('cpprb', 'others.Cpprb'),
  'sb3': ('Stable-Baselines3', 'others.StableBaselines'),
  'torchrl': ('TorchRL', 'others.TorchRL'),
  'tianshou': ('Tianshou', 'others.Tianshou'),
  'tf_agents': ('TF-Agents', 'ours.TFAgents'),
  'limit': ('np.take', 'ours.Limit'),
}
PEERS = ('cpprb', 'sb3', 'torchrl', 'tianshou')
OURS = ('relabel', 'goal_env', 'sparse', 'goal_buffer')
SIZES = (256, 4096)
# How many times as much the buffer of the job `growth` holds.
GROWTH = 10


class Job(NamedTuple):
  """One row of the table, or one for each batch size.

  Attributes:
    title: Its name in print, with a place for the batch size if it has one.
    method: The method of `worker.Runner` that does it.
    contenders: Who can do it.
    prioritized: Whether it takes a prioritized buffer.
  """

  title: str
  method: str
  contenders: tuple[str, ...]
  prioritized: bool = False


_HINDSIGHT = ('relabel', *PEERS)
_RANKED = ('relabel', 'cpprb')
JOBS = {
  'bytes': Job('bytes a transition', 'bytes', _HINDSIGHT),
  'add': Job('add a step', 'add', _HINDSIGHT),
  'sample': Job('sample {:,}', 'sample', (*OURS, *PEERS, 'limit')),
  'episode': Job('sample {:,} after each episode', 'episode', (*OURS, *PEERS)),
  # This comes first, so that the next finds unequal priorities.
  'update': Job('prioritized {:,} and update', 'update', _RANKED, True),
  'prioritized': Job('prioritized {:,}', 'sample', _RANKED, True),
  'dataset': Job('as_dataset {:,}', 'dataset', ('relabel', 'tf_agents')),
  'growth': Job(
    f'sample {{:,}}, {GROWTH} x the buffer', 'sample', ('relabel',)
  ),
}
