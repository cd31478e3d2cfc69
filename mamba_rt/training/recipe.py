"""Turns settings into what a run starts from: a checked config, a tokenizer, first weights and data."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

from mamba_rt import checkpoint
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, Tokenizer, open_tokenizer
from mamba_rt.checkpoint.tokenizer_changes import with_chat_template, with_tokens
from mamba_rt.checkpoint.weights import EMBEDDING, HEAD
from mamba_rt.data.marking import Marker
from mamba_rt.nn.parameters import Parameters
from mamba_rt.training.config import Name, RunConfig, dotted, plain
from mamba_rt.training.config_file import Settings, merged
from mamba_rt.training.text_data import DIGEST_MARK, Data, TextData
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError


class Recipe:
    """With `init`, that checkpoint defines the model. Without, `model.vocab_size` defaults to the tokenizer's."""

    source: Any = staticmethod(functools.partial(Checkpoint, allow_quantized=True))  # opens what `save_model` writes

    def __init__(self, settings: Settings) -> None:
        given = settings.get("model") or {}
        source = schema.convert(Name | None, settings.get("init"), "init")
        self.init = self.source(source) if source else None
        if self.init and isinstance(given, dict):
            sizes = {"d_model": self.init.config.d_model, "n_layer": self.init.config.n_layer}
            settings = settings | {"model": merged(sizes if "d_model" in given else plain(self.init.config), given)}
        if not self.init and not given:
            raise MambaError("missing key 'init' or 'model': name a model to start from, or give a new one's sizes")
        self.config = schema.build(RunConfig, settings)
        self.overruled: list[str] = []  # keys of `model` where `init` says otherwise
        model = self.config.model
        if self.init:
            asked, model = dotted(plain(model)), dataclasses.replace(self.init.config, dropout=model.dropout)
            actual = dotted(plain(model))
            self.overruled = [f"model.{key}" for key in dotted(given) if asked.get(key) != actual.get(key)]
        is_chosen = self.config.tokenizer or self.config.added_tokens
        if self.init and is_chosen and not isinstance(self.tokenizer, ByteTokenizer | None):
            model = dataclasses.replace(model, vocab_size=max(model.vocab_size, self.tokenizer.vocab_size))
        elif not self.init and is_chosen and "vocab_size" not in given and self.tokenizer:
            model = dataclasses.replace(model, vocab_size=self.tokenizer.vocab_size)
        self.config = dataclasses.replace(self.config, model=model)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if the data is all token ids, and neither `tokenizer` nor `init` names what made them."""
        config = self.config
        tokenizer = self._named_tokenizer if config.tokenizer else self.init.tokenizer() if self.init else None
        if not tokenizer and not config.added_tokens and self.text.is_all_ids:
            return None
        tokenizer = with_tokens(tokenizer or ByteTokenizer(), config.added_tokens)
        return with_chat_template(tokenizer, config.data.chat_template) if config.data.chat_template else tokenizer

    @functools.cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """What ends generation: what `init` declares, and the tokens that end a document and a reply in training."""
        ids: list[int | None] = list(self.init.stop_ids) if self.init and self._keeps_init_tokens else []
        if self.tokenizer:
            ids.append(self.tokenizer.end_of_text)
            ids.append(Marker(self.tokenizer).end_of_turn() if self.text.has_conversations else None)
        return tuple(token for token in dict.fromkeys(ids) if token is not None)

    @property
    def _keeps_init_tokens(self) -> bool:
        """Whether the run has an `init` whose token ids still mean what they did."""
        if not self.init or not self.config.tokenizer:
            return bool(self.init)
        own = self.init.own_tokenizer()
        return bool(own) and own.fingerprint == self._named_tokenizer.fingerprint

    @functools.cached_property
    def _named_tokenizer(self) -> Tokenizer:
        return open_tokenizer(str(self.config.tokenizer))

    @functools.cached_property
    def text(self) -> TextData:
        return TextData(self.config)

    def check_paths(self) -> None:
        if not self.config.data.path:
            raise MambaError("missing key 'data.path': say what to train on, such as data.path=book.txt")
        for path in self.text.files:
            if path.suffix.lower() in (".npy", ".npz"):
                raise MambaError(f"{str(path)!r} holds arrays, not text: set 'head.task' to train on them")

    def open_data(self, mark: str = DIGEST_MARK) -> Data:
        """With no `mark`, reads the files as version 0.1 did."""
        if not mark:
            self.text = TextData(self.config, mark)
        data = self.text.open(self.tokenizer)
        _ = self.stop_ids  # a template that cannot give its end token must fail now, and not at the first save
        return data

    def count_steps(self, data: Data) -> None:
        """Turns `train.epochs` into `train.steps`."""
        if epochs := (train := self.config.train).epochs:
            rows = epochs * math.ceil(data.train.length / train.seq_len)
            train = dataclasses.replace(train, steps=math.ceil(rows / (train.accumulate * train.batch_size)))
            self.config = dataclasses.replace(self.config, train=train)

    def start(self, parameters: Parameters) -> None:
        """Gives the parameters their first values."""
        if self.init and (self.config.added_tokens or self.config.model.vocab_size > self.init.config.vocab_size):
            ends = [name for name in (EMBEDDING, HEAD) if name in parameters.entries]
            if any(parameters.entries[name].frozen for name in ends):
                raise MambaError(f'the new tokens could not be learned: set "finetune.unfreeze=[{", ".join(ends)}]"')
        parameters.initialize(self.config.seed, adapters_only=bool(self.init))
        if self.init:
            self.init.load_into(parameters)

    def save_model(self, folder: Path, parameters: Parameters) -> None:
        """In the dialect that `init` came in, and with all that it brought. An adapter is also saved apart."""
        dialect, inherited = "mamba-ssm", None
        if self.init:
            dialect = dialect if parameters.layouts else self.init.dialect
            inherited = self.init.inherited if self._keeps_init_tokens else self.init.inherited.without_token_ids()
        checkpoint.save(folder, self.config.model, parameters, self.tokenizer, dialect, self.stop_ids, inherited)
        if self.init and parameters.adapters:
            base = checkpoint.Base(self.init.name, self.init.dialect)
            tokenizer = None if self.tokenizer is self.init.own_tokenizer() else self.tokenizer
            model = self.config.model
            checkpoint.save_adapter(folder / "adapter", model, parameters, base, inherited, tokenizer, self.stop_ids)
