"""Opens a model folder."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mamba_rt.backends.interface.quantized import Layout
from mamba_rt.checkpoint import configs, families, quantized, tensor_names, tokenizer_files, weights
from mamba_rt.checkpoint.adapter import CONFIG as ADAPTER_CONFIG
from mamba_rt.checkpoint.adapter import Adapter, base_of
from mamba_rt.checkpoint.backbone import BACKBONE
from mamba_rt.checkpoint.families.family import TransformersFamily
from mamba_rt.checkpoint.hub import open_folder
from mamba_rt.checkpoint.keys import Keys, section_of, translate
from mamba_rt.checkpoint.tensors import Tensors
from mamba_rt.checkpoint.tokenizer import Tokenizer, open_tokenizer, tokenizer_in
from mamba_rt.checkpoint.weights import EMBEDDING
from mamba_rt.checkpoint.writer import GENERATION_CONFIG, TRANSFORMERS_CONFIG, Inherited
from mamba_rt.nn import quantization
from mamba_rt.nn.config import Mamba3Config
from mamba_rt.nn.parameters import Parameters, Shape
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, path_text, read_json

# The official checkpoints ship no tokenizer, but the size of the vocabulary tells which one they were trained with.
OFFICIAL_TOKENIZERS = dict.fromkeys((50277, 50280, 50288), "EleutherAI/gpt-neox-20b")
OFFICIAL_TOKENIZERS[128256] = "meta-llama/Llama-3.1-8B"
MAX_ADAPTERS = 8  # in a chain where each names the next as its base


class Checkpoint:
    """A folder or a Hugging Face name. `a_activation` overrides that of Mamba-3, which official files do not record.

    An adapter in the folder applies to the weights beside it, or else to the base that it names. `adapter` goes on top.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        a_activation: str | None = None,
        allow_quantized: bool = False,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        given = {} if a_activation is None else {"a_activation": a_activation}
        overrides = translate(given, {"a_activation": "A_activation"}, Mamba3Config)
        self._source, self._folder = path_text(source, "folder"), open_folder(source)
        local = os.path.expanduser(self._source)
        self.name = os.path.abspath(local) if os.path.isdir(local) else self._source  # which opens it from anywhere
        self._adapters = self._find_adapters()
        if adapter is not None:
            self._adapters.append(Adapter(open_folder(name := path_text(adapter, "adapter")), name))
        folders = [*(each.folder for each in reversed(self._adapters)), self._folder]
        self._tokenizer_folder = next((each for each in folders if each("tokenizer.json")), self._folder)

        config_path = self._first_of("config.json", "params.json")
        keys = read_json(config_path)
        self._scheme = self._read_scheme(keys, config_path)
        if self._scheme and not allow_quantized:
            raise MambaError(
                f"{self._source!r} is quantised, so it only generates and scores: use the original weights"
            )
        keys.pop(quantized.KEY, None)
        with blame(config_path):
            config, self._family = configs.read(keys), families.family_of(keys)
        self._base_config = dataclasses.replace(config, mamba3=dataclasses.replace(config.mamba3, **overrides))
        self.stop_ids = _stop_ids(*(each(GENERATION_CONFIG) for each in folders), config_path)
        self.dialect = "transformers" if isinstance(self._family, TransformersFamily) else "mamba-ssm"
        transformers_keys = keys if self.dialect == "transformers" else self._optional_json(TRANSFORMERS_CONFIG)
        self.inherited = Inherited(transformers_keys, self._optional_json(GENERATION_CONFIG))

        self._entry = self._first_of(*weights.ENTRY_FILES)
        self._files = weights.files_of(self._folder, self._entry)
        tensors, width = self._tensors(), config.d_model
        self.config, self._spellings = tensors.config, tensors.spellings()
        # The model's size is confirmed before anyone allocates it.
        tensors.check(EMBEDDING, (self.config.padded_vocab_size, width))
        if config.is_dragon:
            tensors.check("backbone.mixer.decoder.weight", (width, config.dragon.expand * width))
        else:
            tensors.check(f"backbone.layers.{config.n_layer - 1}.norm.weight", (width,))
        for name in tokenizer_files.NAMES:
            self._tokenizer_folder(name)  # fetched now, so that saving needs no network

    def as_stored(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Arrays that go by our parameters, such as gradients, under the names and shapes of the files' tensors."""
        stored = {}
        for name, values in arrays.items():
            spans = tensor_names.spans_of(name, values.shape, self.config, self._family.tensors)
            for theirs, part in tensor_names.split(values, spans):
                stored[self._spellings[weights.key_of(theirs)]] = part
        return stored

    def layouts(self, shapes: Mapping[str, Shape], quantize: str | None) -> dict[str, Layout]:
        """Of the projections to hold quantised: those that are stored so, or else all if asked to."""
        if (quantize or self._scheme) and (self.config.is_dragon or self.config.ternary):
            cause = "'dragon' layers" if self.config.is_dragon else "'ternary' weights"
            raise MambaError(f"{self._source!r} has {cause}, which cannot be quantised")
        if not self._scheme:
            return quantization.layouts_for(shapes, quantize) if quantize else {}
        if quantize not in (None, self._scheme.format):
            raise MambaError(f"{self._source!r} is already quantised as {self._scheme.format}, not {quantize}")
        layouts = self._tensors().packed_layouts(shapes)
        if not layouts:
            raise MambaError(f"{self._entry}: the folder's settings say that it is quantised, but no projection is")
        return layouts

    def adapter_ranks(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """Of those among these quantised projections that have an adapter, which cannot be merged into them."""
        if not self._adapters:
            return {}
        tensors = self._tensors()
        return {name: rank for name, shape in shapes.items() if (rank := tensors.adapter_rank(name, shape))}

    def load_into(self, parameters: Parameters) -> None:
        self._tensors().load_into(parameters)

    def file(self, name: str) -> Path | None:
        return self._folder(name)

    def own_tokenizer(self) -> Tokenizer | None:
        """The one among the checkpoint's files. This needs no network."""
        return self._own_tokenizer

    @functools.cached_property
    def _own_tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self._tokenizer_folder)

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

    def _find_adapters(self) -> list[Adapter]:
        """Moves on from a folder that has only an adapter to its base, which may have one too."""
        found: list[Adapter] = []
        while path := self._folder(ADAPTER_CONFIG):
            found.insert(0, Adapter(self._folder, self._source))
            if any(map(self._folder, weights.ENTRY_FILES)):
                break
            if len(found) > MAX_ADAPTERS:
                raise MambaError(f"{path}: its chain of base models never comes to one with weights")
            self._source = base_of(path)
            try:
                self._folder = open_folder(self._source)
            except MambaError as error:
                raise MambaError(f"{path} names its base, but {error}; open a base and pass the adapter") from None
        return found

    def _first_of(self, *names: str) -> Path:
        for name in names:
            if path := self._folder(name):
                return path
        if Path(self._source, BACKBONE).is_file():
            raise MambaError(f"{self._source!r} reads numbers and not text: it is for 'head.task' and Backbone.load")
        raise MambaError(f"{self._source!r} has no {' or '.join(names)}")

    def _optional_json(self, name: str) -> Keys:
        return read_json(path) if (path := self._folder(name)) else {}

    def _read_scheme(self, keys: Keys, config_path: Path) -> quantized.Scheme | None:
        for key in ("quantization", "compression_config"):  # of MLX, and of older compressed-tensors
            if keys.get(key):
                raise MambaError(f"{config_path}: {key!r} is a quantisation scheme that is not supported")
        if keys.get(quantized.KEY) is not None:
            with blame(config_path):
                return quantized.read_scheme(section_of(keys, quantized.KEY))
        for name, method in quantized.SIDE_FILES.items():
            if path := self._folder(name):
                side_keys = read_json(path)
                with blame(path):
                    return quantized.read_scheme({"quant_method": method} | side_keys)
        return None

    def _tensors(self) -> Tensors:
        return Tensors(self._entry, self._files, self._base_config, self._family.tensors, self._scheme, self._adapters)


def _stop_ids(*paths: Path | None) -> tuple[int, ...]:
    """From the first file that declares any."""
    for path in filter(None, paths):
        if (declared := read_json(path).get("eos_token_id")) is not None:
            with blame(path):
                return schema.convert(tuple[schema.Natural, ...], declared, "eos_token_id")
    return ()
