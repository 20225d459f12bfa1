"""Says what replay data holds, and what is wrong with it.

relabel-inspect --input=demos.npz --plot=out.png

It also suggests the flags with which relabel-goals would relabel the data.

The exit status is 0 for data with no faults, 3 for data with faults, and 1 for
a bad call or an input that can't be read.
"""

import collections
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from relabel.episodes.episodes import Episodes
from relabel.formats import files
from relabel.inspection import outcomes, picture, text
from relabel.inspection import survey as survey_lib
from relabel.jobs import cli, goal_flags, inference
from relabel.jobs import head as head_lib
from relabel.setups import setup as setup_lib
from relabel.transforms import run as run_lib

_FAULTS = 3  # Python and most parsers of flags exit with 2 on a bad call.


def _define(values: cli.Flags) -> None:
  add = values.add
  cli.define_input_flags(values)
  add(flags.DEFINE_bool, 'json', False, 'Print the report as JSON.')
  add(flags.DEFINE_string, 'plot', None, 'A .png to draw, or to replace.')
  goal_flags.define(values)
  goal_flags.define_added_goal(values)
  add(
    flags.DEFINE_bool,
    'keep_other_rewards',
    False,
    'The stored reward has other terms, so a difference from it is no fault.',
  )
  add(
    flags.DEFINE_string,
    'unsafe_key',
    None,
    'The key, or the column of a flat observation, that is 1 in unsafe states. '
    'Default: the one that relabel-unsafe has set, or else task_agn_rew.',
  )


def _task(
  values: cli.Flags,
  infer: inference.Inference,
  setup: setup_lib.Setup | None,
  first: Episodes,
) -> outcomes.Task:
  """Returns what to check. A reward is audited only if a flag asks for it."""
  layout, reward = goal_flags.optional_layout(values, first), infer.reward
  if values.given(*goal_flags.REWARD, 'keep_other_rewards'):
    if setup:
      layout, reward = setup.layout, setup.reward
    elif reward is None:
      reward = goal_flags.reward(values)  # Says which flags it needs.
  if layout is None and reward is not None:
    layout = goal_flags.layout(values, first)
  if layout:
    layout.achieved(first.observation)  # Refuses a wrong key, even if unread.
  key = outcomes.usual_unsafe_key(first)
  if values.unsafe_key is not None:
    key = goal_flags.label_key(values.unsafe_key)
  # Stored rewards need not be for a goal that was not there.
  may_differ = values.keep_other_rewards or values.achieved_from is not None
  return outcomes.Task(layout, reward, key, may_differ)


def _survey(values: cli.Flags) -> tuple[survey_lib.Survey, dict[str, Any]]:
  """Returns the survey of the input, and the set-up that is suggested."""
  infer = inference.Inference(values)
  add_goal = infer.add_goal
  paths, options = files.expand(cli.inputs(values)), cli.read_options(values)
  survey = None
  counts: collections.Counter[int] = collections.Counter()
  with contextlib.closing(files.read_shards(paths, options)) as chunks:
    head = head_lib.Head(chunks, lambda item: item[1].episodes)
    setup, suggestion = infer.suggest(head)
    for shard, (episodes, _) in head:
      if add_goal:
        (episodes,) = add_goal(episodes, run_lib.Run(seed=0))
      survey = survey or survey_lib.Survey(
        _task(values, infer, setup, episodes),
        draw=values.plot is not None,
        boundary_terminates=values.boundary_terminates,
      )
      with files.naming(paths[shard]):
        survey.add(episodes, paths[shard], counts[shard])
      counts[shard] += len(episodes)
  assert survey  # There is a chunk, or else an error.
  return survey, suggestion


def _inspect(values: cli.Flags) -> bool:
  """Prints the report, and says whether it holds faults."""
  if values.plot is not None:
    picture.check(cli.resolve(values.plot))
  with contextlib.redirect_stdout(sys.stderr):  # A user's reward may print.
    survey, suggestion = _survey(values)
  report = {**survey.report(), 'setup': suggestion}
  if survey.sample:
    drawn = picture.draw(survey, survey.sample, report)
    picture.save(drawn, cli.resolve(values.plot))
  if values.json:
    _print(json.dumps(report, indent=2, allow_nan=False))
  else:
    _print(text.render(report))
  return bool(report['faults'])


def _print(output: str) -> None:
  encoding = sys.stdout.encoding or 'utf-8'
  output = output.encode(encoding, 'backslashreplace').decode(encoding)
  try:
    print(output, flush=True)
  except BrokenPipeError:  # The reader, such as `head`, has had enough.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(argv: Sequence[str] | None = None) -> int:
  faulty = False

  def work(values: cli.Flags) -> None:
    nonlocal faulty
    faulty = _inspect(values)

  status = cli.main('relabel-inspect', __doc__ or '', _define, work, argv)
  return status or (_FAULTS if faulty else 0)


if __name__ == '__main__':
  sys.exit(run())
