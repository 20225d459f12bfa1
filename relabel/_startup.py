"""What `import relabel` does so that TF-Agents imports, or says how to."""

import importlib.metadata
import importlib.util
import os
import sys


class _MissingTfAgents:
  """The last finder of modules: it is asked only for those that are missing."""

  def find_spec(self, name: str, *_: object) -> None:
    # `importlib.util.find_spec` only asks, and its answer must stay None.
    if name == 'tf_agents' and sys._getframe(2).f_code.co_name != 'find_spec':
      raise ModuleNotFoundError(
        'This needs TF-Agents, which is not installed. Run: '
        'pip install --no-deps tf-agents==0.19.0',
        name=name,
      )


def prepare_tf_agents() -> None:
  # TF-Agents needs Keras 2, and fails to import where `tf.keras` is Keras 3.
  if any(
    not keras.version.startswith('2.')
    for keras in importlib.metadata.distributions(name='keras')
  ):
    os.environ.setdefault('TF_USE_LEGACY_KERAS', '1')
  # From Python 3.12, pip can't bring it along with relabel.
  if 'tf_agents' not in sys.modules and not importlib.util.find_spec(
    'tf_agents'
  ):
    sys.meta_path.append(_MissingTfAgents())  # type: ignore[arg-type]
