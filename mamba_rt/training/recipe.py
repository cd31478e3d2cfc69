"""Turns settings into what a run starts from: a checked config, a tokenizer, first weights and data."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mamba_rt import checkpoint
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, Tokenizer, open_tokenizer
from mamba_rt.data import batches, sources
from mamba_rt.data.arrays import Examples
from mamba_rt.data.batches import DataBatch, Split
from mamba_rt.data.corpus import Corpus, is_binary
from mamba_rt.nn.parameters import Parameters
from mamba_rt.training.config import Name, RunConfig, TrainConfig, dotted, plain
from mamba_rt.training.config_file import Settings, merged
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError


@dataclass(frozen=True)
class Data:
    train: Split | Examples
    val: Split | Examples | None

    @property
    def digest(self) -> str:
        return "".join(split.corpus.digest[:32] for split in (self.train, self.val) if split)

    def validation(self, train: TrainConfig) -> Iterator[DataBatch]:
        assert self.val
        sizes = (train.batch_size, train.seq_len), train.eval_tokens
        return self.val.validation(*sizes) if isinstance(self.val, Examples) else batches.validation(self.val, *sizes)


class Recipe:
    """The model comes from `init` if there is one, and its vocabulary otherwise from the tokenizer unless given."""

    source: Any = Checkpoint  # opens what `save_model` writes

    def __init__(self, settings: Settings) -> None:
        given = settings.get("model") or {}
        source = schema.convert(Name | None, settings.get("init"), "init")
        self.init = self.source(source) if source else None
        if self.init and isinstance(given, dict):
            sizes = {"d_model": self.init.config.d_model, "n_layer": self.init.config.n_layer}
            settings = settings | {"model": merged(sizes if "d_model" in given else plain(self.init.config), given)}
        self.config = schema.build(RunConfig, settings)
        self.overruled: list[str] = []  # keys of `model` where `init` says otherwise
        model = self.config.model
        if self.init:
            asked, model = dotted(plain(model)), dataclasses.replace(self.init.config, dropout=model.dropout)
            actual = dotted(plain(model))
            self.overruled = [f"model.{key}" for key in dotted(given) if asked.get(key) != actual.get(key)]
        elif "vocab_size" not in given and self.config.tokenizer:
            model = dataclasses.replace(model, vocab_size=self._named_tokenizer.vocab_size)
        self.config = dataclasses.replace(self.config, model=model)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None for files of token ids that nothing explains."""
        if self.config.tokenizer:
            return self._named_tokenizer
        if self.init and (own := self.init.tokenizer()):
            return own
        files = sources.find(self.config.data.path + self.config.data.val_path)
        return None if all(map(is_binary, files)) else ByteTokenizer()

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """What ends generation: the token that ends a document in training, or else what `init` declares."""
        if self.tokenizer and self.tokenizer.end_of_text is not None:
            return (self.tokenizer.end_of_text,)
        return self.init.stop_ids if self.init and not self.config.tokenizer else ()

    @functools.cached_property
    def _named_tokenizer(self) -> Tokenizer:
        return open_tokenizer(str(self.config.tokenizer))

    def check_paths(self) -> None:
        if not self.config.data.path:
            raise MambaError("missing key 'data.path': say what to train on, such as data.path=book.txt")
        for path in sources.find(self.config.data.path + self.config.data.val_path):
            if path.suffix.lower() in (".npy", ".npz"):
                raise MambaError(f"{str(path)!r} holds arrays, not text: set 'head.task' to train on them")

    def open_data(self) -> Data:
        """Tokenises whatever is not in the cache yet."""
        paths, train, vocabulary = self.config.data, self.config.train, self.config.model.vocab_size
        corpus = Corpus(paths.path, self.tokenizer, vocabulary)
        held = 0 if paths.val_path or not paths.val_fraction else max(2, round(corpus.length * paths.val_fraction))
        if corpus.length - held <= train.seq_len:
            left = f"{max(0, corpus.length - held)} of its {corpus.length} tokens are for training"
            raise MambaError(f"{corpus.name} is too short: {left}, and 'train.seq_len' needs {train.seq_len + 1}")
        val = Split(corpus, corpus.length - held, held) if held else None
        if paths.val_path:
            apart = Corpus(paths.val_path, self.tokenizer, vocabulary)
            val = Split(apart, 0, apart.length)
        data = Data(Split(corpus, 0, corpus.length - held), val)
        if val and not any(batch.scored for batch in data.validation(train)):
            raise MambaError(f"{val.corpus.name} is too short: it leaves nothing to predict in validation")
        return data

    def start(self, parameters: Parameters) -> None:
        """Gives the parameters their first values."""
        if self.init:
            self.init.load_into(parameters)
        parameters.initialize(self.config.seed, adapters_only=bool(self.init))

    def save_model(self, folder: Path, parameters: Parameters) -> None:
        checkpoint.save(folder, self.config.model, parameters, self.tokenizer, stop_ids=self.stop_ids)
