#!/usr/bin/env bash
# Usage: tools/check_install.sh PYTHON
# Installs relabel as a user would, with plain pip and no pins, and so with the
# newest TensorFlow. Then uses it outside the checkout.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${1:?Name a Python, such as python3.13.}" -m venv "$scratch/venv"
cd "$scratch"
export PATH=$scratch/venv/bin:$PATH NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=3
unset PYTHONDONTWRITEBYTECODE PYTHONPATH TF_USE_LEGACY_KERAS
pip wheel --quiet --no-deps "$root"
python -m zipfile --list relabel-*.whl >contents
grep -q '^relabel/py.typed' contents
if grep -E '_test\.py|^relabel/testing/|^bin/' contents; then
  echo 'The wheel must not hold the files above.' >&2
  exit 1
fi

# GoalBuffer without TensorFlow, with the packages that the manual names.
read -ra light < <(sed -n 's/^\$ pip install \(absl-py .*\)/\1/p' "$root/docs/installing.md")
python -m venv light
light/bin/pip install --quiet --no-compile "${light[@]}"
light/bin/pip install --quiet --no-compile --no-deps relabel-*.whl
light/bin/python - <<'PYTHON'
import importlib.util

import gymnasium
import numpy as np

import relabel


class Line(gymnasium.Env):
  action_space = gymnasium.spaces.Discrete(2)
  observation_space = gymnasium.spaces.Dict(
    achieved_goal=gymnasium.spaces.Box(-20, 20),
    desired_goal=gymnasium.spaces.Box(-20, 20),
  )

  def reset(self, *, seed=None, options=None):
    super().reset(seed=seed)
    self.at, self.goal = np.float32(self.np_random.integers(-2, 3, (2, 1)))
    return {'achieved_goal': self.at, 'desired_goal': self.goal}, {}

  def step(self, action):
    self.at = self.at + np.float32(2 * action - 1)
    reward = float(self.compute_reward(self.at, self.goal, {}))
    observation = {'achieved_goal': self.at, 'desired_goal': self.goal}
    return observation, reward, False, False, {}

  def compute_reward(self, achieved, desired, info):
    return (abs(achieved - desired).sum(-1) < 0.5) - 1.0


assert importlib.util.find_spec('tensorflow') is None
buffer = relabel.GoalBuffer(100)
env = buffer.record(gymnasium.wrappers.TimeLimit(Line(), 10))
env.reset(seed=0)
for _ in range(10):
  env.step(env.action_space.sample())
buffer.save('line.zip')
batch = relabel.GoalBuffer.load('line.zip', buffer.hindsight).sample(64)
after = batch.next_observation
paid = Line().compute_reward(after['achieved_goal'], after['desired_goal'], {})
np.testing.assert_array_equal(batch.reward, paid)
print('GoalBuffer works without TensorFlow.')
PYTHON

pip install --quiet --no-compile relabel-*.whl
echo "Installed at $SECONDS s."

cp -r "$root/testdata" .
relabel_files() {
  relabel-goals --input=testdata/tabletop_transitions.pkl --output=final.npz \
    --goal_size=2 --tolerance=0.1 --strategy=final --overwrite
  if [[ -n ${RELABEL_DATA:-} ]]; then
    relabel-goals --input="$RELABEL_DATA/earl/tabletop_manipulation_forward.pkl" \
      --output=earl.npz --goal_size=6 --goal_dims=0,1,2,3 --tolerance=0.2 \
      --nokeep_original --strategy=final --overwrite | tee summary
    grep -q '12 episodes, 1,271 frames' summary
  fi
}

# The same from a git URL, which gives the last commit.
pip install --quiet --no-deps --force-reinstall "git+file://$root"
relabel_files
pip install --quiet --no-deps --force-reinstall relabel-*.whl

# With nothing else installed: the README's examples, and the file tools.
blocks() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p;}" "$root/README.md"; }
blocks python >readme.py
blocks sh >readme.sh
test -s readme.py
test -s readme.sh
python readme.py
bash -e readme.sh
relabel_files
relabel-copy --input=final.npz --output=checkpoint --format=checkpoint
relabel-copy --input=checkpoint --output=copy.npz
relabel-inspect --input=testdata/filler_v1.tfrecord

if python -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
  # pip has not brought TF-Agents. All that needs it gives the same advice.
  advice='pip install --no-deps tf-agents==0.19.0'
  advises() {
    local status=0
    # On some processors TensorFlow announces oneDNN, whatever its log level.
    TF_ENABLE_ONEDNN_OPTS=0 "$@" 2>message || status=$?
    cat message
    [[ $status == 1 && $(wc -l <message) == 1 && $(<message) == *"$advice" ]]
  }
  advises relabel-train --task=bits --output=bits
  advises relabel-copy --input=final.npz --output=final.tfrecord
  python - "$advice" <<'PYTHON'
import importlib.util
import sys
import unittest

import relabel

case = unittest.TestCase()
case.assertIsNone(importlib.util.find_spec('tf_agents'))
for use in (
  lambda: relabel.HindsightReplayBuffer,
  lambda: relabel.envs.Tabletop,
  relabel.load('final.npz').to_trajectory,
):
  case.assertRaisesRegex(ModuleNotFoundError, sys.argv[1], use)
PYTHON
  $advice --quiet
fi

relabel-train --task=bits --num_bits=8 --steps=4000 --output=bits | tee summary
grep -Eq 'steps: (9.|100)%' summary
relabel-copy --input=final.npz --output=final.tfrecord
relabel-fit --model=dynamics --input=final.npz --model_dir=dynamics --steps=10
relabel-plan --mode=predict --input=final.npz --model_dir=dynamics --output=p.npz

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
print(f'The wheel works with TensorFlow {tf.__version__}, NumPy {np.__version__}.')
PYTHON

# The wheel has brought Numba, and a second program compiles nothing.
cat >sample.py <<'PYTHON'
import relabel

episodes = relabel.load('testdata/tabletop.npz')
goals, layout = {'actor': relabel.Future()}, relabel.ConcatLayout(2)
reward = relabel.SparseReward(0.1)
relabel.GoalSampler(episodes, goals, layout=layout, reward=reward).sample(8)
PYTHON
python sample.py
NUMBA_DEBUG_CACHE=1 python sample.py >cache.log
grep -q 'data loaded' cache.log
if grep 'data saved' cache.log; then
  echo 'The code above was compiled again.' >&2
  exit 1
fi

# Some tests, on the installed code: they and their helpers move in beside it.
pip install --quiet --no-compile pytest hypothesis scipy
package=$(python -c 'import relabel; print(relabel.__path__[0])')
cp -r "$root/relabel/testing" "$package"
mkdir tests
cp "$root"/relabel/replay/{datasets,hindsight_buffer,observers}_test.py \
  "$root"/relabel/formats/tfagents/tfrecord_test.py "$root/conftest.py" \
  "$root"/relabel/{planning/policies,learned/augmentation}_test.py tests
# relabel comes first, to choose Keras 2.
python -m pytest -p relabel._startup --quiet --disable-warnings \
  tests/observers_test.py::ObserverTest::test_{equals_apply_with_the_same_seed,graph_closes_a_row_that_another_writer_left_open} \
  tests/observers_test.py::CheckpointTest::test_restored_run_equals_an_unbroken_one \
  tests/datasets_test.py::DatasetTest::test_{agrees_with_loop,every_way_to_iterate_gives_the_same_fresh_batches} \
  tests/hindsight_buffer_test.py::HindsightReplayBufferTest::test_{in_a_graph,checkpoint} \
  tests/tfrecord_test.py::TFRecordTest::test_tf_agents_reads_ours \
  tests/policies_test.py::PolicyTest::test_{a_graph_driver_collects_into_an_observer,its_state_equals_the_windows_of_what_happened} \
  tests/augmentation_test.py
echo "Done at $SECONDS s."
