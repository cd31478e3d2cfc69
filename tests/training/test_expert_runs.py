"""Training a model with experts."""

import numpy as np

import runs


def test_the_balance_loss_is_off_by_default_and_evens_out_the_logged_load(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    common = "model.layers=mamba2+moe train.steps=40 train.batch_size=8"
    runs.train(f"{common} out=off")
    runs.train(f"{common} out=on train.balance_loss=0.3")
    off, on = runs.metrics("off"), runs.metrics("on")
    assert (on[0]["loss"], on[0]["expert_load"]) == (off[0]["loss"], off[0]["expert_load"])
    loads = [np.mean([record["expert_load"] for record in records[-10:]]) for records in (on, off)]
    assert 1 <= loads[0] < 0.75 * loads[1]
