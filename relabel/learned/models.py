"""What all learned models share: scaling, training steps, saving, loading."""

import abc
import importlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from relabel.episodes import errors, nest
from relabel.learned import networks, storage

# Arrays [N, ...] by name, in the dtypes in which they are stored.
Inputs = Mapping[str, np.ndarray]

# A network gets at most this many numbers, and rows, in one call.
_PIECE_NUMBERS = 1 << 21
_PIECE_ROWS = 8192
_KINDS: dict[str, type['Model']] = {}
# The kinds that a higher package adds when it is imported.
_HOMES = {'dynamics': 'relabel.planning'}


class Model(abc.ABC):
  """A Keras network on named inputs, which is built when it first meets data.

  A subclass that sets `kind` can be saved. Its constructor takes `network`, and
  what `_settings` returns, as keywords.

  Attributes:
    network: The Keras model; None until the first fit, unless it was given. It
      takes a dictionary of float32 tensors: uint8 images from -0.5 to 0.5, and
      all else standardized as in the first data.
  """

  kind: ClassVar[str]
  # The settings that say what the network sees, which `load` must not change.
  _input_settings: ClassVar[tuple[str, ...]] = ()
  _gives_logits: ClassVar[bool] = False

  def __init_subclass__(cls) -> None:
    if 'kind' in vars(cls):
      _KINDS[cls.kind] = cls

  def __init__(
    self, *, network: Any, learning_rate: float, seed: int | None
  ) -> None:
    if network is not None and not isinstance(network, tf.keras.layers.Layer):
      raise errors.InputError(
        f'network must be a tf.keras.Model, not {network!r:.80}.'
      )
    if seed is not None:
      errors.whole_number('seed', seed, 0)
    self.network: Any = network
    self._own_network = network is not None
    self._learning_rate = errors.number('learning_rate', learning_rate, 1e-9, 1)
    self._random = np.random.default_rng(seed)
    # For each input, its shape, and a row's `center` and `scale` by its name.
    self._shapes: dict[str, tuple[int, ...]] = {}
    self._pixels: list[str] = []
    self._scaling: dict[str, np.ndarray] = {}
    # What else the first fit found out, as JSON can hold it.
    self._found: dict[str, Any] = {}
    self._forward: Callable[..., Any]
    self._step: Callable[..., Any] | None = None

  def save(
    self, model_dir: str | os.PathLike[str], *, overwrite: bool = False
  ) -> None:
    """Writes the settings and weights, but not Adam's state, for `load`."""
    self._check_fitted()
    storage.write(os.fspath(model_dir), *self._contents(), overwrite)

  def __reduce__(self) -> tuple[Any, ...]:
    """Copies and pickles what `save` writes; the graphs are traced anew."""
    if self._own_network:
      raise errors.InputError(
        "A model with a network of your own can't be copied or pickled. Save "
        'it, and call learned.load(..., network=...) where you need it.'
      )
    random = self._random.bit_generator.state
    return _rebuild, (type(self), *self._contents(), self._own_code(), random)

  def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the header and the arrays."""
    header = {
      'kind': self.kind,
      'settings': {'learning_rate': self._learning_rate, **self._settings()},
      'shapes': self._shapes,
      'pixels': self._pixels,
      'own_network': self._own_network,
      **({'found': self._found} if self._found else {}),
    }
    weights = self.network.get_weights() if self._shapes else []
    arrays = {f'weights/{i}': array for i, array in enumerate(weights)}
    return header, {**self._scaling, **arrays}

  def _own_code(self) -> dict[str, Any]:
    """Returns the arguments, `network` aside, that JSON can't hold."""
    return {}

  @abc.abstractmethod
  def _settings(self) -> dict[str, Any]:
    """Returns the constructor's arguments, as JSON can hold them."""

  @abc.abstractmethod
  def _loss(self, inputs: dict[str, tf.Tensor], *targets: tf.Tensor) -> Any:
    """Returns the scalar loss of scaled inputs [N, ...]. It runs in a graph."""

  @classmethod
  def _from_settings(
    cls, settings: dict[str, Any], given: dict[str, Any]
  ) -> 'Model':
    """Makes a model from `_settings`, and what the caller of `load` gave."""
    return cls(**{**settings, **given})

  def _default_network(self, shapes: networks.Shapes) -> Any:
    return networks.default(shapes, self._random)

  def _outputs(self, inputs: dict[str, tf.Tensor]) -> Any:
    """Returns what `_predict` does, for scaled inputs. It runs in a graph."""
    return self.network(inputs, training=False)

  def _build(self, sample: Inputs) -> None:
    """Fixes the shapes and the scaling by these rows, unless that is done."""
    if self._shapes:
      return
    check_numbers(sample)
    self._pixels = [
      name
      for name, rows in sample.items()
      if rows.dtype == np.uint8 and rows.ndim > 2
    ]
    for name, rows in sample.items():
      if name in self._pixels:
        center, scale = np.array(127.5), np.array(255.0)
      else:
        axes = (0, 1, 2) if networks.is_image(rows.shape[1:]) else (0,)
        center, spread = rows.mean(axes, float), rows.std(axes, float)
        scale = np.where(spread > 1e-6 * (1 + np.abs(center)), spread, 1)
      self._scaling[f'center/{name}'] = np.asarray(center, np.float32)
      self._scaling[f'scale/{name}'] = np.asarray(scale, np.float32)
    self._connect({name: rows.shape[1:] for name, rows in sample.items()})

  def _connect(self, shapes: dict[str, tuple[int, ...]]) -> None:
    """Makes the network's weights, and the one graph that calls it."""
    if self.network is None:
      self.network = self._default_network(shapes)

    def forward(inputs: dict[str, tf.Tensor]) -> Any:
      return self._outputs(self._scaled(inputs))

    specs = {
      name: tf.TensorSpec(
        (None, *shape), tf.uint8 if name in self._pixels else tf.float32
      )
      for name, shape in shapes.items()
    }
    try:
      forward({k: tf.zeros((2, *shapes[k]), specs[k].dtype) for k in specs})
    except errors.InputError:
      raise
    except (KeyError, TypeError, ValueError, tf.errors.OpError) as error:
      raise errors.InputError(
        f'The network must take a dictionary with the inputs {shapes}, but it '
        f'raised {type(error).__name__}: {error!s:.300}'
      ) from error
    graph = tf.function(forward, autograph=self._own_network)
    concrete = graph.get_concrete_function(specs)
    if self._gives_logits and any(map(networks.is_squashed, concrete.outputs)):
      raise errors.InputError(
        'The network ends in a sigmoid or a softmax, but must return logits. '
        'End it with Dense(1), with no activation.'
      )

    def call(inputs: dict[str, tf.Tensor]) -> Any:
      # Another thread may be TensorFlow's only inter-op thread, inside an op of
      # a driver. A graph would wait for it for ever; eager ops need no thread.
      on_main = threading.current_thread() is threading.main_thread()
      return concrete(inputs) if on_main else forward(inputs)

    self._forward = call
    self._shapes = shapes

  def _scaled(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {
      name: (tf.cast(rows, tf.float32) - self._scaling[f'center/{name}'])
      / self._scaling[f'scale/{name}']
      for name, rows in inputs.items()
    }

  def _tensors(self, inputs: Inputs) -> dict[str, tf.Tensor]:
    """Checks that the inputs are like the first, and converts them."""
    self._check_fitted()
    shapes = {name: rows.shape[1:] for name, rows in inputs.items()}
    if shapes != self._shapes:
      raise errors.InputError(
        f'The model was fitted to the inputs {self._shapes}, but this data '
        f'gives {shapes}. Use data with the same fields, or fit a new model.'
      )
    check_numbers(inputs)
    for name, rows in inputs.items():
      if rows.ndim > 2 and (rows.dtype == np.uint8) != (name in self._pixels):
        raise errors.InputError(
          f'{name} is {rows.dtype} here, but the model was fitted to '
          f'{"uint8" if name in self._pixels else "other"} values. Convert it.'
        )
    return {
      name: tf.constant(
        rows if name in self._pixels else rows.astype(np.float32, copy=False)
      )
      for name, rows in inputs.items()
    }

  def _piece_size(self) -> int:
    """Returns how many rows the network takes at a time."""
    self._check_fitted()
    numbers = sum(int(np.prod(shape)) for shape in self._shapes.values())
    return max(1, min(_PIECE_ROWS, _PIECE_NUMBERS // max(numbers, 1)))

  def _predict(self, inputs: Inputs) -> nest.Nest:
    """Returns `_outputs` as arrays [N, ...], computed in bounded pieces."""
    size, count = self._piece_size(), len(next(iter(inputs.values())))
    parts = []
    for start in range(0, max(count, 1), size):
      piece = {name: x[start : start + size] for name, x in inputs.items()}
      parts.append(nest.to_numpy(self._forward(self._tensors(piece))))
    return parts[0] if len(parts) == 1 else nest.concatenate(parts)

  def _train(self, inputs: Inputs, *targets: np.ndarray) -> float:
    """Takes one step of Adam on `_loss`, and returns that loss."""
    arguments = (self._tensors(inputs), *map(tf.constant, targets))
    if self._step is None:
      optimizer = tf.keras.optimizers.legacy.Adam(self._learning_rate)

      def step(inputs: dict[str, tf.Tensor], *targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
          loss = self._loss(self._scaled(inputs), *targets)
          loss += sum(self.network.losses)
        weights = self.network.trainable_variables
        gradients = tape.gradient(loss, weights)
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return loss

      specs = tf.nest.map_structure(
        lambda x: tf.TensorSpec([None] * min(x.ndim, 1) + x.shape[1:], x.dtype),
        arguments,
      )
      graph = tf.function(step, autograph=self._own_network)
      self._step = graph.get_concrete_function(*specs)
    return float(self._step(*arguments))

  def _check_fitted(self) -> None:
    if not self._shapes:
      raise errors.InputError(
        f'This {type(self).__name__} has not been fitted. Fit it first.'
      )


def join(parts: Sequence[Inputs], complaint: str) -> Inputs:
  """Joins inputs end to end, or raises with `complaint` and the difference.

  They may differ in precision, but pixels must be uint8 in all or in none.
  """

  def form(inputs: Inputs) -> dict[str, Any]:
    return {
      name: (rows.shape[1:], rows.ndim > 2 and rows.dtype == np.uint8)
      for name, rows in inputs.items()
    }

  for part in parts[1:]:
    if form(part) != form(parts[0]):
      problem = nest.differences(nest.row_types(parts[0]), nest.row_types(part))
      raise errors.InputError(
        f'{complaint}: {problem}. Convert them to the same fields.'
      )
  return {
    name: np.concatenate([part[name] for part in parts]) for name in parts[0]
  }


def check_numbers(inputs: Inputs) -> None:
  """Raises unless all the inputs are finite numbers."""
  for name, rows in inputs.items():
    if rows.dtype.kind not in 'biuf':
      raise errors.InputError(
        f"{name} holds {rows.dtype}, which a network can't take. Leave it out."
      )
    if rows.dtype.kind == 'f' and not np.isfinite(rows).all():
      raise errors.InputError(
        f'{name} holds NaN or infinity. Mend it, or leave it out.'
      )


def load(model_dir: str | os.PathLike[str], **given: Any) -> Any:
  """Returns the model that was saved in a folder. It runs no code from there.

  Args:
    model_dir: The folder.
    **given: Arguments of the model's constructor: `network`, `layout` or
      functions if it had your own, which are never saved; or settings to
      change, such as `threshold`, but none that says what the network sees.
  """
  model_dir = os.fspath(model_dir)
  header, arrays = storage.read(model_dir)
  try:
    return _restore(header, arrays, given)
  except errors.InputError:
    raise
  except (AttributeError, KeyError, TypeError, ValueError) as error:
    if isinstance(error, TypeError) and any(
      repr(name) in str(error) for name in given
    ):
      raise
    raise storage.damaged(model_dir, error) from error


def _restore(
  header: Any, arrays: dict[str, np.ndarray], given: dict[str, Any]
) -> Model:
  if header['kind'] in _HOMES:
    importlib.import_module(_HOMES[header['kind']])
  if header['kind'] not in _KINDS:
    raise errors.InputError(
      f'The saved model is a {header["kind"]!r:.40}, which is none of '
      f'{", ".join(sorted(_KINDS))}. Import the package that defines it, or '
      'upgrade relabel.'
    )
  if header['own_network'] and given.get('network') is None:
    raise errors.InputError(
      'The model was saved with a network of your own, whose code is not in '
      'the file. In Python, pass one like it: learned.load(..., network=...).'
    )
  model = _KINDS[header['kind']]._from_settings(header['settings'], given)
  settings = model._settings()
  for name in model._input_settings:
    # A layout that the file doesn't hold can't be compared with the given one.
    unsaved = name == 'layout' and header['settings'][name] == 'own'
    if not unsaved and settings[name] != header['settings'][name]:
      raise errors.InputError(
        f'The weights were fitted with {name}={header["settings"][name]!r}, '
        f'not {settings[name]!r}. Load them as they were saved, or fit a new '
        'model.'
      )
  _set_arrays(model, header, arrays)
  return model


def _rebuild(
  cls: type[Model],
  header: Any,
  arrays: dict[str, np.ndarray],
  given: dict[str, Any],
  random: dict[str, Any],
) -> Model:
  """Undoes `Model.__reduce__`."""
  model = cls._from_settings(header['settings'], given)
  if header['shapes']:
    _set_arrays(model, header, arrays)
  model._random.bit_generator.state = random
  return model


def _set_arrays(
  model: Model, header: Any, arrays: dict[str, np.ndarray]
) -> None:
  """Builds a new model's network, and gives it its scaling and weights."""
  shapes = {name: tuple(shape) for name, shape in header['shapes'].items()}
  model._pixels = list(header['pixels'])
  model._found = dict(header.get('found', {}))
  for name in shapes:
    for key in (f'center/{name}', f'scale/{name}'):
      model._scaling[key] = arrays.pop(key).astype(np.float32)
  model._connect(shapes)
  weights = [arrays[f'weights/{i}'] for i in range(len(arrays))]
  saved = [array.shape for array in weights]
  ours = [tuple(weight.shape) for weight in model.network.weights]
  if saved != ours:
    raise errors.InputError(
      f'The saved weights have the shapes {saved}, but the network has {ours}. '
      'Pass a network like the one that was fitted.'
    )
  model.network.set_weights(weights)
