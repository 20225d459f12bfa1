import collections
import copy
import os
import pathlib
import pickle
import shutil
import tempfile

import apache_beam as beam
import numpy as np
from absl.testing import absltest, parameterized
from apache_beam.internal import pickler
from apache_beam.io import filesystem, localfilesystem
from apache_beam.options import pipeline_options

import relabel
from relabel.episodes import nest
from relabel.formats.arrays import trajectories
from relabel.testing import data
from relabel.transforms import runner as runner_lib

_SAMPLE = pathlib.Path(__file__).absolute().parents[2] / 'testdata/tabletop.npz'
_LAYOUT, _REWARD = relabel.ConcatLayout(2), relabel.SparseReward(0.1)
_FUTURE = relabel.Hindsight(_LAYOUT, _REWARD, relabel.Future(2))
# The DirectRunner's two engines. The second tries a bundle up to four times.
_FUSING = 'apache_beam.runners.portability.fn_api_runner.FnApiRunner'
_RETRYING = 'BundleBasedDirectRunner'


def _fail_once(marker):
  """Raises if the file `marker` exists, and deletes it."""
  try:
    os.remove(marker)
  except FileNotFoundError:
    return
  raise OSError(f'Failed at {marker}')


class _Store(localfilesystem.LocalFileSystem):
  """Local files under `store://`, which only Beam can open."""

  markers = '/nowhere'

  @classmethod
  def scheme(cls):
    return 'store'

  def split(self, path):
    return tuple(path.rsplit('/', 1))

  def has_dirs(self):
    return False

  def _list(self, prefix):
    for path in pathlib.Path(os.path.dirname(prefix[8:])).rglob('*'):
      if path.is_file() and str(path).startswith(prefix[8:]):
        yield filesystem.FileMetadata(f'store://{path}', path.stat().st_size)

  def exists(self, path):
    return os.path.exists(path[8:])

  def metadata(self, path):
    return filesystem.FileMetadata(path, os.path.getsize(path[8:]))

  def open(self, path, *_):
    return open(path[8:], 'rb')

  def create(self, path, *_):
    local = pathlib.Path(path[8:])
    local.parent.mkdir(exist_ok=True)
    local.write_bytes(b'half a file')
    _fail_once(f'{self.markers}/create')
    return local.open('wb')

  def rename(self, sources, targets):
    for source, target in zip(sources, targets, strict=True):
      shutil.copy(source[8:], target[8:])  # As on GCS and S3.
      _fail_once(f'{self.markers}/copy')
      os.remove(source[8:])
      _fail_once(f'{self.markers}/rename')

  def delete(self, paths):
    for path in paths:
      (shutil.rmtree if path.endswith('/') else os.remove)(path[8:])


class PipelineTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(
      self.enter_context(tempfile.TemporaryDirectory())
    )
    self.out = self.folder / 'out'
    self.out.mkdir()
    self.sample = relabel.load(_SAMPLE)
    # Equal ids in each file, and names that sort otherwise as text.
    for shard, name in enumerate((2, 10, 11)):
      part = self.sample[shard::3].renumbered()
      relabel.save(part, self.folder / f'in{name}.npz')
    self.inputs = f'{self.folder}/in*.npz'

  def run_steps(self, *steps, runner=_FUSING, flags=()):
    pipeline = beam.Pipeline(runner, pipeline_options.PipelineOptions(flags))
    last = pipeline
    for index, step in enumerate(steps):
      last |= str(index) >> step
    result = pipeline.run()
    result.wait_until_finish()
    return result

  def job(self, transform, *, scheme='', name='x.npz', seed=1, **options):
    return self.run_steps(
      relabel.beam.Read(scheme + self.inputs),
      relabel.beam.Apply(transform, seed=seed),
      relabel.beam.Write(f'{scheme}{self.out}/{name}'),
      **options,
    )

  def written(self):
    """Returns all that is in the output folder, which must be whole shards."""
    names = sorted(os.listdir(self.out))
    count = len(names)
    self.assertEqual(
      names, [f'x-{i:05}-of-{count:05}.npz' for i in range(count)]
    )
    return relabel.Episodes.concatenate(
      relabel.load(self.out / name) for name in names
    )

  def assert_same(self, ours, theirs):
    def arrays(episodes):
      episodes = episodes[np.argsort(episodes.facts['id'])]
      return nest.named(trajectories.as_fields(episodes))

    np.testing.assert_equal(arrays(ours), arrays(theirs))

  def assert_as_local(self, result, transform, seed=1):
    source = relabel.load(self.inputs)
    runner = runner_lib.Runner(transform, seed)
    expected = relabel.Episodes.concatenate(runner.feed(source))
    self.assert_same(self.written(), expected)
    self.assertEqual(relabel.beam.summary(result), runner.summary())

  @parameterized.parameters(30, 1000)
  def test_a_chain_equals_the_local_one(self, steps):
    dense = relabel.ObservationReward(
      lambda obs: -obs[:, 0], lambda obs: obs[:, 0] > 9, vectorized=True
    )
    chain = relabel.Chain(
      relabel.TimeLimits(steps),
      _FUTURE,
      relabel.Chain(relabel.Rescore(dense, layout=_LAYOUT)),
    )
    self.assert_as_local(self.job(chain), chain)

  def test_workers_share_a_drawn_seed(self):
    step = relabel.beam.Apply(_FUTURE)
    result = self.run_steps(
      relabel.beam.Read(self.inputs),
      step,
      relabel.beam.Write(self.out / 'x.npz'),
      flags=['--direct_num_workers=2', '--direct_running_mode=multi_threading'],
    )
    self.assertLen(os.listdir(self.out), 2)
    self.assert_as_local(result, _FUTURE, step.seed)
    self.assertNotEqual(relabel.beam.Apply(_FUTURE).seed, step.seed)

  def test_failures_in_each_step_are_retried(self):
    markers = [self.folder / x for x in ('feed', 'create', 'copy', 'rename')]

    def flaky(episodes, run):
      yield from _FUTURE(episodes, run)
      _fail_once(markers[0])

    for marker in markers:
      marker.touch()
    _Store.markers = self.folder
    result = self.job(flaky, scheme='store://', runner=_RETRYING)
    self.assertFalse(any(marker.exists() for marker in markers))
    self.assert_as_local(result, _FUTURE)

  def test_every_bundle_run_twice(self):
    result = self.job(_FUTURE, flags=['--direct_runner_bundle_repeat=1'])
    self.assert_as_local(result, _FUTURE)

  def test_any_episode_remembers_one_element(self):
    hindsight = relabel.Hindsight(_LAYOUT, _REWARD, relabel.AnyEpisode())
    parts = [self.sample[:10], self.sample[10:]]
    self.run_steps(
      beam.Create(parts),
      relabel.beam.Apply(hindsight, seed=1),
      relabel.beam.Write(self.out / 'x.npz'),
    )
    each = [relabel.apply(hindsight, part, seed=1) for part in parts]
    self.assert_same(self.written(), relabel.Episodes.concatenate(each))

  def test_a_worker_audits_once(self):
    wrong = relabel.SparseReward(0.1, success_reward=7)
    with data.caught() as warnings:
      self.job(relabel.Hindsight(_LAYOUT, wrong, relabel.Final(), audit='warn'))
    self.assertLen(warnings, 1)

  def test_stored_named_tuples_survive_a_shuffle(self):
    info = collections.namedtuple('Local', ['a', 'b'])
    reward = self.sample.reward
    source = self.sample.replace(policy_info={'k': info(reward, info((), ()))})
    relabel.save(source, self.folder / 'named.npz')
    self.run_steps(
      relabel.beam.Read(self.folder / 'named.npz'),
      beam.FlatMap(list),
      beam.Reshuffle(),
      relabel.beam.Write(self.out / 'x.npz'),
    )
    written = self.written()
    self.assert_same(written, source)
    for again in (copy.copy(written), pickle.loads(pickle.dumps(written))):
      self.assertEqual(again.policy_info['k'].b._fields, ('a', 'b'))

  @parameterized.parameters(
    relabel.Preset([[0, 0], [0.5, 0.5]]),
    relabel.Mixture({relabel.Final(): 1, relabel.Visited(): 2}),
    relabel.EveryState(),
    relabel.SameEpisode(),
  )
  def test_a_used_transform_survives_pickling(self, strategy):
    hindsight = relabel.Hindsight(_LAYOUT, _REWARD, strategy)
    expected = relabel.apply(hindsight, self.sample, seed=0)
    again = pickler.loads(pickler.dumps(hindsight))
    self.assert_same(relabel.apply(again, self.sample, seed=0), expected)

  def test_sidecars_and_folders_on_another_file_system(self):
    relabel.save(self.sample, self.folder / 'saved', format='checkpoint')
    self.run_steps(
      relabel.beam.Read(f'store://{self.folder}/saved'),
      relabel.beam.Write(f'store://{self.out}/x.transitions.tfrecord'),
    )
    shard = 'x-00000-of-00001.transitions.tfrecord'
    self.assertCountEqual(os.listdir(self.out), [shard, f'{shard}.spec'])
    self.run_steps(
      relabel.beam.Read(f'store://{self.out}/x-*'),
      relabel.beam.Write(self.folder / 'back.npz'),
    )
    back = relabel.load(self.folder / 'back-00000-of-00001.npz')
    np.testing.assert_array_equal(back.observation, self.sample.observation)

  def test_overwrite_replaces_all_old_shards_and_nothing_else(self):
    for name in ('x-00000-of-00001.npz', 'x-00001-of-00009.npz', 'x-mine.npz'):
      (self.out / name).write_text('old')
    with self.assertRaisesRegex(relabel.InputError, 'of-00001.npz exists'):
      relabel.beam.Write(self.out / 'x.npz')
    self.run_steps(
      relabel.beam.Read(_SAMPLE),
      relabel.beam.Write(self.out / 'x.npz', overwrite=True),
    )
    (self.out / 'x-mine.npz').unlink()
    self.assert_same(self.written(), self.sample)

  @parameterized.parameters(1, 2)
  def test_unlike_episodes_give_no_shards(self, workers):
    other = self.sample.replace(action=self.sample.action[:, :1])
    with self.assertRaisesRegex(Exception, 'differ in their fields: action'):
      self.run_steps(
        beam.Create([self.sample, other]),
        relabel.beam.Write(self.out / 'x.npz'),
        flags=[f'--direct_num_workers={workers}'],
      )
    self.assertEmpty(list(self.out.glob('x*')))

  def test_steps_share_no_output_and_no_counters(self):
    for make in (
      lambda: relabel.beam.Apply(_FUTURE),
      lambda: relabel.beam.Write(self.out / 'x.npz', overwrite=True),
    ):
      episodes = beam.Pipeline(_FUSING) | relabel.beam.Read(self.inputs)
      _ = episodes | 'one' >> make()
      with self.assertRaisesRegex(relabel.InputError, 'Two steps'):
        _ = episodes | 'two' >> make()

  def test_bad_arguments(self):
    read, write = relabel.beam.Read, relabel.beam.Write
    for message, call in {
      'matches nothing': lambda: read(f'store://{self.folder}/no*'),
      'No such file': lambda: read(self.folder / 'no.npz'),
      'list of paths is empty': lambda: read([]),
      'no file system': lambda: read('unheard://a/b.npz'),
      '^x.txt names no format': lambda: write(self.out / 'x.txt'),
      'is a folder': lambda: write(self.out / 'x', format='checkpoint'),
      'there is no folder': lambda: write(self.out / 'no' / 'x.npz'),
      'is the class': lambda: relabel.beam.Apply(relabel.Hindsight),
      'no counters': lambda: relabel.beam.summary(self.job(_FUTURE), 'no'),
    }.items():
      with self.assertRaisesRegex(relabel.InputError, message):
        call()


if __name__ == '__main__':
  absltest.main()
