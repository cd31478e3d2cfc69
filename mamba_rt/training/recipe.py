"""Turns settings into what a run starts from: a checked config, a tokenizer, first weights and data."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mamba_rt import checkpoint
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, Tokenizer, open_tokenizer
from mamba_rt.data import batches, listing, records, text
from mamba_rt.data.arrays import Examples
from mamba_rt.data.batches import DataBatch, Split
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import Listing
from mamba_rt.data.sources import Reader
from mamba_rt.data.token_files import is_binary
from mamba_rt.nn.parameters import Parameters
from mamba_rt.training.config import DataConfig, Name, RunConfig, TrainConfig, dotted, plain
from mamba_rt.training.config_file import Settings, merged
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import cache_folder

DIGEST_MARK = "2:"  # starts the data's digest, except in runs that version 0.1 began


@dataclass(frozen=True)
class Data:
    train: Split | Examples
    val: Split | Examples | None
    description: list[str]  # lines that say what was read
    mark: str = DIGEST_MARK

    @property
    def digest(self) -> str:
        return self.mark + "".join(split.corpus.digest[:32] for split in (self.train, self.val) if split)

    def matches(self, digest: str) -> bool:
        """Whether a checkpoint with this digest was trained on the same data."""
        corpora = [split.corpus for split in (self.train, self.val) if isinstance(split, Split)]
        return digest in (self.digest, "".join(corpus.sampled_digest()[:32] for corpus in corpora))

    def validation(self, train: TrainConfig) -> Iterator[DataBatch]:
        assert self.val
        sizes = (train.batch_size, train.seq_len), train.eval_tokens
        return self.val.validation(*sizes) if isinstance(self.val, Examples) else batches.validation(self.val, *sizes)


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
        """None if the data is all token ids, and neither `tokenizer` nor `init` names what made them."""
        if self.config.tokenizer:
            return self._named_tokenizer
        if self.init and (own := self.init.tokenizer()):
            return own
        return None if all(map(is_binary, self._files)) else ByteTokenizer()

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """What ends generation: what `init` declares, and the token that ends a document in training."""
        ids = list(self.init.stop_ids) if self.init and self._keeps_init_tokens else []
        if self.tokenizer and self.tokenizer.end_of_text is not None:
            ids.append(self.tokenizer.end_of_text)
        return tuple(dict.fromkeys(ids))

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
    def _listings(self) -> tuple[Listing, Listing]:
        return find_files(self.config.data, self.config.out)

    @property
    def _files(self) -> list[Path]:
        return [path for each in self._listings for path in each.files]

    def check_paths(self) -> None:
        if not self.config.data.path:
            raise MambaError("missing key 'data.path': say what to train on, such as data.path=book.txt")
        for path in self._files:
            if path.suffix.lower() in (".npy", ".npz"):
                raise MambaError(f"{str(path)!r} holds arrays, not text: set 'head.task' to train on them")

    def open_data(self, mark: str = DIGEST_MARK) -> Data:
        """Tokenises whatever is not in the cache yet. With no `mark`, reads the files as version 0.1 did."""
        paths, train, vocabulary = self.config.data, self.config.train, self.config.model.vocab_size
        listings, reader, bits = self._listings, Reader(paths.text), paths.token_bits
        if not mark:
            listings = listing.find_everything(paths.path), listing.find_everything(paths.val_path)
            reader, bits = Reader(csv_as_text=True), 16
        bos = paths.bos and bool(mark)
        corpus, *apart = (
            Corpus(each, self.tokenizer, vocabulary, reader, bits, bos) for each in listings if each.patterns
        )
        held = 0 if apart or not paths.val_fraction else max(2, round(corpus.length * paths.val_fraction))
        if corpus.length - held <= train.seq_len:
            left = f"{max(0, corpus.length - held)} of its {corpus.length} tokens are for training"
            raise MambaError(f"{corpus.name} is too short: {left}, and 'train.seq_len' needs {train.seq_len + 1}")
        val = Split(corpus, corpus.length - held, held) if held else None
        if apart:
            val = Split(apart[0], 0, apart[0].length)
        description = [
            *(f"note: {note}" for note in _notes(*listings, reader)),
            "read: " + "; for validation, ".join(map(_counts, [corpus, *apart])),
            f"data: {corpus.length - held:,} tokens to train on, {val.length if val else 0:,} held out",
        ]
        data = Data(Split(corpus, 0, corpus.length - held), val, description, mark)
        if val and not any(batch.scored for batch in data.validation(train)):
            raise MambaError(f"{val.corpus.name} is too short: it leaves nothing to predict in validation")
        return data

    def start(self, parameters: Parameters) -> None:
        """Gives the parameters their first values."""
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


def find_files(
    paths: DataConfig, out: str | None, sieve: listing.Sieve = listing.not_text_data
) -> tuple[Listing, Listing]:
    """The training and validation files, without any that the run itself writes."""
    without = {os.path.realpath(cache_folder()): "the cache of mamba-rt"}
    if out:
        without[_real(out)] = "it is this run's 'out'"
    both = listing.find_both(paths.path, paths.val_path, without, sieve)
    for each in both:  # said from the first launch on, when `out` does not exist yet
        if out and not os.path.exists(_real(out)) and any(_holds(pattern, out) for pattern in each.patterns):
            each.left_out[without[_real(out)]].add(Path(out))
    return both


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _holds(folder: str, path: str) -> bool:
    return Path(_real(path)).is_relative_to(_real(folder))


def _notes(train: Listing, val: Listing, reader: Reader) -> Iterator[str]:
    yield from train.notes() + val.notes()
    if shared := sorted(set(map(os.path.realpath, train.files)) & set(map(os.path.realpath, val.files))):
        yield f"validation is on data that is also trained on: {listing.some_of(shared)}"
    tables = [path for path in train.files + val.files if text.suffix(path) in records.CSV_SUFFIXES]
    if plain_tables := [path for path in tables if not reader.has_text_columns(path)]:
        advice = "name a column of text with 'data.text', or learn from its numbers with 'head.task'"
        yield f"read {listing.some_of(plain_tables)} as plain text, delimiters and all: {advice}"


def _counts(corpus: Corpus) -> str:
    counts = {"file": corpus.file_count, "document": corpus.documents}
    return ", ".join(f"{count:,} {noun}" + ("" if count == 1 else "s") for noun, count in counts.items())
