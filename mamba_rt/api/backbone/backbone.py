"""The public face of a backbone."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mamba_rt.api.backbone import arrays
from mamba_rt.api.backbone.passes import ArrayPasses
from mamba_rt.api.backbone.state import BackboneState, StateRules, next_positions
from mamba_rt.api.backbone.stepper import Stepper
from mamba_rt.api.turns import in_turn
from mamba_rt.backends import open_backend
from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.core import Status
from mamba_rt.checkpoint import backbone
from mamba_rt.checkpoint.backbone import Settings
from mamba_rt.nn.float_model import FloatModel
from mamba_rt.optim.config import SCHEDULE_KEYS
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, path_text

if TYPE_CHECKING:
    from mamba_rt.api.backbone.tables import Prediction

KEPT_SHAPES, KEPT_LEARNING_SHAPES = 4, 2  # the second kind holds on to its activations
MOMENTS = "optimizer.mean.", "optimizer.square."


class Backbone:
    """Mamba layers from (sequences, length, inputs) to (sequences, length, outputs). Threads take turns on it."""

    def __init__(
        self,
        model: Mapping[str, Any],
        *,
        inputs: int | None = None,
        outputs: int | None = None,
        capacity: int | None = None,
        optim: Mapping[str, Any] | None = None,
        seed: int = 0,
        device: str = "auto",
        dtype: str = "auto",
    ) -> None:
        """`model` and `optim` hold the keys of a config's sections of those names."""
        given = {"inputs": inputs, "outputs": outputs, "capacity": capacity, "optim": optim, "seed": seed}
        settings = schema.build(Settings, {"model": model, **given})
        if scheduled := [key for key in SCHEDULE_KEYS if key in (optim or ())]:
            raise MambaError(f"a backbone has no schedule, so no 'optim.{scheduled[0]}': give each update its 'lr'")
        self._build(open_backend(device, dtype), settings)
        self._parameters.initialize(settings.seed)

    def _build(self, ops: Backend, settings: Settings) -> None:
        self._ops, self._settings, self._lock = ops, settings, threading.RLock()
        self._network = FloatModel(ops, settings.model, settings.inputs, settings.outputs)
        self._rules = StateRules(self._network, settings.capacity)
        self._make_passes = functools.partial(ArrayPasses, self._network, self._rules)
        self._parameters = self._network.parameters
        self._optimizer = Optimizer(self._parameters, settings.optim)
        ops.reserve("use a smaller model")
        self._optimizer.reset()
        self._inference = functools.lru_cache(KEPT_SHAPES)(functools.partial(self._make_passes, learning=False))
        self._idle: Callable[..., list[ArrayPasses]] = functools.lru_cache(KEPT_LEARNING_SHAPES)(lambda *_: [])
        self._steppers: weakref.WeakSet[Stepper] = weakref.WeakSet()
        self._edition = 0  # of the weights
        self._learning_passes = 0  # so far; each has dropout masks of its own

    @property
    def state_size(self) -> int:
        """The width of a state's values, or 0 if this backbone carries none."""
        return self._rules.size

    @in_turn
    def forward(
        self, x: Any, state: BackboneState | None = None, resets: ArrayLike | None = None
    ) -> tuple[Any, BackboneState | None]:
        """The outputs and the state after them. A token where `resets` holds sees nothing before it."""
        x, initial, positions, lengths = self._checked(x, state, resets)
        y, final = self._inference(positions.shape, state is not None).forward(x, initial, positions)
        return y, None if final is None else BackboneState(final, lengths)

    def predict(
        self, table: Any, *, time_format: str | None = None, decimal: str | None = None
    ) -> dict[str, np.ndarray]:
        """For a model that was trained on a table: the predictions for a file or a data frame, as named columns."""
        return self._predict(table, time_format, decimal).columns

    def _predict(self, table: Any, time_format: str | None, decimal: str | None) -> "Prediction":
        if not self._settings.table:
            raise MambaError("this backbone was not trained on a table: pass arrays to forward")
        from mamba_rt.api.backbone import tables  # needs pyarrow, which is optional

        time_format = schema.convert(str | None, time_format, "time_format")
        decimal = schema.convert(Literal["point", "comma"] | None, decimal, "decimal")
        return tables.predict(self.forward, self._settings.table, table, time_format, decimal)

    @in_turn
    def vjp(
        self, x: Any, state: BackboneState | None = None, resets: ArrayLike | None = None
    ) -> tuple[Any, BackboneState | None, Callable[..., tuple[Any, Any]]]:
        """`forward` with dropout, and a function `backward(dy, d_state=None) -> (dx, d_state)`, to be called once."""
        ops, network, edition = self._ops, self._network, self._edition
        if ops.dtype == np.float16:
            raise MambaError("a backbone cannot learn in f16, where the caller's gradients would underflow: use bf16")
        x, initial, positions, lengths = self._checked(x, state, resets)
        shape, continues = positions.shape, state is not None
        idle = self._idle(shape, continues)
        held = [idle.pop() if idle else self._make_passes(shape, continues, learning=True)]
        seed = int(np.random.default_rng([self._settings.seed, self._learning_passes]).integers(1 << 63))
        y, final = held[0].forward(x, initial, positions, seed)
        self._learning_passes += 1

        def backward(dy: Any, d_state: Any = None) -> tuple[Any, Any]:
            """Adds to the weights' gradients. Takes the final state's gradient, and gives the initial state's."""
            with self._lock:
                if not held:
                    raise MambaError("this backward pass has already run: call vjp again")
                if edition != self._edition:
                    raise MambaError("the weights have changed since this forward pass: call vjp again")
                dy = arrays.floats(ops, dy, "dy", (*shape, network.outputs))
                if d_state is not None:
                    self._rules.require_state()
                    d_state = arrays.floats(ops, d_state, "d_state", (shape[0], self._rules.size))
                gradients = held[0].backward(dy, d_state)
                self._idle(shape, continues).append(held.pop())
            return gradients

        return y, None if final is None else BackboneState(final, lengths), backward

    @in_turn
    def update(self, lr: float | None = None) -> float:
        """An AdamW step, which clears the gradients. Returns their norm; if that is not finite, no weight changed."""
        rate = self._settings.optim.lr if lr is None else schema.convert(schema.NotNegative, lr, "lr")
        self._before_new_weights()
        self._optimizer.step(rate)
        return float(Status(*self._ops.read(self._optimizer.status)).gradient_norm)

    @in_turn
    def stepper(self, sequences: int = 1) -> Stepper:
        """Runs so many sequences one token at a time, always with this backbone's latest weights."""
        made = Stepper(self._network, self._rules, schema.convert(schema.Count, sequences, "sequences"), self._lock)
        self._steppers.add(made)
        return made

    @in_turn
    def read_weights(self) -> dict[str, np.ndarray]:
        return {name: self._parameters.read(name) for name in self._parameters.entries}

    @in_turn
    def write_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces those that are named: all of them or, after an error, none."""
        if not isinstance(weights, Mapping):
            raise MambaError(f"'weights' must map names to arrays, and not be a {type(weights).__name__}")
        shapes, checked = self._parameters.shapes, {}
        for name, given in weights.items():
            if name not in shapes:
                raise MambaError(f"this backbone has no weight {name!r}")
            checked[name] = values = arrays.on_host(given, name)
            if values.shape != shapes[name]:
                raise MambaError(f"{name!r} must have the shape {shapes[name]}, not {values.shape}")
            if not np.isfinite(values).all():
                raise MambaError(f"{name!r} holds values that are not finite")
        self._before_new_weights()
        for name, values in checked.items():
            self._parameters.write(name, values.astype(self._ops.wide, copy=False))

    @in_turn
    def take_gradients(self) -> dict[str, np.ndarray]:
        """The weights' gradients, summed over the backward passes since they were last cleared. Clears them."""
        return self._parameters.take_gradients()

    @in_turn
    def save(self, path: str | os.PathLike[str]) -> None:
        """The settings, the weights and the optimizer. Replaces the file in one step, or leaves it as it was."""
        updates = Status(*self._ops.read(self._optimizer.status)).updates
        tensors = self.read_weights() | {"counts": np.array([updates, self._learning_passes], np.float64)}
        with blame(path := Path(path_text(path, "path")).expanduser()):
            backbone.write(path, self._settings, tensors | self._by_name(self._ops.read(self._optimizer.moments)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "auto", dtype: str = "auto") -> "Backbone":
        """Opens a saved backbone, or the folder of a run with a `head`."""
        ops, made = open_backend(device, dtype), cls.__new__(cls)
        with blame(path := backbone.file_of(path)):
            settings, tensors = backbone.read(path)
            made._build(ops, settings)
            made._restore(tensors)
        return made

    def _restore(self, tensors: dict[str, np.ndarray]) -> None:
        moments, counts = np.zeros(self._optimizer.moments.shape, self._ops.wide), np.zeros(2)
        fresh = not any(name.startswith(MOMENTS) for name in tensors) and not np.any(tensors.get("counts", 1))
        for name, place in (({} if fresh else self._by_name(moments)) | {"counts": counts}).items():
            if name not in tensors or tensors[name].shape != place.shape or not np.isfinite(tensors[name]).all():
                raise MambaError(f"tensor {name!r} is missing or damaged")
            place[...] = tensors.pop(name)
        if missing := [name for name in self._parameters.entries if name not in tensors]:
            raise MambaError(f"tensor {missing[0]!r} is missing")
        self.write_weights(tensors)
        updates, self._learning_passes = (schema.convert(schema.Seed, each, "counts") for each in counts)
        self._ops.write(self._optimizer.moments, moments)
        self._ops.write(self._optimizer.status, np.array(Status(updates, 0, 0, 0, 0)))

    def _by_name(self, moments: np.ndarray) -> dict[str, np.ndarray]:
        """Views of the optimizer's two rows."""
        rows, entries = zip(MOMENTS, moments, strict=True), self._parameters.entries.items()
        return {kind + name: entry.view(row).reshape(entry.shape) for kind, row in rows for name, entry in entries}

    def _before_new_weights(self) -> None:
        self._edition += 1
        for stepper in self._steppers:
            stepper._settle()

    def _checked(self, x: Any, state: BackboneState | None, resets: ArrayLike | None) -> tuple[Any, Any, Any, Any]:
        """The inputs, the initial state's values, each token's position, and the final state's lengths."""
        x = arrays.floats(self._ops, x, "x", ("sequences", "length", self._network.inputs))
        sequences, length = shape = x.shape[:2]
        resets = np.zeros(shape, bool) if resets is None else arrays.flags(resets, "resets", shape)
        initial, before = None, np.zeros(sequences, np.int64)
        if state is not None:
            initial, before = self._rules.unpack(state, sequences)
            self._rules.check_room(np.where(resets[:, 0], 0, before))
        places = np.arange(length)
        starts = np.maximum.accumulate(np.where(resets, places, -next_positions(before)[:, None]), axis=1)
        return x, initial, places - starts, length - np.where(resets.any(axis=1), starts[:, -1], -before)
