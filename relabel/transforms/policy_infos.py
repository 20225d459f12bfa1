"""Notices on-policy data, which can't be given another goal."""

from relabel.episodes import nest
from relabel.episodes.episodes import Episodes
from relabel.episodes.frames import Frames

# What TF-Agents' PPO stores in `policy_info` and learns from. Off-policy agents
# may emit `log_probability`, but never read it.
_LEARNED_FROM = ('dist_params', 'value_prediction', 'advantage', 'return')


def check(frames: Frames | Episodes) -> str:
  """Says why `policy_info` would be wrong in a copy; '' if it wouldn't be."""
  paths = nest.named(frames.policy_info)
  keys = {key for path in paths for key in path.split('/')}
  found = [name for name in _LEARNED_FROM if name in keys]
  if not found:
    return ''
  return (
    f'policy_info holds {" and ".join(found)}, which an on-policy agent such '
    'as PPO learns from. The policy computed that for the original goal, and '
    'would have acted differently under another, so a relabeled copy would '
    'give the agent wrong gradients. Use an off-policy agent, such as SAC, TD3 '
    'or DQN. To train one on this data, first drop the field from the episodes '
    'or from each trajectory, with `.replace(policy_info=())`.'
  )
