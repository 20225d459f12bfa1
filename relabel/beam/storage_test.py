"""Beam's own HDFS client, against a small WebHDFS server on localhost."""

import http.server
import json
import os
import pathlib
import shutil
import tempfile
import threading
from unittest import mock
from urllib import parse

import apache_beam as beam
import numpy as np
from absl.testing import absltest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options import pipeline_options
from apache_beam.runners.portability import fn_api_runner

import relabel
from relabel.beam import storage
from relabel.testing import data


def _status(path, name=''):
  return {
    'pathSuffix': name,
    'type': 'DIRECTORY' if path.is_dir() else 'FILE',
    'length': 0 if path.is_dir() else path.stat().st_size,
    'modificationTime': 0,
  }


class _WebHdfs(http.server.BaseHTTPRequestHandler):
  def answer(self, code, body, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    self.send_response(code)
    for item in {'Content-Length': len(body), **headers}.items():
      self.send_header(*item)
    self.end_headers()
    self.wfile.write(body)

  def do_GET(self):
    url, root = parse.urlparse(self.path), self.server.root
    query = dict(parse.parse_qsl(url.query))
    path = root / parse.unquote(url.path).removeprefix('/webhdfs/v1/')
    op = query['op']
    if op == 'CREATE' and 'data' not in query:
      here = f'http://127.0.0.1:{self.server.server_port}{self.path}'
      self.answer(307, b'', Location=f'{here}&data=1')
    elif op == 'CREATE':
      path.parent.mkdir(parents=True, exist_ok=True)
      with path.open('wb') as file:
        while size := int(self.rfile.readline(), 16):
          file.write(self.rfile.read(size + 2)[:-2])
      self.answer(201, b'')
    elif not path.exists():
      error = {'exception': 'FileNotFoundException', 'message': 'No such file'}
      self.answer(404, {'RemoteException': error})
    elif op == 'GETFILESTATUS':
      self.answer(200, {'FileStatus': _status(path)})
    elif op == 'LISTSTATUS':
      found = [_status(path)]
      if path.is_dir():
        found = [_status(child, child.name) for child in path.iterdir()]
      self.answer(200, {'FileStatuses': {'FileStatus': found}})
    elif op == 'OPEN':
      rest = path.read_bytes()[int(query['offset']) :]
      self.answer(200, rest[: int(query['length'])])
    else:
      if op == 'RENAME':
        path.rename(root / query['destination'][1:])
      else:
        (shutil.rmtree if path.is_dir() else os.remove)(path)
      self.answer(200, {'boolean': True})

  do_PUT = do_DELETE = do_GET

  def log_message(self, *_):
    pass


class HdfsTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    self.enter_context(mock.patch.dict(os.environ, no_proxy='127.0.0.1'))
    server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), _WebHdfs)
    self.enter_context(server).root = self.root
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    self.addCleanup(server.shutdown)
    self.options = pipeline_options.PipelineOptions(
      [], hdfs_host='127.0.0.1', hdfs_port=server.server_port, hdfs_user='me'
    )
    FileSystems.set_options(self.options)
    self.addCleanup(FileSystems.set_options, None)

  def test_a_plain_file_goes_to_shards_in_a_new_folder(self):
    episodes = data.line([0, 1, 2])
    relabel.save(episodes, self.root / 'in.npz')
    with beam.Pipeline(fn_api_runner.FnApiRunner(), self.options) as pipeline:
      read = relabel.beam.Read('hdfs://in.npz')
      _ = pipeline | read | relabel.beam.Write('hdfs://new/x.npz')
    (shard,) = (self.root / 'new').iterdir()
    np.testing.assert_equal(
      relabel.load(shard).observation, episodes.observation
    )

  def test_a_folder_is_fetched_at_every_depth(self):
    (self.root / 'set/hollow').mkdir(parents=True)
    (self.root / 'set/data').mkdir()
    contents = {'top': 'a', 'data/deep': 'b', 'data/empty': ''}
    for name, text in contents.items():
      (self.root / 'set' / name).write_text(text)
    (path,) = storage.expand('hdfs://set')
    with storage.fetched(path) as local:
      found = {
        str(file.relative_to(local)): file.read_text()
        for file in pathlib.Path(local).rglob('*')
        if file.is_file()
      }
    self.assertEqual(found, contents)

  def test_two_stars_match_any_depth_as_they_do_locally(self):
    (self.root / 'd/e/f').mkdir(parents=True)
    names = ['d/a.npz', 'd/e/b.npz', 'd/e/f/c.npz']
    for name in (*names, 'd/e/notes.txt'):
      (self.root / name).write_text('x')
    for pattern in ('d/**/*.npz', 'd/**/e/**/*.npz'):
      local = storage.expand(f'{self.root}/{pattern}')
      self.assertEqual(
        storage.expand(f'hdfs://{pattern}'),
        [path.replace(f'{self.root}/', 'hdfs://') for path in local],
      )
    self.assertLen(storage.expand('hdfs://d/**/*.npz'), len(names))

  def test_a_missing_path_is_named(self):
    for path in ('hdfs://no.npz', 'hdfs://no/*.npz'):
      with self.assertRaisesRegex(relabel.InputError, 'matches nothing'):
        relabel.beam.Read(path)


if __name__ == '__main__':
  absltest.main()
