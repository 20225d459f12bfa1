import gymnasium
import numpy as np
from absl.testing import absltest, parameterized

import relabel
from relabel.inspection import outcomes, picture, text
from relabel.inspection import survey as survey_lib
from relabel.testing import data


def _episodes(observations):
  """Wraps observations [episodes, frames, ...]."""
  count, frames, *shape = observations.shape
  episodes = data.lines(*[range(frames)] * count)
  return episodes.replace(observation=observations.reshape(-1, *shape))


def _survey(episodes, *task, size=10**9):
  survey = survey_lib.Survey(outcomes.Task(*task), draw=True)
  for start in range(0, len(episodes), size):
    survey.add(episodes[start : start + size], 'file', start)
  return survey


def _clean(name, rng):
  noise = rng.normal(size=(200, 40, 4))
  walk = noise.cumsum(axis=1)
  moves = rng.choice([-20, -1, 0, 1, 20], (200, 40))
  return {
    'walk': walk,
    'short walks': walk[:, :4, 0],
    'noise': noise,
    'angles': (walk / 10 + 3) % (2 * np.pi),
    'grid cells': moves.cumsum(axis=1),
    'random states': rng.integers(500, size=(200, 4)),
    'bits': (noise > 2).cumsum(axis=1) % 2,
    'mostly at rest': (noise * (np.abs(noise) > 2)).cumsum(axis=1),
    'pixels': (255 * (noise > 2)).astype(np.uint8).reshape(200, 40, 2, 2),
    'text': moves.astype(str),
  }[name]


def _pendulum(count, frames):
  """Returns observations and actions of episodes with random torques."""
  env, rng = gymnasium.make('Pendulum-v1').unwrapped, np.random.default_rng(0)
  actions = rng.uniform(-2, 2, (count, frames, 1)).astype(np.float32)
  observations = []
  for seed, torques in enumerate(actions):
    observations.append(env.reset(seed=seed)[0])
    observations += [env.step(torque)[0] for torque in torques[:-1]]
  return np.array(observations), actions.reshape(-1, 1)


def _cut(observation, action, ends):
  lengths = np.diff([-1, *ends, len(action) - 1])
  episodes = data.lines(*map(range, lengths))
  return episodes.replace(observation=observation, action=action)


class SurveyTest(parameterized.TestCase):
  @parameterized.parameters(
    'walk',
    'short walks',
    'noise',
    'angles',
    'grid cells',
    'random states',
    'bits',
    'mostly at rest',
    'pixels',
    'text',
  )
  def test_clean_data_has_no_faults(self, name):
    episodes = _episodes(_clean(name, np.random.default_rng(0)))
    self.assertEmpty(_survey(episodes).report()['faults'])

  @parameterized.parameters(1, 7, 1000)
  def test_jumps_are_found_however_the_data_is_chunked(self, size):
    walk = np.random.default_rng(0).normal(size=(20, 60, 600)).cumsum(axis=1)
    places = [(0, 1), (7, 15), (19, 57)]
    for episode, frame in places:
      walk[episode, frame + 1 :] += 40
    (fault,) = _survey(_episodes(walk), size=size).report()['faults']
    found = [(place['episode'], place['frame']) for place in fault['places']]
    self.assertEqual(found, places)

  def test_resets_within_the_range_of_real_moves(self):
    arrays, ends = _pendulum(90, 100), range(99, 8999, 100)
    report = _survey(_cut(*arrays, [])).report()
    (fault,) = report['faults']
    found = [place['frame'] for place in fault['places']]
    self.assertContainsSubset(found, ends)
    self.assertGreater(len(found), 0.9 * len(ends))
    self.assertRegex(text.render(report), 'Resets +checked')
    for marks in (found, ends):  # As the message advises, and as recorded.
      self.assertEmpty(_survey(_cut(*arrays, marks)).report()['faults'])

  def test_unlikely_moves_are_found_once_where_windows_meet(self):
    time = np.arange(13000)
    for frame in range(4086, 4099):
      angle = time / 3 + 2 * (time > frame)
      circle = np.cos(angle[:, None] + np.arange(5)) + 9
      episodes = _cut(circle, 0 * time, range(499, 12999, 500))
      (fault,) = _survey(episodes, size=frame % 5 + 1).report()['faults']
      found = [(p['episode'], p['frame']) for p in fault['places']]
      self.assertEqual(found, [divmod(frame, 500)])

  @parameterized.parameters('noise', 'pixels', 'short walks')
  def test_it_says_when_it_cannot_tell(self, name):
    episodes = _episodes(_clean(name, np.random.default_rng(0)))
    report = _survey(episodes).report()
    self.assertRegex(text.render(report), "Resets +can't tell")

  def test_a_wall_is_no_reset(self):
    rng = np.random.default_rng(0)
    action = rng.uniform(-1, 1, (40, 25, 2))
    point = rng.uniform(-1, 1, (40, 25, 2))
    for t in range(24):
      point[:, t + 1] = (point[:, t] + 0.15 * action[:, t]).clip(-1, 1)
    episodes = _episodes(np.concatenate([point, point], axis=2))
    report = _survey(episodes.replace(action=action.reshape(-1, 2))).report()
    self.assertEmpty(report['faults'])
    self.assertGreater(report['reset_sensitivity'], 0.9)

  def test_a_policy_that_reacts_is_no_shift(self):
    noise = np.random.default_rng(0).normal(size=(20, 50, 2))
    for t in range(49):  # The next action tells exactly where the step led.
      noise[:, t + 1] += 0.5 * noise[:, t]
    episodes = _episodes(noise).replace(action=-0.5 * noise.reshape(-1, 2))
    hints = _survey(episodes).report()['hints']
    self.assertNotIn('shifted_actions', [hint['kind'] for hint in hints])

  def test_a_jump_of_an_object_at_rest(self):
    carried = np.repeat(np.arange(30).clip(5, 25), 2).reshape(30, 2)
    twice = np.concatenate([carried, carried])
    (fault,) = _survey(_episodes(twice[None])).report()['faults']
    self.assertEqual([place['frame'] for place in fault['places']], [29])

  def test_successes_agree_with_a_loop(self):
    world = data.World(0, 'dict')
    episodes = world.episodes([1, 5, 9] * 10, damage=0.3)
    survey = _survey(episodes, world.layout, world.reward, size=4)
    first = []
    for episode in episodes:
      goals = episode.observation
      gap = goals['achieved_goal'][1:] - goals['desired_goal'][:-1]
      won = np.linalg.norm(gap, axis=1) <= world.reward.tolerance
      won = won[: len(won) - episode.facts['filler'][0]]
      first.append(won.argmax() + 1 if won.any() else 0)
    self.assertCountEqual(survey.successes.first.elements(), first)

  def test_the_sample_does_not_depend_on_chunks(self):
    episodes = data.lines(*[range(3)] * 50)
    starts = [
      [track.start for track in _survey(episodes, size=size).sample.tracks]
      for size in (3, 50)
    ]
    self.assertLen(starts[0], 8)
    self.assertEqual(*starts)

  @parameterized.parameters(
    ((2,), 1, 'Goal[0]'),
    ((4,), 2, 'Goal[1]'),
    ((20,), 10, 'Principal component 2'),
    ((400,), 200, 'Distance to the goal'),
    ((8, 8, 6), 3, 'Distance to the goal'),
    ((), None, 'Observation[0]'),
    ((8, 8, 6), None, 'Principal component 2'),
  )
  def test_the_picture_fits_the_goals(self, shape, goal_size, label):
    values = np.random.default_rng(0).integers(9, size=(3, 5, *shape))
    task = ()
    if goal_size:
      task = relabel.ConcatLayout(goal_size), relabel.SparseReward(1)
    survey = _survey(_episodes(values.astype(np.uint8)), *task)
    axes = picture.draw(survey, survey.sample, survey.report()).axes
    self.assertStartsWith(axes[0].get_ylabel(), label)
    for histogram in axes[1:]:
      self.assertEqual(sum(bar.get_height() for bar in histogram.patches), 3)


if __name__ == '__main__':
  absltest.main()
