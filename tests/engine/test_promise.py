"""A request with a seed gets the same tokens and log-probabilities under any schedule."""

import dataclasses

import numpy as np
import pytest

from backends import assert_same_bits
from mamba_rt import Engine, MambaError, SamplingParams
from serving import Allowing, drain, gather, new_engine
from specimens import model, tokens

# The reference backend rounds by the batch, but in f64 too little to change a token.
RUNS = [
    *((case, "cpu-f64", 24) for case in ("mamba1", "mamba2", "mamba3", "attention", "dragon")),
    *((case, "cpu-f32", 24) for case in ("mamba1", "mamba3", "attention", "moe")),
    *((case, "emulator-bf16", 9) for case in ("mamba3", "attention")),
    *((case, "cuda-bf16", 60) for case in ("mamba1", "mamba3", "attention")),
]
SPECULATING = [
    *((case, "cpu-f32") for case in ("mamba1", "mamba2-odd", "mamba3-odd")),
    *((case, "emulator-bf16") for case in ("mamba1", "mamba2-odd", "mamba3-odd")),
    ("mamba2-tiles", "hopper-bf16"),
    *((case, "cuda-bf16") for case in ("mamba1", "mamba2-130m", "mamba3-odd")),
]


def random_job(random):
    """Prompts often begin alike. Returns the prompt, its settings, and whether it has a constraint."""
    opening = tokens(150, seed=random.integers(2))[: random.choice([0, 70, 150])]
    prompt = [*opening, *random.integers(0, 61, random.choice([1, 2, 30, 57]))]
    choices = {
        "temperature": [0, 0.7, 1],
        "top_p": [1, 0.8],
        "repetition_penalty": [1] * 5 + [1.3],
        "frequency_penalty": [0] * 5 + [0.3],
        "presence_penalty": [0] * 5 + [0.7],
        "logit_bias": [None, {3: 2.1}],
        "stop_ids": [(), (), (7,)],
        "top_logprobs": [0] * 7 + [2],
        "prompt_logprobs": [False] * 7 + [True],
    }
    settings = {name: values[random.integers(len(values))] for name, values in choices.items()}
    params = SamplingParams(int(random.integers(1, 40)), seed=int(random.integers(99)), logprobs=True, **settings)
    return prompt, params, random.random() < 0.1


def add(engine, job):
    prompt, params, is_constrained = job
    constraint = Allowing(lambda output: range(sum(output) % 5, 61, 5)) if is_constrained else None
    return engine.add(prompt, params, constraint=constraint)


class Hearsay:
    """A drafter that knows the answers, by prompt and seed, and gets a quarter of their tokens wrong."""

    def __init__(self, answers):
        self.answers, self.random = answers, np.random.default_rng(0)

    def has_guess(self, running):
        return self.random.random() < 0.7

    def draft(self, batch, counts):
        drafts = []
        for request, count in zip((each.request for each in batch), counts, strict=True):
            answer = self.answers.get((tuple(request.prompt), request.sampling.seed), [])
            following = answer[len(request.output) :][:count]
            drafts.append([token if self.random.random() < 0.75 else (token + 1) % 61 for token in following])
        return drafts


def crowded_engine(specimen, pages, **options):
    """Four sequences at a time, with so many pages between them."""
    roomy = new_engine(specimen, 4, max_length=256, cached_prefixes=3, prefill_tokens=128, **options)
    room = roomy._loop.room
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mamba_rt.engine.budget.room_for", lambda *_: room._replace(pages=min(pages, room.pages)))
        return new_engine(specimen, prefill_tokens=128, **options)


def assert_same(found, expected, name):
    assert (found.ids, found.finish) == (expected.ids, expected.finish)
    for field in ("logprobs", "prompt_logprobs", "top_logprobs"):
        values = [getattr(each, field) or [] for each in (found, expected)]
        if field == "top_logprobs":
            values = [[list(top.items()) for top in each] for each in values]
        np.testing.assert_allclose(*values, atol=1e-5) if name == "cpu-f64" else assert_same_bits(*values)


@pytest.mark.parametrize(("case", "name", "count"), RUNS)
def test_a_random_schedule_changes_no_answer(case, name, count):
    specimen, random = model(case, name), np.random.default_rng(24)  # its first jobs include every kind
    jobs = [random_job(random) for _ in range(count)]
    lone = new_engine(specimen, 1, max_length=256, cached_prefixes=0)
    added = [add(lone, job) for job in jobs]
    alone = list(map(drain(lone).get, added))

    engine, results, added = crowded_engine(specimen, pages=6, speculate=0 if case == "dragon" else 3), {}, []
    engine._loop.decoder.decode_steps = min(engine._loop.decoder.decode_steps, 3)  # or the replies end too soon
    if speculator := engine._loop.speculator:
        speculator.drafter = Hearsay(
            {(tuple(job[0]), job[1].seed): own.ids for job, own in zip(jobs, alone, strict=True)}
        )
    while len(added) < count or engine.busy:
        for job in jobs[len(added) :][: random.poisson(0.7)]:
            added.append(add(engine, job))
        if random.random() < 0.1 and len(added) < count:
            passer_by = add(engine, random_job(random))
            gather(results, engine.step())
            engine.abort(passer_by)
        gather(results, engine.step())

    for request_id, expected in zip(added, alone, strict=True):
        assert_same(results[request_id], expected, name)
    assert engine.stats.cache_hits and engine.stats.running == engine.stats.waiting == 0
    if case != "dragon" and count > 20:  # in the emulator's few requests, there may be no step fit for drafts
        assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens
    engine.weights_changed()
    assert engine.stats.used_pages == 0


@pytest.mark.parametrize("name", ["cpu-f64", "emulator-bf16", "cuda-bf16"])
def test_requests_that_outgrow_the_pages_take_turns(name):
    specimen = model("attention", name)
    params = SamplingParams(12, logprobs=True, presence_penalty=0.7, frequency_penalty=0.3, repetition_penalty=1.2)
    engine = crowded_engine(specimen, pages=5)
    jobs = [(tokens(57, seed=seed), dataclasses.replace(params, seed=seed), seed == 2) for seed in range(3)]
    alone = [drain(engine)[each] for each in (add(engine, job) for job in jobs)]
    added = [add(engine, job) for job in jobs]
    for found, expected in zip(map(drain(engine).get, added), alone, strict=True):
        assert_same(found, expected, name)
    assert engine.stats.preemptions


def test_short_remainders_that_wait_for_a_fuller_pass_are_read_in_the_end():
    specimen = model("mamba2", "cpu-f64", n_layer=1)
    prompts, lengths = [tokens(66 + seed, seed=seed).tolist() for seed in range(24)], [*range(3, 27)]
    engine, waits = Engine(specimen, 16), []
    may_wait = engine._loop._may_wait
    engine._loop._may_wait = lambda readings: waits.append(may_wait(readings) and bool(readings)) or waits[-1]
    added = [
        engine.add(prompt, SamplingParams(length, seed=1)) for prompt, length in zip(prompts, lengths, strict=True)
    ]
    assert [each.ids for each in map(drain(engine).get, added)] == specimen.generate(prompts, lengths, seed=1)
    assert any(waits)


@pytest.mark.parametrize(("case", "name"), SPECULATING)
def test_speculation_across_the_ends_of_chunks_changes_no_answer(case, name):
    specimen, prompts = model(case, name), [tokens(40).tolist(), [5]]
    engine, params = new_engine(specimen, 2, max_length=128, speculate=4), SamplingParams(36, seed=1, logprobs=True)
    plain = new_engine(specimen, 2, max_length=128)
    added = [plain.add(prompt, params) for prompt in prompts]
    expected = list(map(drain(plain).get, added))
    answers = {(tuple(prompt), 1): own.ids for prompt, own in zip(prompts, expected, strict=True)}
    engine._loop.speculator.drafter, engine._loop.decoder.decode_steps = Hearsay(answers), 1
    added = [engine.add(prompt, params) for prompt in prompts]
    for found, wanted in zip(map(drain(engine).get, added), expected, strict=True):
        assert_same(found, wanted, name)
    assert 10 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


@pytest.mark.parametrize(
    ("case", "small", "name"),
    [
        ("mamba2", "mamba2", "cpu-f32"),
        ("attention", "attention", "cpu-f64"),
        ("attention", "mamba1", "cpu-f64"),
        ("mamba1", "mamba1", "emulator-bf16"),
        ("attention", "attention", "cuda-bf16"),
        ("mamba2", "mamba2", "cuda-bf16"),
    ],
)
def test_a_draft_model_changes_no_answer_and_a_twin_is_right(case, small, name):
    specimen = model(case, name)
    jobs = [(tokens(length), SamplingParams(20, seed=length, logprobs=True), False) for length in (1, 55, 200)]
    plain = new_engine(specimen, 2, max_length=220, prefill_tokens=64)
    engine = new_engine(specimen, 2, max_length=220, prefill_tokens=64, speculate=3, draft=model(small, name))
    results = []
    for each in (engine, plain):
        added = [add(each, job) for job in jobs]
        results.append(list(map(drain(each).get, added)))
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected, name)
    right, drafted = engine.stats.accepted_tokens, engine.stats.drafted_tokens
    assert right >= 0.9 * drafted > 10 if case == small else right < drafted


def test_a_draft_model_that_cannot_serve_is_refused():
    specimen = model("mamba2", "cpu-f32")
    for options, message in [
        ({"draft": specimen}, "needs 'speculate'"),
        ({"draft": "folder", "speculate": 2}, "must be a Model"),
        ({"draft": model("mamba2", "cpu-f32", vocab_size=50), "speculate": 2}, "the same vocabulary"),
    ]:
        with pytest.raises(MambaError, match=message):
            Engine(specimen, **options)


def test_ngrams_shorten_text_that_repeats_and_soon_give_up_on_text_that_does_not():
    specimen = model("mamba2", "cpu-f64", n_layer=1)
    for temperature, bias in (0, {3: 100}), (100, dict.fromkeys(range(6), 100)):
        engine, results, steps = Engine(specimen, speculate=4), {}, 0
        added = engine.add([1, 2], SamplingParams(200, temperature, seed=1, logit_bias=bias, top_k=6))
        while engine.busy:
            gather(results, engine.step())
            steps += 1
        assert [results[added].ids] == specimen.generate([[1, 2]], 200, temperature, seed=1, logit_bias=bias, top_k=6)
        assert 0 < engine.stats.drafted_tokens < 60 if temperature else steps < 45
    with pytest.raises(MambaError, match="a Dragon cannot 'speculate'"):
        Engine(model("dragon", "cpu-f32"), speculate=4)


@pytest.mark.parametrize("kind", ["mamba2", "attention"])
def test_what_the_prefix_cache_saves(kind):
    specimen = model("attention", "cpu-f32", layers=[kind], attention={"num_heads": 2})
    engine, system = Engine(specimen, 4, cached_prefixes=4), tokens(140).tolist()

    def cached(*prompts):
        added = [engine.add(prompt, SamplingParams(2)) for prompt in prompts]
        return [each.cached_tokens for each in map(drain(engine).get, added)]

    first, second, third = (system + tokens(70, seed=seed).tolist() for seed in (1, 2, 3))
    assert cached(first, first, first) == [0, 192, 192]  # samples of one prompt
    assert cached(first + second) == [192]  # the next turn
    assert cached(second) + cached(third) == [128 if kind == "attention" else 0, 128]  # a shared opening
    assert cached(*(tokens(65, seed=seed) for seed in range(4, 8)), first)[:4] == [0] * 4
    assert engine.stats.cached_prefixes == 4


@pytest.mark.parametrize("name", ["emulator-bf16", "cuda-bf16"])
def test_a_warm_engine_makes_no_program_and_takes_no_memory(name, monkeypatch):
    specimen, random = model("mamba2", name, n_layer=1), np.random.default_rng(1)
    engine = Engine(specimen, 2, prefill_tokens=64, speculate=2)
    for owner, method in (specimen._ops, "compile"), (specimen._ops.device, "allocate"), (specimen._ops.device, "load"):
        monkeypatch.setattr(owner, method, None)
    added = [add(engine, random_job(random)) for _ in range(5)]
    added.append(engine.add([1] * 9, SamplingParams(2, top_logprobs=1, prompt_logprobs=True)))
    assert all(each.finish in ("length", "stop") for each in map(drain(engine).get, added))
