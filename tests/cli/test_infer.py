"""`infer.py`, as a user runs it."""

import gzip
import io
import json
import math
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mamba_rt
from mamba_rt.api.model import Model
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from mamba_rt.cli import infer, session
from mamba_rt.engine.inference import Inference
from specimens import network

SCRIPT = [sys.executable, str(Path(__file__).parents[2] / "infer.py")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("infer") / "model"
    Model(network("mamba2", "cpu-f32", vocab_size=256, tie_embeddings=False), ByteTokenizer()).save(made)
    return made


@pytest.fixture(scope="module")
def model(folder):
    return mamba_rt.load(folder, device="cpu")


@pytest.fixture
def run(folder, capsys, monkeypatch, tmp_path):
    """Returns standard output, standard error, and the message or status of a failure."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, stdin=b"", source=folder):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        failure = None
        try:
            infer.main([str(source), "--device", "cpu", "--max-tokens", "8", *map(str, flags)])
        except SystemExit as stopped:
            failure = stopped.code
        return *capsys.readouterr(), failure

    return run


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def test_the_script_writes_utf8_in_an_ascii_locale(folder, model):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = "--prompt", "Grüße:", "--max-tokens", "60", "--temperature", "0.8", "--seed", "1", "--device", "cpu"
    done = subprocess.run([*SCRIPT, folder, *flags], capture_output=True, env=ascii_only, check=True)
    assert done.stdout.decode() == "Grüße:" + model.generate(["Grüße:"], 60, 0.8, seed=1)[0] + "\n"
    assert b"prefill: 7 tokens at" in done.stderr and b"decode: 60 tokens at" in done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("ending", "status"), [("pipe", 141), ("interrupt", 130)])
def test_a_closed_pipe_and_ctrl_c_end_quietly(folder, ending, status):
    flags = "--prompt", "Once", "--max-tokens", "1000000", "--device", "cpu"
    with subprocess.Popen(
        [*SCRIPT, folder, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        start = process.stdout.read(20)
        if ending == "pipe":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            assert (start + process.stdout.read()).decode().startswith("Once")
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_every_sampling_flag_counts(run, model):
    settings = {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.6, "repetition_penalty": 3, "seed": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    out, _, _ = run("--prompt", "abc", "--no-echo", "--max-tokens", 40, *flags)
    assert out == model.generate(["abc"], 40, **settings)[0] + "\n"


def test_the_reported_seed_repeats_the_text(run):
    out, err, _ = run("--prompt", "abc")
    assert run("--prompt", "abc", "--seed", err.split("seed ")[1].split(";")[0])[0] == out


def test_it_stops_at_the_end_of_text_unless_told_not_to(run, model, monkeypatch):
    (ids,) = model.generate([list(b"abc")], 8, seed=1)
    monkeypatch.setattr(ByteTokenizer, "end_of_text", ids[3])
    (stopped,), (whole,) = (
        records(run("--prompt=abc", "--seed=1", "--json", *more)[0]) for more in ([], ["--ignore-eos"])
    )
    assert (stopped["ids"], stopped["finish"], whole["ids"], whole["finish"]) == (ids[:3], "stop", ids, "length")


@pytest.mark.parametrize("data", [b"a\nb", b"\xef\xbb\xbfa\r\nb", "a\r\nb".encode("utf-16")])
def test_a_prompt_from_standard_input(run, model, data):
    assert run("--seed", 2, stdin=data)[0] == model.generate(["a\nb"], 8, seed=2)[0] + "\n"


def test_log_probabilities(run, model):
    (record,) = records(run("--prompt", "abc", "--logprobs")[0])
    np.testing.assert_allclose(record["logprobs"], model.score([[*b"abc", *record["ids"]]])[0][2:], atol=1e-4)


def test_lines_in_give_lines_out(run, model):
    Path("prompts.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\nbad \xff\r\n{three}\r\n\r\n")
    out, err, failure = run("--prompts", "prompts.txt", "--seed", 3, "--max-tokens", 300)
    first, last = (model.generate([prompt], 300, seed=3)[0] for prompt in ("one", "{three}"))
    unescaped = [line.encode("latin-1", "backslashreplace").decode("unicode_escape") for line in out.splitlines()]
    assert unescaped == [first, "", "", last] and len(first.splitlines()) > 1
    assert "line 3: the line: not UTF-8" in err and failure == "error: 1 of 3 prompts failed"


def test_json_lines_bring_their_own_settings_and_a_bad_one_loses_no_other(run, model):
    good = [
        {"prompt": "long " * 30, "max_tokens": 12, "seed": 1, "id": "first"},
        {"prompt": [1, 2, 3], "temperature": 0, "seed": None},
        {"prompt": "x", "top_k": 3, "seed": 2, "max_tokens": 0},
    ]
    bad = {
        '{"prompt": "a"': "not valid JSON",
        '{"prompt": ""}': "empty",
        '{"prompt": [999]}': "999",
        '{"prompt": "a", "temperature": -1}': "temperature",
        '{"prompt": "a", "temprature": 1}': "nearest is 'temperature'",
        '{"prompt": "a", "prompt": "b"}': "twice",
        '{"prompt": "\\ud800"}': "Unicode",
        '{"seed": 1}': "missing key 'prompt'",
        "7": "must be text",
    }
    lines = [json.dumps(good[0]), *bad, "", *map(json.dumps, good[1:])]
    out, err, failure = run("--prompts", "-", "--batch-size", 2, stdin="\n".join(lines).encode())
    first, *errors, second, third = records(out)
    assert (first["id"], first["text"]) == ("first", model.generate([good[0]["prompt"]], 12, seed=1)[0])
    assert (second["line"], second["ids"]) == (12, model.generate([[1, 2, 3]], 8, 0)[0])
    assert (third["text"], third["finish"], failure) == ("", "length", "error: 9 of 12 prompts failed")
    for number, (record, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert cause in record["error"] and f"line {number}: {record['error']}" in err


TWO_PROMPTS = {
    "array.txt": json.dumps([{"prompt": "a", "seed": 1}, "b,\nc"]).encode(),
    "indented.json.gz": gzip.compress(json.dumps([{"prompt": "a", "seed": 1}, {"prompt": "b,\nc"}], indent=2).encode()),
    "table.csv": b'Prompt;seed;logprobs\r\na;1;TRUE\r\n"b,\r\nc";;\r\n',
}


@pytest.mark.parametrize("name", TWO_PROMPTS)
def test_prompts_come_in_the_containers_that_training_reads(run, model, name):
    Path(name).write_bytes(TWO_PROMPTS[name])
    out, _, failure = run("--prompts", name, "--seed", 2)
    assert [each["text"] for each in records(out)] == model.generate(["a", "b,\nc"], 8, seed=[1, 2]) and not failure


def test_further_fields_are_ignored_with_one_note(run, model):
    line = json.dumps({"prompt": "a", "remarks": "x", "text": 1, "idx": 2})
    out, err, failure = run("--prompts", "-", "--seed", 1, stdin=f"{line}\n{line}".encode())
    assert [each["text"] for each in records(out)] == model.generate(["a"] * 2, 8, seed=1) and not failure
    assert err.count("'remarks'") == 1


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ('"max_tokens": 2000000000', "at most"),
        ('"temp": 0', "nearest is 'temperature'"),
        *((f'"id": {"[" * depth}{"]" * depth}', "nested") for depth in (100, 900, 990, 5000)),
    ],
    ids=lambda value: value[:16],
)
def test_a_line_that_asks_too_much_fails_alone(run, field, cause):
    lines = f'{{"prompt": "a", {field}}}\n{{"prompt": "b"}}'
    out, _, failure = run("--prompts", "-", stdin=lines.encode())
    bad, good = records(out)
    assert cause in bad["error"] and len(good["ids"]) == 8 and failure == "error: 1 of 2 prompts failed"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("flags", [[], ["--prompts", "-"], ["--score", "-"]])
def test_utf16_with_no_byte_order_mark_is_refused(run, flags, encoding):
    out, _, failure = run(*flags, stdin="one\ntwo\n".encode(encoding))
    assert not out and "UTF-16 with no byte order mark" in failure


def test_scoring_records_counts_what_training_learns(run, model):
    Path("a.jsonl").write_text('{"text": "abc"}\n{"prompt": "de", "completion": "fg"}')
    whole, pair = model.score(["abc", "defg"])
    [figures] = records(run("--score", "a.jsonl", "--json")[0])
    assert (figures["tokens"], figures["bytes"]) == (4, 4)
    assert figures["loss"] == pytest.approx(-np.mean([*whole, *pair[1:]]), rel=1e-5)
    Path("other.json").write_text('{"a": 1}')
    out, err, _ = run("--score", "other.json")
    assert "tokens: 7" in out and "as plain text" in err


def test_interactive_turns_build_on_each_other(run, model):
    first, second = records(run("--interactive", "--json", "--seed", 4, stdin=b"one\r\ntwo\n")[0])
    assert [first["ids"]] == model.generate([list(b"one")], 8, seed=4)
    assert [second["ids"]] == model.generate([[*b"one", *first["ids"], *b"two"]], 8, seed=4)


def test_a_document_is_read_once_and_questioned_many_times(run, model, monkeypatch):
    document = "Some facts. " * 200
    monkeypatch.setattr(session, "LONG_READ", 1000)
    assert "reading" in run("--max-tokens", 0, "--save-state", "facts", stdin=document.encode())[1]
    out, err, _ = run("--state", "facts", "--prompts", "-", "--json", "--seed", 1, stdin=b"Why?\nHow?")
    assert [each["text"] for each in records(out)] == model.generate([document + "Why?", document + "How?"], 8, seed=1)
    assert "prefill: 6 tokens" in err


def test_scoring_a_file(run, model):
    text = "Größe matters.\n" * 9
    Path("text").write_bytes(text.encode())
    ids = np.array([list(text.encode())])
    loss, _ = model.gradients(ids[:, :-1], ids[:, 1:])
    count = ids.size - 1
    figures = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2)}
    assert records(run("--score", "text", "--json")[0]) == [pytest.approx({"tokens": count, "bytes": count, **figures})]
    assert f"loss: {loss:.3f}"[:-1] in run("--score", "text")[0]

    halves, _ = model.gradients(ids[:, :-1].reshape(2, -1), ids[:, 1:].reshape(2, -1))
    assert records(run("--score", "text", "--json", "--window", count // 2)[0])[0]["loss"] == pytest.approx(halves)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt", ""], "empty"),
        ([], "empty"),
        (["--prompt", "a", "--temperature", "-1"], "'--temperature' must be at least 0"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature"),
        (["--prompt", "a", "--top-p", "1.5"], "--top-p"),
        (["--prompt", "a", "--max-tokens", "many"], "'many'"),
        (["--prompt", "a", "--seed", "-1"], "--seed"),
        (["--prompt", "a", "--stop", ""], "--stop"),
        (["--prompt", "a", "--batch-size", "0"], "--batch-size"),
        (["--prompt", "a", "--device", "tpu"], "'tpu'"),
        (["--prompt", "a", "--dtype", "f16"], "'f16'"),
        (["--prompt", "a", "--gemm", "cublas"], "needs a GPU"),
        (["--prompt", "a", "--state", "absent"], "'absent'"),
        (["--prompt", "a", "--save-state", "absent/state"], "'absent/state'"),
        (["--prompt", "a", "--window", "4"], "--score"),
        (["--prompt", "a", "--score", "a"], "not allowed with"),
        (["--promt", "a"], "--promt"),
        (["--prompts", "absent"], "'absent'"),
        (["--prompts", "-"], "no prompts"),
        (["--score", "-"], "empty"),
    ],
)
def test_bad_input_gets_one_line(run, flags, cause):
    out, err, failure = run(*flags)
    message = err + (failure if isinstance(failure, str) else "")
    assert failure and not out and cause in message and len(message.splitlines()) == 1


def test_a_missing_model_and_a_missing_tokenizer(run):
    assert "absent" in run("--prompt", "a", source="./absent")[2]
    Model(network("mamba2", "cpu-f32")).save("bare")
    assert "tokenizer" in run("--prompt", "0", source="bare")[2]
    assert "outside the vocabulary" in run("--prompt", "a", "--tokenizer", "bytes", source="bare")[2]
    assert run("--prompt", "0", "--tokenizer", "bytes", source="bare")[2] is None


def test_the_examples_run(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "document").write_text("Some facts. " * 9)
    for script, *more in (["stream.py"], ["question_a_document.py", tmp_path / "document", tmp_path / "state"]):
        monkeypatch.setattr(sys, "argv", [script, str(folder), *map(str, more)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / script))
        assert len(capsys.readouterr().out.splitlines()) == 3


def test_a_line_that_does_not_fit_in_memory_fails_alone(run, monkeypatch):
    def new_loop(inference, room, make=Inference._new_loop):
        if room.capacity > 1000:
            raise MemoryError
        return make(inference, room)

    Model(network("attention", "cpu-f32", vocab_size=256), ByteTokenizer()).save("attends")
    monkeypatch.setattr(Inference, "_new_loop", new_loop)
    lines = b'{"prompt": "a"}\n{"prompt": "b", "max_tokens": 1000000}\n{"prompt": "c"}'
    out, _, failure = run("--prompts", "-", stdin=lines, source="attends")
    first, second, third = records(out)
    assert len(first["ids"]) == len(third["ids"]) == 8 and "no memory" in second["error"]
    assert failure == "error: 1 of 3 prompts failed"
