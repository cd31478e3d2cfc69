"""Which files a run reads, the containers that they come in, and whether it may resume on them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
from pathlib import Path

import numpy as np
import pytest

import runs
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import find
from mamba_rt.data.sources import Reader
from mamba_rt.utils.errors import MambaError

TEXTS = ["één, twee; drie", 'a "quoted"\nline', " [x] " * 9]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
needs_links = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)


def digest(name, data, **options):
    write({name: data})
    return Corpus(find([name]), ByteTokenizer(), 256, **options).digest


def as_csv(delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return file.getvalue()


def names(listing):
    return [path.as_posix() for path in listing.files]


CONTAINERS = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": as_csv(),
    "excel.csv": "\ufeffMy texts;\r\n;\r\n" + as_csv(";", ("ID", "Text ")) + ";\r\n",
    "tabs.tsv.gz": gzip.compress(as_csv("\t").encode()),
    "lines.jsonl.xz": lzma.compress(LINES.encode()),
    "lines.jsonl.bz2": bz2.compress(LINES.encode()),
}


@pytest.mark.parametrize("block", [40, 1000])
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_tokens(name, block, monkeypatch):
    monkeypatch.setattr("mamba_rt.data.text.BLOCK", block)
    assert digest(name, CONTAINERS[name]) == digest("clean.jsonl", LINES)


def test_arrow_and_zstandard_give_the_same_tokens():
    pyarrow = pytest.importorskip("pyarrow")
    table, files = pyarrow.Table.from_pylist(ROWS), {}
    for name, writer in {"file.arrow": pyarrow.ipc.new_file, "stream.arrow": pyarrow.ipc.new_stream}.items():
        with writer(sink := io.BytesIO(), table.schema) as stream:
            stream.write_table(table, max_chunksize=2)
        files[name] = sink.getvalue()
    files["frames.jsonl.zst"] = b"".join(
        pyarrow.compress(line, "zstd", True) for line in LINES.encode().splitlines(True)
    )
    for name, data in files.items():
        assert digest(name, data) == digest("clean.jsonl", LINES)
        with pytest.raises(MambaError, match="is not a whole"):
            digest(f"cut-{name}", data[:-20])


@pytest.mark.parametrize("name", ["lines.jsonl.xz", "lines.jsonl.bz2"])
def test_a_damaged_compressed_file_is_named(name):
    for data in (CONTAINERS[name][:-9], b"plain text"):
        with pytest.raises(MambaError, match=f"'{name}' is not a whole"):
            digest(name, data)


def test_the_text_may_be_in_a_field_of_another_name(capsys):
    table = as_csv(header=("id", "Review"))
    assert digest("a.csv", table, reader=Reader("Review")) == digest("clean.jsonl", LINES)
    assert Corpus(find(["a.csv"]), ByteTokenizer(), 256).digest == digest("a.txt", table)
    runs.train("out=run data.path=a.csv")
    assert "read 'a.csv' as plain text" in capsys.readouterr().out


@needs_links
@pytest.mark.parametrize("pattern", ["d", "d/**", "d/**/*.txt"])
def test_links_bring_each_file_once(pattern):
    write({"d/v1/a.txt": "a", "d/z.txt": "z", "elsewhere/b.txt": "b"})
    links = {"current": "v1", "up": "..", "v1/up": "..", "more": "../elsewhere", "c.txt": "z.txt", "gone.txt": "absent"}
    for name, target in links.items():
        os.symlink(target, f"d/{name}")
    listing = find([pattern])
    assert names(listing) == ["d/more/b.txt", "d/v1/a.txt", "d/z.txt"]
    assert "left out 'd/gone.txt': a link to nothing" in listing.notes()
    with pytest.raises(MambaError, match="a link to 'absent'"):
        find(["d/gone.txt"])


def test_what_lies_beside_the_records_is_left_out_and_said(capsys):
    beside = {
        "README.md": "About",
        "dataset_info.json": "{}",
        "logo.png": POINTER,
        "scan": b"%PDF-1.4",
        "a.pyc": bytes(9),
    }
    write({"d/a.jsonl": LINES, "d/b.jsonl": LINES} | {f"d/{name}": data for name, data in beside.items()})
    runs.train("out=run data.path=d")
    out = capsys.readouterr().out
    assert "read: 2 files, 6 documents" in out and all(name in out for name in beside)
    write({"books/README.md": "text like the rest", "books/a.txt": "a"})
    assert len(find(["books"]).files) == 2


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.bin"])
def test_a_git_lfs_pointer_is_named(name):
    write({f"d/{name}": POINTER})
    for path in ("d", f"d/{name}"):
        assert f"{name}: a Git LFS pointer" in runs.refusal(f"data.path={path}")


def test_validation_data_and_the_run_itself_are_not_trained_on(capsys):
    write({"d/a.txt": runs.TEXT, "d/val/b.txt": runs.TEXT[:99]})
    for more in ("", "train.steps=7 --resume"):
        runs.train(f"data.path=d data.val_path=d/val out=d/run {more}")
        out = capsys.readouterr().out
        assert f"data: {len(runs.TEXT):,} tokens to train on, 99 held out" in out
        assert "it is in 'data.val_path'" in out and "it is this run's 'out'" in out
    runs.train("data.path=d/a.txt data.val_path=d out=other")
    out = capsys.readouterr().out
    assert "99 held out" in out and "the folder of a run" in out


@pytest.mark.parametrize(("bits", "largest"), [(32, 200), (32, 128_000), (64, 50_000)])
def test_wide_ids_need_their_width_stated(bits, largest):
    ids = np.random.default_rng(0).integers(largest, size=900).astype(f"<u{bits // 8}")
    ids.tofile("a.bin")
    assert f"set data.token_bits={bits}" in runs.refusal("data.path=a.bin")
    corpus = Corpus(find(["a.bin"]), None, largest, token_bits=bits)
    np.testing.assert_array_equal(corpus.codes(np.arange(corpus.length)) >> 2, ids)


def overwrite_the_middle(name):
    with open(name, "r+b") as file:
        file.seek(os.path.getsize(name) // 4 * 2)
        file.write(b"\x07\0")


def test_a_token_file_that_changed_anywhere_does_not_resume():
    (np.arange(1_000_000) % 5).astype("<u2").tofile("a.bin")
    runs.train("out=run data.path=a.bin")
    os.utime("a.bin")
    runs.train("out=run data.path=a.bin train.steps=7 --resume")
    overwrite_the_middle("a.bin")
    assert "gives other tokens" in runs.refusal("out=run data.path=a.bin train.steps=8 --resume")


def test_a_run_of_version_0_1_resumes_on_its_files_as_they_were_read(capsys):
    """That version hashed only the ends of a token file, and read a README and a CSV file as plain text."""
    write({"d/README.md": "About", "d/b.csv": as_csv()})
    (np.arange(200_000) % 5).astype("<u2").tofile("d/a.bin")
    runs.train("out=run data.path=d")
    [progress] = Path("run").glob("checkpoints/*/progress.json")
    progress.write_text(
        json.dumps(
            json.loads(progress.read_text())
            | {"data_digest": "42a7a9662e3a021df4763a0786416a3e42a7a9662e3a021df4763a0786416a3e"}
        )
    )
    for steps in (7, 8):
        capsys.readouterr()
        runs.train(f"out=run data.path=d train.steps={steps} --resume")
        assert "read: 3 files, 3 documents" in capsys.readouterr().out
    overwrite_the_middle("d/a.bin")
    assert "gives other tokens" in runs.refusal("out=run data.path=d train.steps=9 --resume")
