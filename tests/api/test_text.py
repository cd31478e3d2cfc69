"""Text as a model expects it: the opening token, chats, and all that a folder brings surviving a save or a run."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import mamba_rt
import runs
from chat_models import BOS, END_OF_TURN, EOS, GENERATION, HELLO, HELLO_TEXT, TEMPLATE, chat_model
from checkpoints import GOLDEN, HYBRIDS, assert_refused
from mamba_rt.cli import infer
from mamba_rt.data.corpus import Corpus
from mamba_rt.data.listing import find
from mamba_rt.data.token_files import FLAG_BITS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def model(folder):
    return mamba_rt.load(folder, "cpu")


@pytest.fixture
def command(folder, capsys, monkeypatch):
    def run(*flags, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        infer.main([str(folder), "--device", "cpu", "--max-tokens", "6", "--temperature", "0", *map(str, flags)])
        return capsys.readouterr().out

    return run


def greedy(model, ids):
    return model.decode(model.generate([ids], 6, 0)[0])


def assert_brings_everything(saved):
    again = mamba_rt.load(saved, "cpu")
    assert (again.stop_ids, again.encode("", bos=True)) == ([END_OF_TURN, EOS], [BOS])
    assert Path(saved, "chat_template.jinja").read_text() == TEMPLATE
    assert Path(saved, "special_tokens_map.json").exists()
    generation = json.loads(Path(saved, "generation_config.json").read_text())
    assert generation | {"eos_token_id": generation["eos_token_id"][:1]} == GENERATION


def test_a_text_that_starts_a_sequence_gets_one_bos(model, folder):
    assert model.encode("ab") == [97, 98]
    assert model.encode("ab", bos=True) == model.encode("<s>ab", bos=True) == [BOS, 97, 98]
    state = model.read(["ab", "<s>ab", [97, 98]])
    assert list(state.lengths) == [3, 3, 2]
    assert list(model.read(["c"], state[0]).lengths) == [4]
    np.testing.assert_array_equal(model.score(["ab"]), model.score([[BOS, 97, 98]]))
    assert model.generate(["ab"], 6, 0) == [greedy(model, [BOS, 97, 98])] != [greedy(model, [97, 98])]
    assert model.generate(["c"], 6, 0, state=state[0]) == [greedy(model, [BOS, 97, 98, 99])]
    assert mamba_rt.load(folder, "cpu", bos=False).generate(["ab"], 6, 0) == [greedy(model, [97, 98])]


def test_chat_continues_the_template_and_stops_at_the_models_end_ids(model, monkeypatch):
    reply = greedy(model, model.encode(HELLO_TEXT))
    assert model.chat([HELLO, HELLO], [6, 2], 0) == [reply, reply[:2]]
    assert model.chat([HELLO], 6, 0, stop=reply[0]) == [""]
    monkeypatch.setattr(model._source, "stop_ids", (ord(reply[3]),))
    assert model.chat([HELLO], 6, 0) == [reply.partition(reply[3])[0]]
    assert_refused(lambda: model.chat(HELLO), "list of conversations")
    assert_refused(lambda: mamba_rt.load(GOLDEN / "mamba2-hf", "cpu", tokenizer="bytes").chat([HELLO]), "no chat")


def test_the_command_chats(model, command):
    system = [{"role": "system", "content": "Be brief"}]
    [first] = model.chat([system + HELLO], 6, 0)
    [second] = model.chat([[*system, *HELLO, {"role": "assistant", "content": first}, *HELLO]], 6, 0)
    assert command("--chat", "--system", "Be brief", stdin="Hello\n\nHello\n") == f"{first}\n{second}\n"
    [reply] = model.chat([HELLO], 6, 0)
    assert command("--chat", "--prompt", "Hello") == command("--chat", "--prompts", "-", stdin="Hello") == f"{reply}\n"
    result = json.loads(command("--prompts", "-", stdin=json.dumps({"messages": HELLO})))
    assert (result["messages"], result["text"]) == (HELLO, reply)
    with pytest.raises(SystemExit, match="--chat does not go with --score"):
        command("--chat", "--score", "-")


@pytest.mark.parametrize(("flags", "text", "opening"), [([], "ab", BOS), ([], "<s>ab", BOS), (["--no-bos"], "ab", 258)])
def test_the_command_scores_after_the_bos(model, command, flags, text, opening):
    figures = json.loads(command("--score", "-", "--json", *flags, stdin=text))
    assert (figures["tokens"], figures["bytes"]) == (2, 2)
    assert figures["loss"] == pytest.approx(-model.score([[opening, 97, 98]])[0].mean())


def test_everything_survives_saving_in_any_order_of_dialects(command, folder, tmp_path):
    command("--save-model", tmp_path / "ours")
    mamba_rt.load(tmp_path / "ours", "cpu").save(tmp_path / "back", "transformers")
    command("--save-model", tmp_path / "direct", "--dialect", "transformers")
    for name in ("ours", "back", "direct"):
        assert_brings_everything(tmp_path / name)
    configs = [
        json.loads((each / "config.json").read_text()) for each in (folder, tmp_path / "back", tmp_path / "direct")
    ]
    assert configs[0] == configs[1] == configs[2]
    mamba_rt.load(GOLDEN / "mamba2-hf", "cpu", tokenizer="bytes").save(tmp_path / "ours")
    assert not (tmp_path / "ours/chat_template.jinja").exists()


def test_each_training_document_gets_one_bos(model, tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "<s>b"}\n{"prompt": "c", "completion": "d"}\n')
    expected = {True: "<s>a</s><s>b</s><s>cd</s>", False: "a</s><s>b</s>cd</s>"}
    for bos, text in expected.items():
        corpus = Corpus(find(["a.jsonl"]), model._inference.tokenizer, 259, bos=bos)
        assert model.decode(corpus.codes(np.arange(corpus.length)) >> FLAG_BITS) == text


def test_a_run_keeps_what_its_init_brought_and_one_from_before_the_bos_resumes(folder, tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    for out, more in {"with": "", "without": "data.bos=false"}.items():
        runs.train(f"init={folder} out={out} train.save_every=3 {more}")
    assert runs.metrics("with") != runs.metrics("without")
    assert_brings_everything("with")
    assert json.loads(Path("with/config.json").read_text()) == json.loads((folder / "config.json").read_text())

    # As version 0.1 left it: no mark on the digest, and no 'data.bos'.
    whole = runs.metrics("without")
    first, last = sorted(Path("without/checkpoints").iterdir())
    last.rename("dropped")
    for name, text in {"progress.json": '"2:', "config.yaml": "  bos: false\n"}.items():
        (first / name).write_text((first / name).read_text().replace(text, '"' if name == "progress.json" else ""))
    runs.train(f"init={folder} out=without train.save_every=3 --resume")
    assert runs.metrics("without") == whole


@pytest.mark.parametrize("case", HYBRIDS)
def test_each_family_takes_lora_and_is_then_quantised(case, tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    np.tile(np.arange(8, dtype=np.uint16), 99).tofile("ids.bin")
    runs.train(f"init={GOLDEN / case} out=run data.path=ids.bin finetune.lora_rank=2 train.steps=16")
    assert json.loads(Path("run/config.json").read_text()) == json.loads((GOLDEN / case / "config.json").read_text())
    mamba_rt.load("run", "cpu", quantize="int8").save("int8")
    ids = [list(range(8)) * 2]
    before, after, rounded = (
        -mamba_rt.load(each, "cpu").score(ids)[0].mean() for each in (GOLDEN / case, "run", "int8")
    )
    assert after < 0.95 * before and rounded == pytest.approx(after, rel=0.02)
