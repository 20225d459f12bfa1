"""Words a set-up as the flags of `relabel-goals`."""

from typing import Any

from relabel.setups import setup as setup_lib

# The flags that have the name of an attribute, and their defaults.
_LAYOUT = {
  'goal_size': None,
  'achieved_start': 0,
  'desired_start': None,
  'achieved_key': 'achieved_goal',
  'desired_key': 'desired_goal',
}
_REWARD = {'tolerance': None, 'success_reward': 1, 'failure_reward': 0}


def of(setup: setup_lib.Setup) -> list[str]:
  """Returns the flags. Offsets to the goal and dense rewards have none."""
  flags = of_layout(setup.layout)
  if hasattr(setup.reward, 'success_reward'):
    flags += _changed(setup.reward, _REWARD)
    if dims := getattr(setup.reward, 'dims', None):
      flags.append(f'--goal_dims={_text(dims)}')
  if setup.terminate is not None:
    flags.append('--terminate' if setup.terminate else '--noterminate')
  return flags + ['--keep_other_rewards'] * setup.keep_other_rewards


def of_layout(layout: Any) -> list[str]:
  """Returns the flags of a layout alone."""
  *outer, inner = _layers(layout)
  stacked = any(hasattr(layer, 'newest') for layer in outer)
  return _changed(inner, _LAYOUT) + ['--stacked'] * stacked


def has_offsets(layout: Any) -> bool:
  """Says whether a layout moves entries with the goal, which no flag shows."""
  return any(hasattr(layer, 'scale') for layer in _layers(layout))


def _layers(layout: Any) -> list[Any]:
  return [
    layout,
    *(_layers(layout.layout) if hasattr(layout, 'layout') else []),
  ]


def _changed(settings: Any, defaults: dict[str, Any]) -> list[str]:
  return [
    f'--{name}={_text(value)}'
    for name, default in defaults.items()
    if (value := getattr(settings, name, default)) not in (default, [default])
  ]


def _text(value: Any) -> str:
  if isinstance(value, list | tuple):
    return ','.join(map(str, value))
  return f'{value:.15g}' if isinstance(value, float) else str(value)
