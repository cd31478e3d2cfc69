"""Callers who share a model between threads, pass no path where one is needed, or ask for absurd sizes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mamba_rt
import runs
from backends import GPU
from checkpoints import GOLDEN, assert_refused
from specimens import network

SMALL = {"d_model": 16, "n_layer": 1, "mamba2": {"d_state": 4, "headdim": 8}}


def assert_same_in_threads(call, inputs):
    expected, interval = [call(each) for each in inputs], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(call, inputs * 4))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_equal(found, expected * 4)


@pytest.mark.parametrize("name", ["cpu-f32", *GPU])
def test_threads_take_turns_on_a_model(name):
    model = mamba_rt.Model(network("mamba2", name))

    def call(ids):
        state = model.read([ids])
        return model.score([ids]), model.forward([ids], state)[0], model.generate([ids], 3, temperature=0)

    assert_same_in_threads(call, np.random.default_rng(0).integers(50, size=(4, 20)).tolist())


def test_an_open_stream_blocks_no_other_thread():
    model = mamba_rt.Model(network("mamba2", "cpu-f32"))
    stream = model.stream([[1, 2]], 5, temperature=0)
    ids = next(stream).ids
    with ThreadPoolExecutor(1) as thread:
        [whole] = thread.submit(model.generate, [[1, 2]], 5, 0).result(timeout=30)
    assert ids + [token for piece in stream for token in piece.ids] == whole


def test_threads_take_turns_on_a_backbone():
    net = mamba_rt.Backbone(SMALL, device="cpu")

    def call(x):
        y, _, backward = net.vjp(x)
        return net.forward(x)[0], backward(y)[0], net.stepper().step(x[:, 0])

    assert_same_in_threads(call, list(np.random.default_rng(0).normal(size=(4, 1, 9, 16))))


@pytest.mark.parametrize("path", [None, 3, b"bytes", "a\0b"])
def test_what_is_no_path_is_named(path):
    model, net = mamba_rt.load(GOLDEN / "mamba2-hf", "cpu"), mamba_rt.Backbone(SMALL, device="cpu")
    loads = mamba_rt.load, mamba_rt.State.load, mamba_rt.Backbone.load
    for call in (*loads, model.save, net.save, model.read([[1]]).save):
        assert_refused(lambda call=call: call(path), "must be a path")


@pytest.mark.parametrize("key", ["n_layer", "d_model", "d_intermediate", "mamba2.expand", "mamba2.d_state"])
def test_an_absurd_size_gets_one_line(key, tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    assert f"'model.{key}' must be" in runs.refusal(f"model.{key}=2000000000")
