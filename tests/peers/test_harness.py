"""The real lm-evaluation-harness, on small local tasks."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from chat_models import BOS, HELLO, HELLO_TEXT, TEMPLATE, chat_model
from mamba_rt import Model, load
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from specimens import network

ROOT = Path(__file__).parents[2]
HAS_HARNESS = importlib.util.find_spec("lm_eval") is not None
QUESTIONS = ["Why is the sky", "Größe:", "x" * 70]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
# Listing the harness's thousands of own tasks would take most of this test's time.
WITHOUT_ITS_TASKS = """
import functools
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
"""


def harness(*flags, cache, prelude=WITHOUT_ITS_TASKS):
    """`python -m mamba_rt.harness`, after the code in `prelude`."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(cache)}
    code = f"{prelude}\nimport runpy; runpy.run_module('mamba_rt.harness', run_name='__main__', alter_sys=True)"
    command = [sys.executable, "-c", code, *map(str, flags)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | offline, capture_output=True, encoding="utf-8")


@pytest.mark.skipif(not HAS_HARNESS, reason="needs lm-eval")
def test_the_harness_gets_the_models_own_numbers(tmp_path):
    net = network("mamba2", "cpu-f32", vocab_size=256, tie_embeddings=False)
    head = net.parameters.read("lm_head.weight")
    net.parameters.write("lm_head.weight", head * (np.arange(256) // 32 == 3)[:, None])  # so that it writes letters
    model = Model(net, ByteTokenizer())
    model.save(tmp_path / "model")

    def logprob(context, continuation):
        ids = np.array(model.encode(context + continuation))
        logits = model.forward([ids[:-1]])[0][0].astype(np.float64)
        each = logits[np.arange(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(axis=1))
        return each[len(model.encode(context)) - 1 :].sum()

    answers = model.generate(QUESTIONS, 6, 0)
    rows = [{"question": q, "answer": a, "choices": [a, "NO!"]} for q, a in zip(QUESTIONS, answers, strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    for name, keys in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **data, **keys}))

    flags = "--model", "mamba-rt", "--model_args", f"pretrained={tmp_path / 'model'}", "--device", "cpu"
    tasks = ",".join(str(tmp_path / f"{name}.yaml") for name in TASKS)
    done = harness(*flags, "--tasks", tasks, "--output_path", tmp_path / "out", "--log_samples", cache=tmp_path)
    assert done.returncode == 0, done.stderr

    results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]
    nats = -sum(logprob("\n", question) for question in QUESTIONS)
    assert results["read"]["bits_per_byte,none"] == pytest.approx(nats / math.log(2) / len("".join(QUESTIONS).encode()))
    assert results["write"]["exact_match,none"] == 1
    samples = next(tmp_path.rglob("samples_choose_*.jsonl")).read_text(encoding="utf-8").splitlines()
    for row, sample in zip(rows, map(json.loads, samples), strict=True):
        totals, greedy = zip(*sample["filtered_resps"], strict=True)
        assert list(map(float, totals)) == pytest.approx([logprob(row["question"], each) for each in row["choices"]])
        assert list(map(str, greedy)) == ["True", "False"]


def test_without_the_harness_one_line_says_what_to_install(tmp_path):
    done = harness(cache=tmp_path, prelude="import sys; sys.modules['lm_eval'] = None")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "mamba-rt[eval]" in done.stderr


@pytest.mark.skipif(not HAS_HARNESS, reason="needs lm-eval")
def test_the_harness_gets_the_bos_and_the_chat_template(tmp_path):
    from mamba_rt.harness import HarnessModel

    model = load(chat_model(tmp_path), "cpu")
    adapter = HarnessModel(model)
    assert adapter.apply_chat_template(HELLO) == HELLO_TEXT
    assert adapter.apply_chat_template(HELLO, add_generation_prompt=False) == "<s>user: Hello"
    assert adapter.chat_template(True) == TEMPLATE and adapter.tokenizer_name.isalnum()

    [logprobs] = model.score([[BOS, 97, 98]])
    pairs = [SimpleNamespace(args=pair) for pair in [("a", "b"), ("<s>a", "b"), ("", "ab")]]
    totals = [total for total, _ in adapter.loglikelihood(pairs, disable_tqdm=True)]
    assert totals == pytest.approx([logprobs[1], logprobs[1], logprobs.sum()])
    assert adapter.loglikelihood_rolling([SimpleNamespace(args=["ab"])], True) == pytest.approx([logprobs.sum()])
