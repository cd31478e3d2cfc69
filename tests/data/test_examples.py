"""Conversations and other examples: their formats, the tokens that are learned, and rows that keep them whole."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

from chat_models import chat_model
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, JsonTokenizer, open_tokenizer
from mamba_rt.checkpoint.tokenizer_changes import with_chat_template
from mamba_rt.data import batches, mixture
from mamba_rt.data.batches import Split
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import find
from mamba_rt.data.sources import Reader
from mamba_rt.data.token_files import FIRST, FLAG_BITS, UNSCORED
from mamba_rt.data.whole import Index, WholeExamples
from mamba_rt.utils.errors import MambaError
from runs import move_in


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


@pytest.fixture
def tokenizer(tmp_path):
    return open_tokenizer(chat_model(tmp_path / "model"))


def talk(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(itertools.cycle(roles), texts)]


def corpus_of(rows, tokenizer, name="a.jsonl", **reader):
    if name.endswith(".parquet"):
        pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        spell = repr if name == "pandas.csv" else json.dumps
        with open(name, "w", newline="", encoding="utf-8") as file:
            cells = [[each if isinstance(each, str) else spell(each) for each in row.values()] for row in rows]
            csv.writer(file).writerows([rows[0], *cells])
    else:
        Path(name).write_text(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
    return Corpus(find([name]), tokenizer, 1000, Reader(**reader), bos=True)


def shown(rows, tokenizer, *name, **reader):
    """Documents are set apart by |, and what is learned is in brackets."""
    text, decode = "", tokenizer.decoder()
    for code in np.concatenate(list(corpus_of(rows, tokenizer, *name, **reader).scan())).tolist():
        piece = decode(code >> FLAG_BITS)
        text += "|" + piece if code & FIRST else piece if code & UNSCORED else f"[{piece}]"
    return text.replace("][", "")[1:]


BOTH = "<s>user: a<end>assistant: [b<end>]user: é<end>assistant: [b<end>]"
LAST = "<s>user: a<end>assistant: b<end>user: é<end>assistant: [b<end>]"
TALK = talk("a", "b", "é", "b")
SHARED = talk("a", "b", "é", "b", keys=("from", "value"), roles=("human", "gpt"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "pandas.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [*TALK, *talk("unanswered")]}, BOTH),
        ({"messages": [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in TALK]}, BOTH),
        ({"messages": [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]}, LAST),
        ({"conversations": SHARED, "system": "s"}, BOTH.replace("<s>", "<s>system: s<end>")),
        ({"instruction": "é", "input": "", "output": "b", "history": [["a", "b"]]}, BOTH),
        ({"instruction": "a", "input": "c", "output": "b"}, "<s>user: a\n\nc<end>assistant: [b<end>]"),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, LAST),
        ({"prompt": "[{a", "completion": "b"}, "<s>[{a[b</s>]"),
        ({"input_ids": [97, 98, 99, 0], "labels": [-100, -100, 99, -100], "attention_mask": [1, 1, 1, 0]}, "ab[c]"),
        ({"input_ids": [97, 98, 99], "completion_mask": [0, 1, 0]}, "a[b]c"),
    ],
)
def test_every_format_reads_alike_from_every_container(record, expected, name, tokenizer):
    assert shown([record] * 2, tokenizer, name) == f"{expected}|{expected}"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": TALK[:1], "chosen": TALK[1:2], "rejected": "c"},
        {"prompt": "a", "chosen": TALK[:2], "rejected": talk("a", "c"), "messages": TALK},
        {"chosen": TALK[:2], "rejected": talk("a", "c")},
        {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": {"from": "gpt", "value": "c"}},
        {"question": "a", "system": "", "chosen": "b", "rejected": "c"},
    ],
)
def test_a_pair_gives_two_documents(record, tokenizer):
    expected = "<s>user: a<end>assistant: [b<end>]|<s>user: a<end>assistant: [c<end>]"
    assert shown([record], tokenizer, pairs=True) == expected


def test_a_field_or_a_format_can_be_chosen(tokenizer):
    record = {"text": "t", "messages": TALK, "Other": TALK[:2]}
    assert shown([record], tokenizer) == "<s>[t</s>]"
    assert shown([record], tokenizer, format="messages") == BOTH
    assert BOTH.startswith(shown([record], tokenizer, "a.csv", field="Other"))


THINKS = """{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and loop.last %}<think>{{ m.why }}</think>\
{% endif %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.x }}{% endfor %} <end>
{% endfor %}{% if add_generation_prompt %}assistant:<think>{% endif %}"""
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 7}'}}]}


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            THINKS,
            [TALK[0], CALL, TALK[2], TALK[3] | {"why": "so"}],
            "user:a <end>\nassistant:[7 <end>]\nuser:é <end>\nassistant:<think>[so</think>b <end>]",
        ),
        ("{% for m in messages %}{{ m.content }};{% endfor %}", TALK[1:], "b;é;[b</s>]"),
        ("plain", TALK, "<s>User: a\n\nAssistant:[ b</s>]\n\nUser: é\n\nAssistant:[ b</s>]"),
    ],
    ids=["rewrites-earlier-turns", "closes-with-no-token", "plain"],
)
def test_replies_are_found_under_other_templates(template, messages, expected, tokenizer):
    Path("t.jinja").write_text(template)
    assert shown([{"messages": TALK}], tokenizer) == BOTH  # which must not stay in the cache
    changed = with_chat_template(tokenizer, "plain" if template == "plain" else "t.jinja")
    assert shown([{"messages": messages}], changed) == expected


def test_an_example_is_tokenised_as_one_text():
    pytest.importorskip("tokenizers")
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    vocab = {text: index for index, text in enumerate(["▁", "a", ":", "c", "▁c"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["▁", "c"]]}
    tokenizer = JsonTokenizer({"version": "1.0", "pre_tokenizer": spaces, "decoder": spaces, "model": model})
    rows = [{"prompt": "a:", "completion": "c"}, {"prompt": "a: ", "completion": "c"}]
    assert shown(rows, tokenizer) == "a:[c]| a:[ c]"
    assert shown(rows[:1], tokenizer, as_released=True) == "a:[ c]"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": "[{'role': 'user'} {'role': 'user'}]"}, "not valid JSON"),
        ({"messages": [{"content": "a"}]}, "a message needs 'role'"),
        ({"messages": talk("a", 3)}, "message 1 needs text"),
        ({"messages": talk("a", "\ud800")}, "half of a surrogate pair"),
        ({"messages": talk([{"type": "image"}])}, "a part that is not text"),
        ({"messages": [TALK[0], CALL]}, "would leave out the 'tool_calls'"),
        ({"instruction": "a", "output": 3}, "'output', as a string"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' has 1 values"),
        ({"input_ids": [1, 20_000]}, "20000, which is outside"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo.beta"),
    ],
)
def test_a_broken_example_is_named_with_its_line(record, message, tokenizer):
    with pytest.raises(MambaError, match=f"'a.jsonl', line 2: .*{re.escape(message)}"):
        corpus_of([{"messages": TALK}, record], tokenizer)


def numbered(lengths, first=0):
    """Each example repeats its own number."""
    rows = [{"input_ids": [number] * length} for number, length in enumerate(lengths, first)]
    return corpus_of(rows, None, f"{first}.jsonl")


@pytest.mark.parametrize("row", [50, 200, 256])
def test_an_epoch_has_each_example_once_whole_and_on_a_chunk_edge(row):
    lengths = np.random.default_rng(0).integers(2, row + 2, 90).tolist()
    source = WholeExamples(corpus := numbered(lengths), Index.of(corpus), row)
    count = source.length // row
    epochs = [source.draw(np.arange(count) + epoch * count, row, seed=1) for epoch in range(2)]
    for tokens, targets, positions in (*epochs, *source.validation((count + 1, row), source.length)):
        assert np.bincount(targets[targets >= 0]).tolist() == [length - 1 for length in lengths]
        assert (tokens == targets)[targets >= 0].all()
        assert sorted(tokens[positions == 0]) == list(range(90)) and not (np.nonzero(positions == 0)[1] % 64).any()
    companies = [{frozenset(each) for each in epoch.targets.tolist()} for epoch in epochs]
    assert (companies[0] != companies[1]) == (row > 64)


def test_a_mixture_keeps_its_shares_and_depends_on_the_step_alone(monkeypatch):
    monkeypatch.setattr(mixture, "PERIOD", 20)
    monkeypatch.setattr(batches, "BLOCK", 100)
    examples, book = numbered([5] * 9, first=300), Corpus(find(["book.txt"]), ByteTokenizer(), 1000)
    mixed = mixture.Mixture([WholeExamples(examples, Index.of(examples), 4), Split(book, 0, book.length)], [3, 1])

    def taken(done, rows=batches.ALL_ROWS):
        steps = batches.training(mixed, (1, 4, 4), 0, done, False, rows)
        return np.array([step.tokens[0, :, 0] for step in itertools.islice(steps, 12 - done)])

    assert ((taken(0) >= 300).sum(axis=1) == 3).all()
    assert (np.sort(taken(0)[taken(0) >= 300].reshape(4, 9)) == np.arange(300, 309)).all()
    for done in range(1, 12):
        np.testing.assert_array_equal(taken(done, slice(2, 4)), taken(0)[done:, 2:])
