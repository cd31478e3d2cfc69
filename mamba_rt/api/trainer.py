"""Training from Python: the caller owns the loop and chooses a weight for each token. See docs/post-training.md."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mamba_rt import checkpoint
from mamba_rt.api import arguments
from mamba_rt.api.model import Model, Sequences
from mamba_rt.api.turns import in_turn
from mamba_rt.backends import open_backend
from mamba_rt.backends.interface.core import Status
from mamba_rt.checkpoint.tokenizer import open_tokenizer
from mamba_rt.checkpoint.writer import TRAINER_SETTINGS
from mamba_rt.engine.output import NOT_FINITE
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.optim.config import SCHEDULE_KEYS, OptimConfig
from mamba_rt.optim.optimizer import Optimizer
from mamba_rt.training import archive
from mamba_rt.training.config import plain
from mamba_rt.training.sequences import SequencePasses
from mamba_rt.training.step import layouts_of
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, read_json, write_json

VERSION = 1


@dataclass(frozen=True)
class Settings:
    """What a saved folder remembers."""

    steps: schema.Natural = 0
    optim: OptimConfig = OptimConfig()  # noqa: RUF009
    finetune: FinetuneConfig = EVERYTHING
    recompute: Recompute = "none"
    batch_tokens: schema.Count | None = None
    base: checkpoint.Base = checkpoint.Base()  # noqa: RUF009


class TrainerStats(NamedTuple):
    gradient_norm: float  # of the last update, before clipping
    skipped: int  # updates that changed nothing, as their gradient was not finite


class Trainer:
    """A model that learns, with its optimizer. `model` runs on the same weights, and threads take turns on both."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | Mapping[str, Any],
        device: str = "auto",
        dtype: str = "auto",
        *,
        optim: Mapping[str, Any] | None = None,
        finetune: Mapping[str, Any] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        recompute: str | None = None,
        batch_tokens: int | None = None,
        seed: int = 0,
        bos: bool = True,
    ) -> None:
        """In place of a folder, the keys of a config's `model` give a new model, with first weights from `seed`."""
        given = {"optim": optim, "finetune": finetune, "recompute": recompute, "batch_tokens": batch_tokens}
        seed, bos = schema.convert(schema.Seed, seed, "seed"), schema.convert(bool, bos, "bos")
        chosen = None if tokenizer is None else open_tokenizer(tokenizer)
        if isinstance(folder, Mapping):
            vocabulary = {"vocab_size": chosen.vocab_size} if chosen else {}
            source, saved, config = None, None, schema.build(ModelConfig, {**vocabulary, **folder}, "model")
        else:
            source = checkpoint.Checkpoint(folder, allow_quantized=True)
            saved, config = source.file(TRAINER_SETTINGS), source.config
            given["base"] = None if saved else {"name": source.name, "dialect": source.dialect}
        self._settings = settings = _settings(given, saved)

        ops = open_backend(device, dtype)
        network = LanguageModel(ops, config, True, settings.finetune, layouts_of(source, settings.finetune))
        self._parameters, self._optimizer = network.parameters, Optimizer(network.parameters, settings.optim)
        self._passes = SequencePasses(network, self._optimizer.loss_scale, settings.recompute, settings.batch_tokens)
        ops.reserve("use LoRA, perhaps over quantised weights, or a smaller model")
        self._parameters.initialize(seed, adapters_only=source is not None)
        self.model = Model(network, chosen, source, bos)
        self._lock, self._steps, self._has_gradient = self.model._lock, settings.steps, False
        if saved:
            self._restore(saved.parent)
        else:
            self._optimizer.reset()

    @property
    def steps(self) -> int:
        """The calls of `update` so far, with those before the folder was saved."""
        return self._steps

    @property
    @in_turn
    def stats(self) -> TrainerStats:
        """Waits for the last update."""
        status = Status(*self._optimizer.ops.read(self._optimizer.status).tolist())
        return TrainerStats(status.gradient_norm, int(status.skipped))

    @in_turn
    def logprobs(self, sequences: Sequences, *, adapters: bool = True) -> list[np.ndarray]:
        """What `model.score` gives. Without `adapters`, LoRA is left out, which gives the reference model's."""
        if not schema.convert(bool, adapters, "adapters") and not self._parameters.adapters:
            raise MambaError("there are no adapters to leave out: set 'finetune.lora_rank', or load a reference model")
        logprobs = self._passes.logprobs(self._ids(sequences), adapters)
        if not all(np.isfinite(each).all() for each in logprobs):
            raise MambaError(NOT_FINITE)
        return logprobs

    @in_turn
    def backward(self, sequences: Sequences, weights: Sequence[ArrayLike] | np.ndarray) -> None:
        """Adds the gradient of -sum(weight * logprob). A sequence has one weight for each logprob, or one for all."""
        ids = self._ids(sequences)
        if not isinstance(weights, list | tuple | np.ndarray) or not np.iterable(weights) or len(weights) != len(ids):
            raise MambaError(f"'weights' must be a list with an entry for each of the {len(ids)} sequences")
        checked = [
            self._floats(own, f"the weights of sequence {index}", (len(each) - 1,), ())
            for index, (each, own) in enumerate(zip(ids, weights, strict=True))
        ]
        self._passes.backward(ids, checked)
        self._has_gradient = True

    @in_turn
    def update(self, lr: float | None = None) -> None:
        """Clips, applies and clears the gradient. Without `lr`, the rate is that of `optim`."""
        rate = self._settings.optim.lr if lr is None else schema.convert(schema.NotNegative, lr, "lr")
        if not self._has_gradient:
            raise MambaError("there is no gradient to apply: call backward before update")
        self.model._inference.weights_changed()
        self._optimizer.step(rate)
        self._steps, self._has_gradient = self._steps + 1, False

    @in_turn
    def weights(self) -> dict[str, np.ndarray]:
        """Copies of the parameters that learn, by the names that `finetune` uses."""
        return {name: self._parameters.read(name, merged=False) for name in self._parameters.learned}

    @in_turn
    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces any of those that `weights` gives. Writes nothing unless all fit."""
        learned = self._parameters.learned
        if not isinstance(weights, Mapping):
            raise MambaError("'weights' must be a mapping of names to arrays")
        for name in weights:
            if name not in learned:
                raise MambaError(f"{name!r} is no parameter that learns; names are like {list(learned)[-1]!r}")
        checked = {name: self._floats(values, repr(name), learned[name].shape) for name, values in weights.items()}
        self.model._inference.weights_changed()
        for name, values in checked.items():
            self._parameters.write(name, values)

    @in_turn
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `load` opens, and from which a Trainer goes on as this one would."""
        if self._has_gradient:
            raise MambaError("the gradient so far would be lost: call update before save")

        def add_own_files(staging: Path) -> None:
            archive.Archive(self._optimizer).write(staging)
            settings = plain(self._settings) | {"steps": self._steps}
            write_json(staging / TRAINER_SETTINGS, {"format_version": VERSION, **settings})

        model, source = self.model, self.model._source
        config, tokenizer = model._network.config, model._own_tokenizer()
        dialect = source.dialect if source and not self._parameters.layouts else "mamba-ssm"
        stop_ids, inherited = (source.stop_ids, source.inherited) if source else ((), None)
        checkpoint.save(folder, config, self._parameters, tokenizer, dialect, stop_ids, inherited, add_own_files)

    @in_turn
    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes only what learns, in PEFT's format."""
        if not self._parameters.adapters:
            raise MambaError("there is no adapter to save: set 'finetune.lora_rank', or call save")
        model, base = self.model, self._settings.base
        inherited = model._source.inherited if model._source else None
        own_tokens = (model._tokenizer, model.stop_ids) if model._tokenizer else (None, [])
        checkpoint.save_adapter(folder, model._network.config, self._parameters, base, inherited, *own_tokens)

    def _restore(self, folder: Path) -> None:
        try:
            archive.Archive(self._optimizer).restore(folder)
        except archive.DAMAGE as error:
            advice = f"delete {TRAINER_SETTINGS} to start from its weights with a new optimizer"
            raise MambaError(f"{str(folder / archive.NAME)!r} is damaged ({error}): {advice}") from None

    def _ids(self, sequences: Sequences) -> list[np.ndarray]:
        listed = arguments.listed(sequences, "sequences")
        return [self.model._inference.ids(each, f"sequence {index}", opens=True) for index, each in enumerate(listed)]

    def _floats(self, values: Any, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(values, self._parameters.ops.wide)
        except (TypeError, ValueError):
            raise MambaError(f"{name} must be numbers") from None
        if array.shape not in shapes:
            raise MambaError(f"{name} must have the shape {shapes[0]}, not {array.shape}")
        if not np.isfinite(array).all():
            raise MambaError(f"{name} must be finite")
        return array


def _settings(given: Mapping[str, Any], saved: Path | None) -> Settings:
    """What the caller gives goes over what the folder remembers."""
    given = {key: value for key, value in given.items() if value is not None}
    asked = schema.build(Settings, given)
    for key in SCHEDULE_KEYS:
        if key in given.get("optim", ()):
            raise MambaError(f"'optim.{key}' belongs to the schedule of train.py: pass each step's rate to update")
    if not saved:
        return asked
    keys = read_json(saved)
    with blame(saved):
        if (version := schema.convert(int, keys.pop("format_version", None), "format_version")) > VERSION:
            raise MambaError(f"format_version {version} needs a newer mamba-rt")
        before = schema.build(Settings, keys)
    if "finetune" in given and asked.finetune != before.finetune:
        advice = "leave it out, or start from a folder that trainer.model.save wrote"
        raise MambaError(f"'finetune' differs from that of {str(saved)!r}: {advice}")
    return schema.build(Settings, {**keys, **given, "optim": {**plain(before.optim), **given.get("optim", {})}})
