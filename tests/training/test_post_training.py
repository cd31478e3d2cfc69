"""Fine-tuning on examples, and DPO, from train.py."""

import json
import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from backends import assert_close, backend
from chat_models import chat_model
from checkpoints import GOLDEN
from mamba_rt import Trainer, load
from mamba_rt.cli import commands, infer
from mamba_rt.training.config_file import read_settings
from mamba_rt.utils.resources import shipped
from runs import assert_same_run, metrics, move_in, refusal, train

CHAT = "init=model data.path=chat.jsonl train.seq_len=128"
DPO = "init=model data.path=pairs.jsonl train.seq_len=256 dpo.beta=0.5"
PAIRS = [{"prompt": f"{number}?", "chosen": "yes" * (number % 3 + 1), "rejected": "no"} for number in range(12)]


def write(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def exchange(question, *reply):
    return [{"role": "user", "content": question}, *({"role": "assistant", "content": each} for each in reply)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)
    chat_model(tmp_path / "model")
    write("chat.jsonl", [{"messages": exchange(str(number), "ok")} for number in range(20)])
    write("pairs.jsonl", PAIRS)


def test_a_model_learns_to_reply_and_to_stop_with_a_new_template_and_token(capsys):
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}<over>{% endfor %}"
    Path("t.jinja").write_text(turns + "{{ 'assistant:' if add_generation_prompt }}")
    keys = f"{CHAT} data.chat_template=t.jinja added_tokens=<over> train.epochs=8 finetune.lora_rank=4 optim.lr=3e-2"
    advice = refusal(f"out=run {keys}").split('"')[1].replace(" ", "")
    train(f"out=run {keys} {advice} sample.prompt=hi sample.temperature=0")
    assert "user:hi<over>assistant:ok\n" in capsys.readouterr().out
    assert metrics("run")[-1]["step"] == 8 * 9 // 2
    for model in load("run", "cpu"), load("model", "cpu", adapter="run/adapter"):
        assert model.encode("<over>") == [259] and model.vocab_size == 260
        assert model.chat([exchange("5")], temperature=0) == ["ok"]


def test_the_example_runs_with_the_shipped_config(capsys):
    example = runpy.run_path(str(shipped("examples") / "json_answers.py"))
    example["write"]("answers.jsonl")
    train("init=model data.path=answers.jsonl device=cpu train.seq_len=1024 sample.max_tokens=0 out=run", "sft")
    example["test"]("model", "run/adapter")
    out = capsys.readouterr().out
    assert "46 examples" in out and "for more steps" in out and "of 10 replies are JSON" in out


def test_a_new_token_takes_a_spare_row():
    train("out=base model.vocab_size=256 model.pad_vocab_size_multiple=100 train.steps=1")
    train("out=run init=base added_tokens=make train.steps=1 optim.lr=1e-12")
    before, after = (Trainer(name, "cpu").weights()["backbone.embedding.weight"] for name in ("base", "run"))
    assert_close(after, before, "cpu-f32")
    assert load("run", "cpu").encode("make") == [256]


def test_the_loss_is_that_of_each_example_alone(capsys):
    train(f"out=run {CHAT} data.val_path=chat.jsonl train.eval_tokens=1e6 train.steps=1")
    model = load("run", "cpu")
    scores = model.score([f"<s>user: {number}<end>assistant: ok<end>" for number in range(20)])
    expected = pytest.approx(-np.mean([each[-3:] for each in scores]), rel=1e-5)
    assert metrics("run")[-1]["val_loss"] == expected
    capsys.readouterr()
    infer.main(["run", "--score", "chat.jsonl", "--json", "--device", "cpu"])
    assert json.loads(capsys.readouterr().out)["loss"] == expected


def test_what_is_left_out_is_counted_and_can_be_shown(capsys):
    write("chat.jsonl", [{"messages": exchange(*texts)} for texts in [("a", "b"), ("a",), ("a", "b" * 200)] * 3])
    train(f"out=run {CHAT} train.epochs=5 train.steps=1")
    train(f"{CHAT} --show 1")
    train(f"{DPO} --show 2")
    out = capsys.readouterr().out
    assert "left out 3 of the 9 examples of 'chat.jsonl', such as number 2: nothing to learn" in out
    assert "such as number 3: too long for 'train.seq_len', which would have to be 220" in out
    assert "2 examples (4 scored tokens in 1 row) to train on, 1 example held out" in out and "steps: 1 of" in out
    assert "\n<s>user: a<end>assistant: ⟦b<end>⟧\n" in out and "<s>1?⟦yesyes</s>⟧\nrejected 2: " in out


def test_a_step_with_nothing_to_score_logs_no_loss(capsys):
    write("long.jsonl", [{"prompt": "?" * 90, "completion": "!"}] * 20)
    train("out=run data.path=long.jsonl train.steps=12 train.eval_every=1 train.eval_tokens=1e6")
    losses = [record.get("loss") for record in metrics("run")]
    assert None in losses and any(losses) and 0 not in losses
    assert "cut into windows, since most are longer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.path=idle.jsonl train.seq_len=64", "'idle.jsonl' has nothing to learn"),
        ("data.path=idle.jsonl data.packing=windows", "'idle.jsonl' has nothing to learn"),
        (f"{CHAT} train.seq_len=8", "they need 22 to 23 tokens"),
        (f"{CHAT} --show 21", "there is no example 21"),
        (f"{CHAT} data.chat_template=gone.jinja", "gone.jinja"),
        (f"{CHAT} data.chat_template=chatml", "is 'plain', a Jinja file"),
        (f"{CHAT} dpo.beta=1", "line 1: a record needs 'chosen' and 'rejected'"),
        ("init=model dpo.beta=1", "'book.txt' has no records"),
        ("data.path=chat.jsonl", "set data.chat_template=plain"),
        ("data.path=pairs.jsonl dpo.beta=1", "missing key 'init'"),
        ("data.weights=[1,2]", "a number for each"),
        ("data.packing=whole train.carry_state=true", "cannot be used with"),
    ],
)
def test_data_that_cannot_serve_is_refused_before_the_start(keys, message):
    write("idle.jsonl", [{"prompt": "a question", "completion": ""}] * 9)
    assert message in refusal(f"out=run {keys}")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "keys",
    [
        f"{CHAT} data.path=[chat.jsonl,book.txt] data.weights=[2,1]",
        DPO,
        f"{DPO} finetune.lora_rank=2 finetune.quantize=int8",
        *(f"{keys} device=cuda" for keys in (CHAT, DPO, f"{DPO} finetune.lora_rank=2")),
    ],
)
def test_a_run_resumes_bit_for_bit(keys):
    backend("cuda-bf16" if "cuda" in keys else "cpu-f32")
    train(f"out=run {keys} train.save_every=3")
    shutil.copytree("run", "resumed")
    shutil.rmtree("resumed/checkpoints/step-0000000006")
    train(f"out=resumed {keys} train.save_every=3 --resume")
    assert_same_run("run", "resumed")
    if "dpo" in keys:
        first, *_, last = metrics("run")
        assert first["loss"] == pytest.approx(math.log(2)) and last["val_loss"] < 0.5 and last["val_accuracy"] == 1
        assert "'init' was model" in refusal(f"out=run {keys} init=resumed --resume")


@pytest.mark.parametrize("keys", ["", "finetune.lora_rank=2"])
def test_dpo_is_planned_for_a_gpu(keys, capsys):
    train(f"{DPO} device=cuda --dry-run {keys}")
    assert "planned GPU memory" in capsys.readouterr().out


def test_dpo_has_the_loss_and_the_gradients_of_its_formula_in_pytorch():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    base = GOLDEN / "hybrids/llama"
    pairs = [{"prompt": "12" * n, "chosen": "3" * (9 - n), "rejected": "45"} for n in range(1, 9)]
    write("pairs.jsonl", pairs)
    keys = f"{DPO} init={base} tokenizer=bytes dtype=f32 data.val_fraction=0 train.accumulate=2"
    recipe = commands.recipe_for(read_settings("tiny.yaml", keys.split()))
    step = commands._reserve(recipe)
    commands._start_afresh(recipe, step)
    parameters, random = step.network.parameters, np.random.default_rng(0)
    for name, shape in parameters.shapes.items():
        parameters.write(name, parameters.read(name) + random.normal(0, 0.02, shape))
    recipe.save_model(Path("moved"), parameters)
    losses = [part() for part in step.passes(1, next(commands.steps_after(0, step, recipe.open_data())))]

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in ("moved", base))

    def logprob(model, prompt, reply):
        ids = torch.tensor(list((prompt + reply).encode()))
        return model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[-len(reply) :].sum()

    def gain(pair, side):
        return logprob(policy, pair["prompt"], pair[side]) - logprob(reference, pair["prompt"], pair[side]).detach()

    margins = torch.stack([gain(pair, "chosen") - gain(pair, "rejected") for pair in pairs])
    loss = -torch.nn.functional.logsigmoid(0.5 * margins).mean()
    loss.backward()
    assert margins.abs().max() > 0.5 and np.concatenate(losses).mean() == pytest.approx(loss.item(), rel=1e-5)
    gradients = recipe.init.as_stored(parameters.take_gradients())
    for name, values in policy.named_parameters():
        assert_close(gradients[name], values.grad.numpy(), "cpu-f32", name)
