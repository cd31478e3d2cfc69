"""Opens a model folder."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mamba_rt.backends.interface.quantized import Layout
from mamba_rt.checkpoint import configs, quantized, safetensors_file, weights
from mamba_rt.checkpoint.hub import open_folder
from mamba_rt.checkpoint.keys import Keys, section_of, translate
from mamba_rt.checkpoint.quantized import Packed
from mamba_rt.checkpoint.tokenizer import Tokenizer, open_tokenizer, tokenizer_in
from mamba_rt.checkpoint.weights import EMBEDDING, HEAD, Stored
from mamba_rt.nn import quantization
from mamba_rt.nn.config import Mamba3Config
from mamba_rt.nn.parameters import Parameters, Shape
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, path_text, read_json

# The official checkpoints ship no tokenizer, but the size of the vocabulary tells which one they were trained with.
OFFICIAL_TOKENIZERS = dict.fromkeys((50277, 50280, 50288), "EleutherAI/gpt-neox-20b")
OFFICIAL_TOKENIZERS[128256] = "meta-llama/Llama-3.1-8B"


class Checkpoint:
    """A folder or a Hugging Face name. `a_activation` overrides that of Mamba-3, which official files do not record."""

    def __init__(
        self, source: str | os.PathLike[str], a_activation: str | None = None, allow_quantized: bool = False
    ) -> None:
        given = {} if a_activation is None else {"a_activation": a_activation}
        overrides = translate(given, {"a_activation": "A_activation"}, Mamba3Config)
        self._source, self._folder = path_text(source, "folder"), open_folder(source)
        config_path = self._first_of("config.json", "params.json")
        keys = read_json(config_path)
        self._scheme = self._read_scheme(keys, config_path)
        if self._scheme and not allow_quantized:
            raise MambaError(
                f"{self._source!r} is quantised, so it only generates and scores: use the original weights"
            )
        with blame(config_path):
            config = configs.read({key: value for key, value in keys.items() if key != quantized.KEY})
        self.config = dataclasses.replace(config, mamba3=dataclasses.replace(config.mamba3, **overrides))
        self.stop_ids = _stop_ids(self._folder("generation_config.json"), config_path)

        self._entry = self._first_of(*weights.ENTRY_FILES)
        self._files = weights.files_of(self._folder, self._entry)
        tensors, width = self._tensors(), self.config.d_model
        self._names = {name: stored.name for name, stored in tensors.items()}
        # The model's size is confirmed before anyone allocates it.
        self._check(tensors, EMBEDDING, (self.config.padded_vocab_size, width))
        if config.is_dragon:
            self._check(tensors, "backbone.mixer.decoder.weight", (width, config.dragon.expand * width))
        else:
            self._check(tensors, f"backbone.layers.{config.n_layer - 1}.norm.weight", (width,))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            self._folder(name)  # fetched now, so that saving needs no network

    def stored_name(self, name: str) -> str:
        """How the files spell one of our parameters' names."""
        return self._names.get(name, name)

    def layouts(self, shapes: Mapping[str, Shape], quantize: str | None) -> dict[str, Layout]:
        """Of the projections to hold quantised: those that are stored so, or else all if asked to."""
        if (quantize or self._scheme) and (self.config.is_dragon or self.config.ternary):
            cause = "'dragon' layers" if self.config.is_dragon else "'ternary' weights"
            raise MambaError(f"{self._source!r} has {cause}, which cannot be quantised")
        if not self._scheme:
            return quantization.layouts_for(shapes, quantize) if quantize else {}
        if quantize not in (None, self._scheme.format):
            raise MambaError(f"{self._source!r} is already quantised as {self._scheme.format}, not {quantize}")
        layouts = {
            name: stored.values.layout
            for name, stored in self._tensors().items()
            if name in shapes and isinstance(stored.values, Packed)
        }
        if not layouts:
            raise MambaError(f"{self._entry}: the folder's settings say that it is quantised, but no projection is")
        return layouts

    def load_into(self, parameters: Parameters) -> None:
        """One tensor at a time, and none unless all of them fit."""
        tensors, shapes, layouts = self._tensors(), parameters.shapes, parameters.layouts
        for name, shape in shapes.items():
            self._check(tensors, name, shape)
        for name, stored in tensors.items():
            if name == HEAD and self.config.tie_embeddings:
                if not _same(_plain(stored.values), _plain(tensors[EMBEDDING].values)):
                    raise stored.refusal("differs from the embedding, to which the config ties it")
            elif name not in shapes and not _idle_bias(tensors, name):
                raise stored.refusal("has no place in the model that the config describes")
        for name in shapes:
            values = tensors[name].values
            parameters.write(name, _quantized(values, layouts[name]) if name in layouts else _plain(values))

    def own_tokenizer(self) -> Tokenizer | None:
        """The one among the checkpoint's files. This needs no network."""
        return tokenizer_in(self._folder)

    def tokenizer(self) -> Tokenizer | None:
        """The checkpoint's own, or the one that official checkpoints with its vocabulary were trained with."""
        own, official = self.own_tokenizer(), OFFICIAL_TOKENIZERS.get(self.config.vocab_size)
        if own or not official:
            return own
        try:
            return open_tokenizer(official)
        except MambaError as error:
            advice = "pass a tokenizer.json as the tokenizer (--tokenizer)"
            raise MambaError(f"{self._source!r} has no tokenizer and its default failed; {advice}: {error}") from None

    def _first_of(self, *names: str) -> Path:
        for name in names:
            if path := self._folder(name):
                return path
        raise MambaError(f"{self._source!r} has no {' or '.join(names)}")

    def _read_scheme(self, keys: Keys, config_path: Path) -> quantized.Scheme | None:
        if keys.get(quantized.KEY) is not None:
            with blame(config_path):
                return quantized.read_scheme(section_of(keys, quantized.KEY))
        for name, method in quantized.SIDE_FILES.items():
            if path := self._folder(name):
                side_keys = read_json(path)
                with blame(path):
                    return quantized.read_scheme({"quant_method": method} | side_keys)
        return None

    def _tensors(self) -> dict[str, Stored]:
        tensors = weights.map_tensors(self._files)
        if self._scheme:
            quantized.join(tensors, self._scheme)
        if self.config.tie_embeddings and HEAD in tensors:
            tensors.setdefault(EMBEDDING, tensors[HEAD])  # a file may keep either of a tied pair
        return tensors

    def _check(self, tensors: dict[str, Stored], name: str, shape: Shape) -> None:
        if name not in tensors:
            plural = " (or 'backbone.embeddings.weight')" if name == EMBEDDING else ""
            raise MambaError(f"{self._entry}: tensor {name!r}{plural} is missing")
        if tensors[name].values.shape != shape:
            raise tensors[name].refusal(f"has the shape {tensors[name].values.shape}, but the config gives {shape}")
        if not isinstance(values := tensors[name].values, Packed) and values.dtype.kind in "iu":
            raise tensors[name].refusal(f"is {safetensors_file.CODES[values.dtype]!r}, not a floating-point type")


def _plain(values: Any) -> np.ndarray:
    return values.read().expanded() if isinstance(values, Packed) else values


def _quantized(values: Any, layout: Layout) -> Any:
    return values.read() if isinstance(values, Packed) else quantization.quantize(values, layout)


def _idle_bias(tensors: dict[str, Stored], name: str) -> bool:
    """Some GPTQ tools give every layer a bias, of zeros if it had none."""
    weight = tensors.get(name.removesuffix(".bias") + ".weight")
    return bool(weight and isinstance(weight.values, Packed) and not tensors[name].values.any())


def _stop_ids(*paths: Path | None) -> tuple[int, ...]:
    """From the first file that declares any."""
    for path in filter(None, paths):
        if (declared := read_json(path).get("eos_token_id")) is not None:
            with blame(path):
                return schema.convert(tuple[schema.Natural, ...], declared, "eos_token_id")
    return ()


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    blocks = (slice(first, first + 1024) for first in range(0, len(b), 1024))  # to bound host memory
    return a.shape == b.shape and all(np.array_equal(a[rows], b[rows], equal_nan=True) for rows in blocks)
