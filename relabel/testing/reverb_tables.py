"""A real Reverb server on localhost, with one first-in, first-out table."""

import contextlib
import importlib.util

import numpy as np
import tensorflow as tf

import relabel
from relabel.testing import data, drivers

TABLE = 'table'


@contextlib.contextmanager
def server(test, signature=None, limiter=None):
  """Yields the server's address, or skips a test where Reverb is missing."""
  if importlib.util.find_spec('reverb') is None:
    test.skipTest('Needs the reverb extra.')
  import reverb

  fifos = reverb.selectors.Fifo(), reverb.selectors.Fifo()  # Each has state.
  limits = reverb.rate_limiters
  limit = limiter(limits) if limiter else limits.Queue(10_000)
  running = reverb.Server(
    [reverb.Table(TABLE, *fifos, 10_000, limit, 1, signature=signature)]
  )
  try:
    yield f'localhost:{running.port}'
  finally:
    running.stop()


def buffer(address, spec, length):
  from tf_agents.replay_buffers import reverb_replay_buffer

  return reverb_replay_buffer.ReverbReplayBuffer(
    spec, TABLE, length, address, rate_limiter_timeout_ms=500
  )


def drain(address, spec, length):
  """Takes every item, through TF-Agents' own dataset."""
  source = buffer(address, spec, length)
  items = source.as_dataset(single_deterministic_pass=True)
  return [tf.nest.map_structure(np.asarray, item) for item, _ in items]


def collect(address, driver, length=2, relabeled=True):
  """Runs a driver into the table, and returns the frames that it saw."""
  hindsight = relabel.Hindsight(
    drivers.LAYOUT, data.MATCH, relabel.EveryState(), unsafe_key='task_agn_rew'
  )
  observer = relabel.RelabelObserver(
    buffer(address, drivers.SPEC, length), hindsight if relabeled else None
  )
  rows = drivers.run(driver, observer)
  observer.close()
  return rows
