"""Turns settings into what a run starts from: a checked config, a tokenizer, first weights and data."""

import dataclasses
import functools
from dataclasses import dataclass

from mamba_rt import schema
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.data import batches, sources
from mamba_rt.data.batches import Split
from mamba_rt.data.corpus import Corpus, is_binary
from mamba_rt.errors import MambaError
from mamba_rt.tokenizer import ByteTokenizer, Tokenizer, open_tokenizer
from mamba_rt.training.config import Name, RunConfig, dotted, plain
from mamba_rt.training.reading import Settings, merged


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split | None

    @property
    def digest(self) -> str:
        return "".join(split.corpus.digest[:32] for split in (self.train, self.val) if split)


class Recipe:
    """The model comes from `init` if there is one, and its vocabulary otherwise from the tokenizer unless given."""

    def __init__(self, settings: Settings) -> None:
        given = settings.get("model") or {}
        source = schema.convert(Name | None, settings.get("init"), "init")
        self.init = Checkpoint(source) if source else None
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
        sources.find(self.config.data.path + self.config.data.val_path)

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
        shape = train.batch_size, train.seq_len
        if val and not any(batch.scored for batch in batches.validation(val, shape, train.eval_tokens)):
            raise MambaError(f"{val.corpus.name} is too short: it leaves nothing to predict in validation")
        return Data(Split(corpus, 0, corpus.length - held), val)
