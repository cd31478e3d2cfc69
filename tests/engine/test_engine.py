"""The public engine: its outputs, its settings, its limits and its threads."""

import threading

import numpy as np
import pytest

from backends import assert_close
from mamba_rt import Engine, MambaError, Model, SamplingParams
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from serving import Allowing, drain, new_engine
from specimens import model, network, tokens

KERNELS = ["cpu-f32", "emulator-f32", "cuda-f32"]


def test_a_request_gets_what_generate_gives_as_ids_or_text():
    specimen = Model(network("mamba2", "cpu-f32", vocab_size=256, tie_embeddings=False), ByteTokenizer())
    engine, params = Engine(specimen, 2), SamplingParams(9, top_p=0.9, seed=1)
    added = engine.add("abc", params), engine.add(list(b"abc"), params), engine.add(list(b"abc"), params, text=True)
    first, second, third = map(drain(engine).get, added)
    assert [first.text, second.ids] == specimen.generate(["abc", list(b"abc")], 9, top_p=0.9, seed=1)
    assert (second.text, third.text, first.finish, first.prompt_tokens) == (None, first.text, "length", 3)
    assert engine.stats[:2] == (0, 0) and (engine.stats.finished, engine.stats.new_tokens) == (3, 27)


@pytest.mark.parametrize("name", KERNELS)
def test_the_likeliest_tokens_and_the_prompts_scores_follow_the_logits(name):
    specimen, prompt = model("mamba2", name, n_layer=1), tokens(70).tolist()
    engine = new_engine(specimen, 2, prefill_tokens=64)
    params = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": True}
    added = [engine.add(prompt, SamplingParams(count, **params)) for count in (4, 0)]
    reply, echo = map(drain(engine).get, added)

    ids = prompt + reply.ids
    logits = specimen.forward([ids])[0][0, :-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert_close(reply.prompt_logprobs + reply.logprobs, expected[np.arange(73), ids[1:]], name)
    top = reply.prompt_top_logprobs + reply.top_logprobs
    assert [list(each) for each in top] == np.argsort(-expected[:, :61])[:, :3].tolist()
    assert_close([list(each.values()) for each in top], -np.sort(-expected[:, :61])[:, :3], name)
    assert (echo.ids, echo.finish, echo.prompt_logprobs) == ([], "length", reply.prompt_logprobs)


@pytest.mark.parametrize("name", KERNELS)
def test_bias_and_penalties_follow_their_formula(name):
    specimen, ids, bias = model("mamba2", name, n_layer=1), [5, 5], {5: 9.0, 6: 8.0, 7: -100}
    (new,) = specimen.generate([ids], 12, 0, presence_penalty=1.5, frequency_penalty=0.75, logit_bias=bias)
    for step, logits in enumerate(specimen.forward([ids + new])[0][0, 1:-1, :61]):
        counts = np.bincount(new[:step], minlength=61)
        logits[list(bias)] += list(bias.values())
        assert new[step] == np.argmax(logits - 1.5 * (counts > 0) - 0.75 * counts)
    assert len(set(new)) > 1


@pytest.mark.parametrize("name", KERNELS)
def test_a_constraint_holds_for_its_request_and_its_failure_ends_no_other(name):
    specimen, params = model("mamba2", name, n_layer=1), SamplingParams(6, seed=1)
    engine = new_engine(specimen, 4)
    cycle = Allowing(lambda output: [len(output) % 3 + 40])
    stuck, broken = Allowing(lambda output: [] if output else [1]), Allowing(lambda output: [1 // (2 - len(output))])
    added = [engine.add([1, 2], params, constraint=each) for each in (cycle, stuck, broken, None)]
    held, empty, raised, free = map(drain(engine).get, added)
    assert held.ids == [40, 41, 42] * 2 and [free.ids] == specimen.generate([[1, 2]], 6, seed=1)
    assert (empty.ids, empty.finish, empty.error) == ([1], "error", "the constraint failed: it allows no token")
    assert raised.ids == [0, 1] and "by zero" in raised.error and engine.stats.failed == 2

    cycle.advance = lambda token: True  # says that the output is complete
    added = engine.add([1, 2], params, constraint=cycle)
    complete = drain(engine)[added]
    assert (complete.ids, complete.finish) == ([40], "stop")


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-bf16", "cuda-bf16"])
def test_logits_that_are_not_finite_end_one_request_and_leave_nothing_behind(name):
    net = network("attention", name, tie_embeddings=False)
    table = net.parameters.read("backbone.embedding.weight")
    table[60] = np.nan
    net.parameters.write("backbone.embedding.weight", table)
    specimen, params = Model(net), SamplingParams(3, seed=1, logit_bias={60: -100})
    engine = new_engine(specimen, 2, max_length=128, cached_prefixes=0)
    added = [engine.add(prompt, params) for prompt in ([60] * 70, [1, 2], [1, 2], [1, 2])]
    bad, *good = map(drain(engine).get, added)
    assert bad.finish == "error" and "not finite" in bad.error
    assert [(each.ids, each.finish) for each in good] == [(good[0].ids, "length")] * 3


def test_a_long_prompt_is_read_between_the_steps_of_the_others():
    engine = Engine(model("mamba2", "cpu-f32", n_layer=1), 3, prefill_tokens=128)
    talker = engine.add([1], SamplingParams(1000))
    engine.add(tokens(4000), SamplingParams(1))
    short = engine.add(tokens(20), SamplingParams(1))
    steps = [[output.request_id for output in engine.step()] for _ in range(8)]
    assert all(talker in step for step in steps) and any(short in step for step in steps)


def test_an_aborted_request_is_silent_and_frees_its_place():
    engine = Engine(model("attention", "cpu-f32"), 1, max_length=1024)
    running, waiting, last = (engine.add([1], SamplingParams(count)) for count in (999, 999, 2))
    assert engine.stats.waiting == 3
    engine.step()
    for each in (running, waiting, waiting, 77):
        engine.abort(each)
    assert list(drain(engine)) == [last]
    assert (engine.stats.aborted, engine.stats.used_pages, engine.wait(0)) == (2, 0, False)


def test_threads_add_and_abort_while_one_steps():
    specimen, params = model("mamba2", "cpu-f32", n_layer=1), SamplingParams(5, 0)
    engine, kept = Engine(specimen, 4), []

    def client():
        for _ in range(10):
            engine.abort(engine.add([2], SamplingParams(10**6)))
            kept.append(engine.add([1], params))

    clients, results = [threading.Thread(target=client) for _ in range(3)], {}
    for each in clients:
        each.start()
    while any(each.is_alive() for each in clients) or engine.busy:
        results |= drain(engine) if engine.wait(0.01) else {}
    assert [results[each].ids for each in kept] == specimen.generate([[1]], 5, 0) * 30


def test_a_request_goes_on_from_a_state():
    specimen, ids = model("attention", "cpu-f32"), tokens(150)
    engine, state = Engine(specimen, 2, max_length=256), specimen.read([ids[:70]])
    added = [engine.add(ids[70:], SamplingParams(4, 0), state) for _ in range(3)]
    assert [each.ids for each in map(drain(engine).get, added)] == specimen.generate([ids], 4, 0) * 3


def test_new_weights_void_prefixes_states_and_what_was_read():
    net, prompt, params = network("mamba2", "cpu-f32", tie_embeddings=False), tokens(70), SamplingParams(6, 0)
    specimen = Model(net)
    engine, state = Engine(specimen), specimen.read([prompt])
    running = engine.add(prompt, params)
    (first,) = engine.step()
    key = "backbone.layers.0.mixer.in_proj.weight"
    net.parameters.write(key, -net.parameters.read(key))
    engine.weights_changed()
    assert engine.stats.cached_prefixes == 0
    assert [drain(engine)[running].ids] == specimen.generate([[*prompt, *first.ids]], 5, 0)
    with pytest.raises(MambaError, match="another model"):
        engine.add([1], params, state)


def test_the_budget_decides_how_much_runs_at_a_time():
    specimen = model("attention", "cpu-f32")
    engine = Engine(specimen, 64, memory=0.002, max_length=128)
    cache = engine._loop.runner.cache
    assert 1 < engine.max_sequences < 64 and engine.max_length == 128
    assert cache.states.nbytes + sum(pool.nbytes for pool in cache._pools.values()) <= 0.002 * 2**30
    assert Engine(specimen, 64, memory=1e308, max_length=128).max_sequences == 64
    with pytest.raises(MambaError, match=r"one sequence needs .* lower 'max_length'"):
        Engine(specimen, memory=0.002, max_length=10**6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "must not be empty"),
        ({"prompt": [1] * 113}, "come to 129, and the limit is 128"),
        ({"params": {"top_k": 1}}, "must be a SamplingParams"),
        ({"params": SamplingParams(top_p=0)}, "'top_p' must be above 0"),
        ({"params": SamplingParams(top_logprobs=21)}, "'top_logprobs' must be from 0 to 20"),
        ({"params": SamplingParams(logit_bias={61: 1})}, "id 61 in 'logit_bias' is outside"),
        ({"params": SamplingParams(logit_bias={1: np.inf})}, "'logit_bias' must be from -100 to 100"),
        ({"constraint": print}, "must have the methods"),
        ({"text": True}, "no tokenizer"),
    ],
)
def test_a_bad_request_is_refused_when_it_is_added(arguments, message):
    engine = Engine(model("mamba2", "cpu-f32"), 1, max_length=128)
    with pytest.raises(MambaError, match=message):
        engine.add(**{"prompt": [1]} | arguments)
    assert not engine.busy
