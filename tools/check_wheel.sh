#!/usr/bin/env bash
# Installs a wheel as a user would, with no pins, and uses it outside the
# checkout.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$root/.venv/bin/python" -m venv venv
export PATH=$scratch/venv/bin:$PATH NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=3
pip wheel --quiet --no-deps "$root"
python -m zipfile --list relabel-*.whl >contents
grep -q '^relabel/py.typed' contents
if grep -E '_test\.py|^relabel/testing/|^bin/' contents; then
  echo 'The wheel must not hold the files above.' >&2
  exit 1
fi
pip install --quiet --no-compile relabel-*.whl

cp -r "$root/testdata" .
relabel-goals --input=testdata/tabletop_transitions.pkl --output=final.npz \
  --goal_size=2 --tolerance=0.1 --strategy=final
relabel-copy --input=final.npz --output=copy.npz

python - <<'PYTHON'
import relabel

episodes = relabel.load('copy.npz')
frames = episodes.to_trajectory()

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import tf_uniform_replay_buffer

spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), frames)
buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, 1, 10_000)
relabel.add_episodes(buffer, episodes)
stored = relabel.read_episodes(buffer)
np.testing.assert_array_equal(stored.observation, episodes.observation)
np.testing.assert_equal(relabel.envs.Tabletop().reset().observation.shape, (6,))
print(f'The wheel works with TensorFlow {tf.__version__}.')
PYTHON
