"""Makes absltest's tests run under pytest as they do under `absltest.main`."""

import gc
import os

from absl import flags
from absl.testing import absltest  # noqa: F401 (defines the test flags)

# TensorFlow reads these when it is first imported.
os.environ.setdefault('NO_GCE_CHECK', 'true')
os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')
# The tests' networks are too small to gain from more threads, or from oneDNN.
os.environ.setdefault('TF_NUM_INTRAOP_THREADS', '1')
os.environ.setdefault('TF_ENABLE_ONEDNN_OPTS', '0')

flags.FLAGS.mark_as_parsed()

# Importing and tracing make millions of objects, which Python would scan often.
gc.set_threshold(100_000)
