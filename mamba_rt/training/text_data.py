"""Opens a language model's data: chooses windows or whole examples, holds some out, and says what it found."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mamba_rt.checkpoint.tokenizer import Tokenizer
from mamba_rt.data import batches, formats, listing, records, text
from mamba_rt.data.batches import DataBatch, Source, Split
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import Listing
from mamba_rt.data.mixture import Mixture
from mamba_rt.data.sources import Reader
from mamba_rt.data.token_files import is_binary
from mamba_rt.data.whole import Index, WholeExamples
from mamba_rt.training.config import DataConfig, RunConfig, TrainConfig
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import cache_folder

DIGEST_MARK = "2:"  # starts the data's digest, except in runs that version 0.1 began


@dataclass(frozen=True)
class Data:
    train: Source
    val: Source | None
    description: list[str]  # lines that say what was read
    mark: str = DIGEST_MARK

    @property
    def digest(self) -> str:
        return self.mark + "".join(source.digest[:32] for source in (self.train, self.val) if source)

    def matches(self, digest: str) -> bool:
        """Whether a checkpoint with this digest was trained on the same data."""
        corpora = [source.corpus for source in (self.train, self.val) if isinstance(source, Split)]
        return digest in (self.digest, "".join(corpus.sampled_digest()[:32] for corpus in corpora))

    def validation(self, train: TrainConfig) -> Iterator[DataBatch]:
        assert self.val
        return self.val.validation((train.batch_size, train.seq_len), train.eval_tokens)


class TextData:
    """Finds the files at once, and reads them when asked. With no `mark`, it does both as version 0.1 did."""

    def __init__(self, config: RunConfig, mark: str = DIGEST_MARK) -> None:
        self.config, self.mark, paths = config, mark, config.data
        if mark:
            self.reader = Reader(paths.text, paths.format, pairs=bool(config.dpo.beta))
            self.train, self.val = find_files(paths, config.out)
        else:
            self.reader = Reader(as_released=True)
            self.train, self.val = listing.find_everything(paths.path), listing.find_everything(paths.val_path)
        self.files = self.train.files + self.val.files
        self._kind = functools.cache(self.reader.first_kind)

    @property
    def has_conversations(self) -> bool:
        return any(self._kind(path) is formats.Conversation for path in self.files)

    @property
    def is_all_ids(self) -> bool:
        return all(is_binary(path) or self._kind(path) is formats.Ready for path in self.files)

    def corpus(self, files: Listing, tokenizer: Tokenizer | None) -> Corpus:
        """Tokenises whatever is not in the cache yet."""
        paths, vocabulary = self.config.data, self.config.model.vocab_size
        if self.reader.pairs and (others := [path for path in files.files if not self.reader.has_records(path)]):
            raise MambaError(f"{str(others[0])!r} has no records with 'chosen' and 'rejected', which 'dpo.beta' needs")
        bits = paths.token_bits if self.mark else 16
        return Corpus(files, tokenizer, vocabulary, self.reader, bits, paths.bos and bool(self.mark))

    def open(self, tokenizer: Tokenizer | None) -> Data:
        paths, notes = self.config.data, list(self._notes())
        listings = [self.train]
        if paths.weights:
            alone = (replace(paths, path=(path,), weights=()) for path in paths.path)
            listings = [find_files(each, self.config.out)[0] for each in alone]
        fraction = 0 if paths.val_path else paths.val_fraction
        corpora = [self.corpus(files, tokenizer) for files in listings]
        parts = [self._cut(*pair, fraction, notes) for pair in zip(listings, corpora, strict=True)]
        trains, vals = [train for train, _ in parts], [val for _, val in parts if val]
        for corpus, source in zip(corpora, trains, strict=True):
            self._check(corpus, source)
        read = "read: " + _counts(corpora)
        if paths.val_path:
            apart = self.corpus(self.val, tokenizer)
            vals = [self._cut(self.val, apart, 0, notes)[0]]
            read += "; for validation, " + _counts([apart])

        lines = [*(f"note: {note}" for note in notes), read]
        lines.append(f"data: {_amount(trains)} to train on, {_amount(vals, besides=trains)} held out")
        train, val = (Mixture(own, paths.weights) if len(own) > 1 else next(iter(own), None) for own in (trains, vals))
        assert train
        if isinstance(train, Mixture):
            for corpus, source, share in zip(corpora, trains, train.shares, strict=True):
                lines.append(f"  {share:.1%} of the rows from {corpus.name}, with {_amount([source])}")
        data = Data(train, val, lines, self.mark)
        if val and not any(batch.scored for batch in data.validation(self.config.train)):
            name = (self.val if paths.val_path else self.train).name
            raise MambaError(f"{name} is too short: it leaves nothing to predict in validation")
        return data

    def _cut(self, files: Listing, corpus: Corpus, fraction: float, notes: list[str]) -> tuple[Source, Source | None]:
        """All but the last `fraction` of a corpus, and that part."""
        if (every := self._whole_examples(files, corpus, notes)) is not None:
            index, length = self._usable(every, corpus, notes), self.config.train.seq_len
            held = max(1, round(len(index) * fraction)) if fraction else 0
            if held == len(index):
                raise MambaError(f"{corpus.name} is too short: 'data.val_fraction' leaves no example to train on")
            val = WholeExamples(corpus, index[-held:], length) if held else None
            return WholeExamples(corpus, index[: len(index) - held], length), val
        held = max(2, round(corpus.length * fraction)) if fraction else 0
        return Split(corpus, 0, corpus.length - held), Split(corpus, corpus.length - held, held) if held else None

    def _whole_examples(self, files: Listing, corpus: Corpus, notes: list[str]) -> Index | None:
        """None if the corpus is to be cut into windows."""
        packing, train = self.config.data.packing, self.config.train
        if packing != "auto" or self.reader.pairs:
            return None if packing == "windows" else Index.of(corpus, 2 if self.reader.pairs else 1)
        kinds = set(map(self._kind, files.files)) - {None}
        if kinds <= {str} or train.carry_state:
            return None
        if str in kinds:
            cause = "it also has plain text"
        else:
            index = Index.of(corpus)
            if formats.Conversation in kinds or 2 * (index.sizes > train.seq_len).sum() <= corpus.documents:
                return index
            cause = "most are longer than 'train.seq_len'"
        notes.append(f"the examples of {corpus.name} are cut into windows, since {cause}; see 'data.packing'")
        return None

    def _usable(self, index: Index, corpus: Corpus, notes: list[str]) -> Index:
        length = self.config.train.seq_len
        idle = (index.scored == 0).any(axis=1)
        long = ~idle & (index.sizes > length)
        if idle.all():
            raise _nothing_to_learn(corpus)
        if (idle | long).all():
            least, most = index.sizes[long].min(), index.sizes[long].max()
            needed = least if least == most else f"{least} to {most}"
            raise MambaError(f"no example of {corpus.name} fits 'train.seq_len': they need {needed} tokens")
        too_long = f"too long for 'train.seq_len', which would have to be {index.sizes[long].max(initial=0)}"
        for unfit, reason in (idle, "nothing to learn"), (long, too_long):
            if unfit.any():
                share = f"{unfit.sum():,} of the {len(index):,} examples of {corpus.name}"
                notes.append(f"left out {share}, such as number {unfit.argmax() + 1}: {reason}")
        return index[~idle & ~long]

    def _check(self, corpus: Corpus, source: Source) -> None:
        if isinstance(source, Split):
            if source.length <= (length := self.config.train.seq_len):
                left = f"{max(0, source.length)} of its {corpus.length} tokens are for training"
                raise MambaError(f"{corpus.name} is too short: {left}, and 'train.seq_len' needs {length + 1}")
            if not any(batch.scored for batch in source.validation((1, batches.BLOCK), source.length)):
                raise _nothing_to_learn(corpus)

    def _notes(self) -> Iterator[str]:
        train, val, reader = self.train, self.val, self.reader
        yield from train.notes() + val.notes()
        if shared := sorted(set(map(os.path.realpath, train.files)) & set(map(os.path.realpath, val.files))):
            yield f"validation is on data that is also trained on: {listing.some_of(shared)}"
        tables = [path for path in self.files if text.suffix(path) in records.CSV_SUFFIXES]
        if plain_tables := [path for path in tables if not reader.has_records(path)]:
            advice = "name a column of text with 'data.text', or learn from its numbers with 'head.task'"
            yield f"read {listing.some_of(plain_tables)} as plain text, delimiters and all: {advice}"
        if train.files and len(found := reader.first_formats(train.files[0])) > 1:
            yield f"read the records as {found[0]}; to read them as {found[1]}, set data.format={found[1]}"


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


def _nothing_to_learn(corpus: Corpus) -> MambaError:
    return MambaError(f"{corpus.name} has nothing to learn: no reply, completion or label; --show 1 prints an example")


def _counts(corpora: list[Corpus]) -> str:
    files, documents = sum(each.file_count for each in corpora), sum(each.documents for each in corpora)
    return f"{_counted(files, 'file')}, {_counted(documents, 'document')}"


def _amount(sources: list[Source], besides: list[Source] | None = None) -> str:
    """The unit goes without saying if it is tokens, as that of the sources `besides`."""
    whole = [each for each in sources if isinstance(each, WholeExamples)]
    tokens = sum(each.length for each in sources if each not in whole)
    if not whole:
        return f"{tokens:,}" + ("" if besides and (not tokens or isinstance(besides[0], Split)) else " tokens")
    examples = _counted(sum(len(each.index) for each in whole), "example")
    scored, rows = sum(each.index.scored.sum() for each in whole), sum(each.length // each.row_length for each in whole)
    details = "" if besides else f" ({scored:,} scored tokens in {_counted(rows, 'row')})"
    return examples + details + (f" and {tokens:,} tokens" if tokens else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
