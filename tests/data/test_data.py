"""From files to tokens to batches."""

import gzip
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from mamba_rt.checkpoint.tokenizer import ByteTokenizer, open_tokenizer
from mamba_rt.data import batches, sources
from mamba_rt.data.batches import Split
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import find
from mamba_rt.data.token_files import FIRST, FLAG_BITS
from mamba_rt.utils.errors import MambaError
from runs import move_in


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


PROSE = "Où est\n\nle café? 𝄞\n" * 9
RECORDS = '{"text": "één"}\n{"prompt": "Q?", "completion": "A!"}\n{"text": "line\u2028\\nline", "id": 3}\n'


class Ending(ByteTokenizer):
    vocab_size, end_of_text, fingerprint = 70_000, 69_999, "ending"


def corpus_of(files, tokenizer=None):
    for name, data in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return Corpus(find(list(files)), tokenizer or ByteTokenizer(), 70_000)


def codes(corpus):
    return corpus.codes(np.arange(corpus.length))


def documents(corpus):
    parts = np.split(codes(corpus) >> FLAG_BITS, np.flatnonzero(codes(corpus) & FIRST)[1:])
    return [bytes(part.tolist()).decode() for part in parts]


def counting(length):
    """Each token is its own place."""
    return Split(corpus_of({"ids.bin": np.arange(length, dtype="<u2").tobytes()}), 0, length)


@pytest.mark.parametrize("block", [8, sources.BLOCK])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("suffix, text", [(".txt", PROSE), (".jsonl", RECORDS)], ids=["text", "records"])
def test_files_as_people_save_them_give_the_clean_tokens(suffix, text, encoding, block, monkeypatch):
    clean = codes(corpus_of({"clean" + suffix: text}))
    monkeypatch.setattr(sources, "BLOCK", block)
    monkeypatch.setattr("mamba_rt.data.text.BLOCK", block)
    saved = ("\ufeff" + text.replace("\n", "\r\n" if suffix == ".txt" else "\r\n \r\n")).encode(encoding)
    for name, data in {f"mes données/[1]{suffix}": saved, f"A{suffix.upper()}.GZ": gzip.compress(saved)}.items():
        np.testing.assert_array_equal(codes(corpus_of({name: data})), clean)


def test_folders_and_globs_give_their_files_in_order():
    corpus_of({"d/b.txt": "bee", "d/a.jsonl": RECORDS, "d/e/c.txt": "sea", "d/.hidden": "no", "d/empty.txt": ""})
    assert documents(Corpus(find(["d"]), ByteTokenizer(), 256)) == ["één", "Q?A!", "line\u2028\nline", "bee", "sea"]
    assert documents(Corpus(find(["d/e", "d/**/*.txt"]), ByteTokenizer(), 256)) == ["sea", "bee", "sea"]


def test_parquet_gives_the_tokens_of_json_lines():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [dict.fromkeys(["text", "prompt", "completion"]) | json.loads(line) for line in RECORDS.split("\n")[:-1]]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet", row_group_size=2)
    assert Corpus(find(["a.parquet"]), ByteTokenizer(), 256).digest == corpus_of({"a.jsonl": RECORDS}).digest
    with pytest.raises(MambaError, match=r"'b\.parquet' is not a whole Parquet file"):
        corpus_of({"b.parquet": Path("a.parquet").read_bytes()[:-9]})


def test_cutting_a_long_text_changes_no_token(monkeypatch):
    pytest.importorskip("tokenizers")
    definition, merges = ByteTokenizer.definition(), [["Ċ", "Ċ"], ["Ġ", "Ġ"], ["Ġ", "a"], ["a", "b"]]
    definition["model"]["vocab"] |= {"".join(pair): 256 + index for index, pair in enumerate(merges)}
    definition["model"]["merges"], definition["pre_tokenizer"]["use_regex"] = merges, True
    Path("bpe.json").write_text(json.dumps(definition))
    tokenizer, text = open_tokenizer("bpe.json"), "".join(np.random.default_rng(0).choice(list("aabb  \n"), 5000))
    monkeypatch.setattr(sources, "BLOCK", 200)
    np.testing.assert_array_equal(codes(corpus_of({"a.txt": text}, tokenizer)) >> FLAG_BITS, tokenizer.encode(text))


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.txt", b"fine\r\n" * 20_000 + b"caf\xe9\n", "'a.txt', line 20001: not UTF-8"),
        ("a.txt", "a\nb\nc".encode("utf-16")[:-1], "'a.txt' starts like UTF-16, but is not"),
        ("a.txt", "ab".encode("utf-16-le"), "'a.txt', line 1: a NUL byte"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "'a.jsonl', line 3: not a JSON object"),
        ("a.jsonl", "[" * 100_000, "line 1: not valid JSON (too deep"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}\n', "line 3: not valid JSON (expecting ',' or ']')"),
        ("a.json", '[{"text": "a"},\n{"body": "b"}]', "record 2: a record needs 'text'"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "'a.csv', line 3: 3 values, but the header names 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "'a.csv', line 2: not valid CSV"),
        ("a.txt", b"\x89PNG\r\n", "'a.txt' is not text: it is an image"),
        ("a.bin", b"PK\x03\x04", "'a.bin' is not a token file: it is a zip archive"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "b"}', "line 2: a record needs 'text'"),
        ("a.jsonl", '{"text": 3}', "line 1: a record needs 'text'"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: half of a surrogate pair"),
        ("a.txt.gz", gzip.compress(b"text")[:-4], "'a.txt.gz' is not a whole gzip file"),
        ("a.bin", b"odd", "'a.bin' is cut short"),
        ("a.bin", np.array([20240520, 1, 9] + [0] * 255, "<i4").tobytes(), "'a.bin' is cut short"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_broken_files_are_named_with_their_line(name, data, message):
    with pytest.raises(MambaError, match=re.escape(message)):
        corpus_of({name: data})
    assert not list(Path("cache").glob("tokens/*-*"))


def test_text_is_tokenised_once_until_it_changes(monkeypatch):
    first = corpus_of({"a.txt": "before"})
    with monkeypatch.context() as patch:
        patch.delattr(ByteTokenizer, "encode_batch")
        assert documents(Corpus(find(["a.txt"]), ByteTokenizer(), 256)) == ["before"]
    state = os.stat("a.txt")
    while os.stat("a.txt").st_ctime_ns == state.st_ctime_ns:  # the file system's clock is coarse
        Path("a.txt").write_text("behind")
        os.utime("a.txt", ns=(state.st_atime_ns, state.st_mtime_ns))
    assert documents(Corpus(find(["a.txt"]), ByteTokenizer(), 256)) == ["behind"]
    assert documents(first) == ["before"]

    [entry] = Path("cache").glob("tokens/*-*")
    entry.write_bytes(entry.read_bytes()[:-2])
    assert documents(Corpus(find(["a.txt"]), ByteTokenizer(), 256)) == ["behind"]
    assert Corpus(find(["a.txt"]), Ending(), 70_000).length == len("behind") + 1


def test_token_files_are_read_as_they_are():
    def llmc(magic, version, ids):
        return np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + ids.tobytes()

    files = {
        "nanogpt.bin": np.array([1, 60_000], "<u2").tobytes(),
        "empty.bin": b"",
        "gpt2.bin": llmc(20240520, 1, np.array([3, 4], "<u2")),
        "text.txt": "a",
        "llama.bin": llmc(20240801, 7, np.array([5, 69_999, 6], "<u4")),
    }
    corpus = corpus_of(files, Ending())
    found, scattered = codes(corpus), np.random.default_rng(0).integers(corpus.length, size=(20, 5))
    np.testing.assert_array_equal(corpus.codes(scattered), found[scattered])
    assert (found >> FLAG_BITS).tolist() == [1, 60_000, 3, 4, 97, 69_999, 5, 69_999, 6]
    assert (found & FIRST).tolist() == [1, 0, 1, 0, 1, 0, 1, 0, 1]


def test_an_id_outside_the_vocabulary_never_reaches_a_batch():
    ids = np.zeros(3 * sources.BLOCK, "<u2")
    ids[len(ids) // 2] = 300
    ids.tofile("a.bin")
    with pytest.raises(MambaError, match=r"'a\.bin' has the token id 300"):
        codes(Corpus(find(["a.bin"]), None, 256))


def test_no_target_crosses_a_document_or_scores_a_prompt():
    corpus = corpus_of({"a.jsonl": '{"text": "abc"}\n{"prompt": "de", "completion": "fg"}'}, Ending())
    window, end = Split(corpus, 0, corpus.length).windows(np.array(1), 9), Ending.end_of_text
    assert window.tokens.tolist() == [*b"bc", end, *b"defg", end, *b"a"]
    assert window.positions.tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0]
    assert window.targets.tolist() == [*b"c", end, -1, -1, *b"fg", end, -1, *b"b"]


@pytest.mark.parametrize("windows", [2, 7, 100, 1001])
def test_each_epoch_visits_every_token_once(windows):
    steps = batches.training(counting(windows * 4), (1, 1, 4), seed=1, done=0, carry=False)
    epochs = np.array([next(steps).tokens for _ in range(2 * windows)]).reshape(2, -1)
    np.testing.assert_array_equal(np.sort(epochs), [np.arange(windows * 4)] * 2)
    if windows >= 100:
        assert all(len(set(np.diff(epoch[::4]))) > windows // 3 for epoch in epochs)
        assert (epochs[0] != epochs[1]).mean() > 0.9


@pytest.mark.parametrize("carry", [False, True])
def test_batches_depend_on_the_seed_and_step_alone(carry, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK", 100)
    split = counting(96)

    def taken(seed, done):
        return np.array(list(itertools.islice(batches.training(split, (2, 3, 4), seed, done, carry), 12 - done)))

    for done in range(1, 12):  # an epoch ends every fourth step
        np.testing.assert_array_equal(taken(5, done), taken(5, 0)[done:])
    assert not np.array_equal(taken(5, 0), taken(6, 0))


def test_carried_rows_read_on():
    steps = batches.training(counting(100), (2, 3, 5), seed=0, done=0, carry=True)
    tokens, _, positions = np.concatenate([batch for _ in range(12) for batch in np.stack(next(steps), 1)], axis=-1)
    assert (np.diff(tokens) % 100 == 1).all() and len(set(tokens[:, 0])) == 3
    np.testing.assert_array_equal(np.minimum(positions, 8), np.minimum(tokens, 8))


def test_validation_predicts_each_held_out_token_once():
    held_out = Split(counting(100).corpus, 62, 38)
    targets = np.array([batch.targets for batch in held_out.validation((3, 5), 1000)])
    assert targets[targets >= 0].tolist() == list(range(63, 100))
    targets = np.array([batch.targets for batch in held_out.validation((3, 5), 10)])
    assert targets[targets >= 0].tolist() == [*range(63, 68), *range(83, 88)]
