"""The settings of a run, and those that learn each task. No TensorFlow."""

import dataclasses

from relabel.episodes import errors

# How experience is relabeled: not at all, as stored copies, or when sampled.
MODES = ('none', 'copies', 'samples')
# What learns continuous actions. DQN learns discrete ones.
AGENTS = ('sac', 'ddpg')


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """A run alternates `collect_steps` steps with `updates` gradient updates.

  Steps are those of the environments, summed over all of them.

  Attributes:
    relabel: One of `MODES`.
    agent: One of `AGENTS`.
    seed: Fixes the environments, the weights, the goals and the batches.
    steps: The run ends with the first round that reaches this many.
    initial_steps: The steps before the first update.
    num_envs: How many environments are stepped side by side.
    collect_steps: The steps of a round.
    updates: The updates of a round. DQN copies its target network once in it.
    overlap: Whether a round's updates run in a thread while the next round is
      collected. The policy that collects is then one round old.
    actor_period: DDPG updates its actor in one of this many updates.
    target_rate: How far DDPG's target networks move to the trained ones, at
      every fifth update.
    batch_size: The windows of an update.
    n_step: The steps in DQN's return.
    capacity: The frames that the replay buffer holds.
    hidden: The widths of the networks' layers.
    learning_rate: Adam's.
    gamma: The discount.
    epsilon: How often DQN or DDPG takes a random action.
    alpha: SAC's first weight of entropy.
    scale_inputs: Whether observations are centred and scaled.
    movement: With `samples`, favours steps after which the achieved goal moves.
    desired_share: With `samples`, the share of new goals from `AnyDesired`.
    demonstrations: A file of episodes, for a share of each batch; or empty.
    eval_every: The steps between evaluations.
    eval_episodes: The episodes of an evaluation.
  """

  relabel: str = 'copies'
  agent: str = 'sac'
  seed: int = 0
  steps: int = 10_000
  initial_steps: int = 250
  num_envs: int = 1
  collect_steps: int = 50
  updates: int = 50
  overlap: bool = False
  actor_period: int = 1
  target_rate: float = 0.05
  batch_size: int = 256
  n_step: int = 1
  capacity: int = 1_000_000
  hidden: tuple[int, ...] = (64, 64)
  learning_rate: float = 1e-3
  gamma: float = 0.95
  epsilon: float = 0.2
  alpha: float = 0.1
  scale_inputs: bool = True
  movement: bool = False
  desired_share: float = 0.0
  demonstrations: str = ''
  eval_every: int = 500
  eval_episodes: int = 40

  def __post_init__(self) -> None:
    for name, known in (('relabel', MODES), ('agent', AGENTS)):
      if (value := getattr(self, name)) not in known:
        raise errors.InputError(
          f'{name} must be one of {", ".join(known)}; got {value!r}.'
        )
    for field in dataclasses.fields(self):
      if field.type is int:
        least = 0 if field.name in ('seed', 'initial_steps') else 1
        errors.whole_number(field.name, getattr(self, field.name), least)
    for width in self.hidden:
      errors.whole_number('hidden', width)
    errors.number('learning_rate', self.learning_rate, 1e-9, 1)
    errors.number('target_rate', self.target_rate, 1e-9, 1)
    errors.number('gamma', self.gamma, 0.01, 1)
    errors.number('epsilon', self.epsilon, 0, 1)
    errors.number('desired_share', self.desired_share, 0, 1)
    errors.number('alpha', self.alpha, 1e-9, 1e3)


def bit_flipping(num_bits: int) -> Settings:
  """Rounds of about 16 episodes, as in Andrychowicz et al. (2017)."""
  paper = Settings(
    steps=max(20_000, 10_000 * (num_bits - 15)),
    initial_steps=0,
    num_envs=16,
    collect_steps=16 * num_bits,
    updates=40,
    batch_size=128,
    hidden=(256,),
    gamma=0.98,
    eval_every=2_000 if num_bits < 20 else 5_000,
    eval_episodes=200,
  )
  if num_bits <= 30:
    return paper
  # Chosen on 50 bits, where batches of 128 learn about a third as fast.
  return dataclasses.replace(
    paper,
    steps=50_000 * (num_bits - 27),
    num_envs=64,
    batch_size=512,
    eval_every=25_000,
  )


TABLETOP = Settings(
  steps=40_000,
  initial_steps=2_000,
  num_envs=8,
  collect_steps=200,
  updates=50,
  gamma=0.9,
  alpha=0.01,
  eval_every=4_000,
  eval_episodes=100,
)
# Chosen on FetchReach.
GYMNASIUM = Settings(steps=5_000)
# For a task where random actions rarely move the achieved goal, such as an
# object that an arm must first reach. Chosen on FetchPush.
RARE_MOVEMENT = Settings(
  relabel='samples',
  agent='ddpg',
  steps=200_000,
  initial_steps=5_000,
  num_envs=4,
  collect_steps=200,
  updates=200,
  overlap=True,
  actor_period=2,
  target_rate=0.1,
  hidden=(128, 128, 128),
  epsilon=0.1,
  movement=True,
  desired_share=0.3,
  eval_every=10_000,
  eval_episodes=50,
)
# It takes far more steps, so each is made cheaper.
FETCH_SLIDE = dataclasses.replace(
  RARE_MOVEMENT,
  steps=1_000_000,
  initial_steps=3_000,
  updates=60,
  actor_period=1,
  target_rate=0.05,
  eval_every=50_000,
)
