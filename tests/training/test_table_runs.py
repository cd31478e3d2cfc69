"""Training on a table and predicting from one, as a user does."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mamba_rt
import runs
from mamba_rt.cli import commands, infer
from mamba_rt.training.config_file import read_settings

pytest.importorskip("pyarrow")

CONFIG = """
device: cpu
model: {d_model: 16, n_layer: 1, mamba2: {d_state: 4, headdim: 8}}
head: {task: forecast, horizon: 3}
data: {path: shops.csv, time: day, series: shop, targets: sales, val_fraction: 0.2}
train: {steps: 2, batch_size: 8, seq_len: 16, log_every: 1, save_every: 0}
optim: {lr: 2e-2}
"""
DAYS = np.datetime64("2024-01-01") + np.arange(103)
WEEK = np.array([0, 3, -2, 5, 1, -4, -3])[np.arange(103) % 7]
SALES = {"big": 5e6 + 1e4 * WEEK + 1e3 * np.arange(103), "small": 20.0 + WEEK}
PRICES = np.random.default_rng(0).normal(900, 50, 103).round(1)
ROW_TASK = "head.horizon=null data.inputs=price train.steps=40 train.seq_len=4"


def write(name="shops.csv", days=range(100), sales=SALES):
    rows = [
        [DAYS[day], shop, values[day], PRICES[day], "dear" if PRICES[day] > 900 else "cheap", 1000 * PRICES[day]]
        for day in days
        for shop, values in sales.items()
    ]
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([["day", "shop", "sales", "price", "kind", "cost"], *rows])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    runs.move_in(tmp_path, monkeypatch)
    Path("tiny.yaml").write_text(CONFIG)
    write()


def predicted(capsys, *flags, name="shops.csv"):
    capsys.readouterr()
    infer.main(["run", "--device=cpu", "--predict", name, *flags])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        infer.main(["run", "--device=cpu", *arguments])
    return stop.value.code


def test_a_forecast_from_the_table_to_the_next_days(capsys):
    runs.train("out=run train.steps=120 data.inputs=[]")
    assert "160 rows to train on, 40 held out" in capsys.readouterr().out
    errors = json.loads(Path("run/errors.json").read_text())["sales"]
    pairs = [(origin, origin + ahead) for origin in range(79, 99) for ahead in (1, 2, 3) if origin + ahead < 100]
    last_value = np.mean([abs(sales[later] - sales[origin]) for sales in SALES.values() for origin, later in pairs])
    assert errors["last value"]["mae"] == pytest.approx(last_value)
    assert errors["last season"]["mae"] == pytest.approx(7e3 / 2)
    assert errors["model"]["mae"] < last_value / 5

    found = predicted(capsys)
    assert [(row["day"], row["shop"]) for row in found] == [(str(day), shop) for shop in SALES for day in DAYS[100:]]
    big, small = np.array([float(row["sales"]) for row in found]).reshape(2, 3)
    np.testing.assert_allclose(big, SALES["big"][100:], atol=1e4)
    np.testing.assert_allclose(small, SALES["small"][100:], atol=1)

    new = {"day": DAYS[:100], "shop": ["new"] * 100, "sales": 7 * SALES["small"][:100]}
    forecast = mamba_rt.Backbone.load("run", device="cpu").predict(new)
    np.testing.assert_allclose(forecast["sales"], 7 * SALES["small"][100:], atol=7)


@pytest.mark.parametrize("keys", ["", "model.bidirectional=true"])
def test_the_held_out_rows_have_no_part_in_training_or_scaling(keys):
    runs.train(f"out=run {keys}")
    write(days=reversed(range(100)), sales={shop: np.where(np.arange(103) < 80, x, 1e9) for shop, x in SALES.items()})
    runs.train(f"out=other {keys}")
    assert Path("run/backbone.safetensors").read_bytes() == Path("other/backbone.safetensors").read_bytes()


def test_no_step_of_a_window_sees_a_later_one():
    def first_days():
        windows = commands.recipe_for(read_settings("tiny.yaml", ["data.inputs=[]"])).open_data().train.corpus
        x = windows.windows(np.array(15)).tokens
        return x[:10] / np.abs(x[:10]).max()

    before = first_days()
    write(sales={shop: np.where(np.arange(103) < 10, x, 2 * x) for shop, x in SALES.items()})
    np.testing.assert_allclose(first_days(), before, atol=1e-6)


def test_missing_values_and_rows_are_marked_and_not_learned(capsys):
    write(days=[day for day in range(100) if day != 5], sales={"a": np.where(np.arange(103) == 7, np.nan, WEEK)})
    recipe = commands.recipe_for(read_settings("tiny.yaml", ["data.inputs=price"]))
    x, y, _ = recipe.open_data().train.corpus.windows(np.array(15))
    assert recipe.table.marked == ("sales", "price") and np.isfinite(x).all()
    assert [np.flatnonzero(column).tolist() for column in (x[:, 2], x[:, 3], np.isnan(y[:, 0]))] == [
        [5, 7],
        [5],
        [4, 6],
    ]
    runs.train("out=run")
    out = capsys.readouterr().out
    assert "1 values missing; a step of 1 day; 1 rows missing" in out and "do not hold numbers: 'kind'" in out


def test_a_run_resumes_bit_for_bit_and_only_on_the_same_table():
    runs.train("out=whole train.save_every=1")
    shutil.copytree("whole", "run")
    shutil.rmtree("run/checkpoints/step-0000000002")
    runs.train("out=run train.save_every=1 --resume")
    assert Path("run/backbone.safetensors").read_bytes() == Path("whole/backbone.safetensors").read_bytes()
    write(days=range(1, 101))
    assert "holds other values" in runs.refusal("out=run --resume")


def test_regression_answers_each_row_in_its_units_and_order(capsys):
    runs.train(f"out=run head.task=regression data.targets=cost {ROW_TASK}")
    errors = json.loads(Path("run/errors.json").read_text())["cost"]
    assert errors["training mean"]["mae"] == pytest.approx(1000 * np.abs(PRICES[80:100] - PRICES[:80].mean()).mean())
    Path("new.csv").write_text("shop,day,price\nb,2025-01-02,850\na,2025-01-01,950\nb,2025-01-01,900\n")
    found = predicted(capsys, name="new.csv")
    assert [(row["shop"], row["day"][-1]) for row in found] == [("b", "2"), ("a", "1"), ("b", "1")]
    np.testing.assert_allclose([float(row["cost"]) for row in found], [850e3, 950e3, 900e3], atol=25e3)


def test_classes_go_by_name(capsys):
    runs.train(f"out=run head.task=classification data.targets=kind data.time=null data.series=null {ROW_TASK}")
    Path("new.csv").write_text("price\n800\n990,5\n")
    assert predicted(capsys, name="new.csv") == [{"kind": "cheap"}, {"kind": "dear"}]


def test_a_class_for_each_whole_series(capsys):
    lines = [
        f"s{n:02},{(n // 10 - 0.5) * step},{'up' if n >= 10 else 'down'}"
        for n in range(20)
        for step in range(2 + n % 3)
    ]
    Path("shops.csv").write_text("\n".join(["shop,price,kind", *lines]))
    runs.train(f"out=run head.task=classification head.per=sequence data.targets=kind data.time=null {ROW_TASK}")
    assert [row["kind"] for row in predicted(capsys)] == ["down"] * 10 + ["up"] * 10


def test_separate_validation_data_and_a_folder(capsys):
    Path("d").mkdir()
    Path("d/README.md").write_text("About")
    for name, days in {"d/1.csv": range(40), "d/2.csv": range(40, 70), "d/val.csv": range(70, 100)}.items():
        write(name, days)
    runs.train("out=run data.path=d data.val_path=d/val.csv")
    out = capsys.readouterr().out
    assert "140 rows to train on, 60 held out" in out and "README.md" in out


def test_predicting_plots_and_refuses_what_does_not_fit(capsys):
    pytest.importorskip("matplotlib")
    runs.train("out=run")
    mamba_rt.Backbone.load("run", device="cpu").save("run/backbone.safetensors")
    assert len(predicted(capsys, "--plot", "a.png")) == 6 and Path("a.png").read_bytes().startswith(b"\x89PNG")
    write("weekly.csv", range(0, 100, 7))
    write("blank.csv", sales={"big": np.full(103, np.nan)})
    Path("few.csv").write_text("day,shop,sales\n2024-01-01,big,1\n")
    assert "further apart than the model's step (1 day)" in refusal("--predict=weekly.csv")
    assert "no value of 'sales' for the series 'big'" in refusal("--predict=blank.csv")
    assert "no column 'price'" in refusal("--predict=few.csv")
    assert "'absent.csv'" in refusal("--predict=absent.csv")
    assert "run it with --predict" in refusal("--prompt=a")
    assert "--plot must name" in refusal("--predict=shops.csv", "--plot=a.txt")


def test_a_model_of_arrays_predicts_too(capsys):
    x = np.random.default_rng(0).normal(size=(4, 16, 2)).astype(np.float32)
    np.savez("a.npz", x=x, y=x)
    runs.train("out=run head.task=regression head.horizon=null data=null data.path=a.npz")
    np.savez("new.npz", x=x[:2], lengths=[16, 3])
    found = [[float(row["output_0"]), float(row["output_1"])] for row in predicted(capsys, name="new.npz")]
    outputs, _ = mamba_rt.Backbone.load("run", device="cpu").forward(x)
    np.testing.assert_allclose(found, [*outputs[0], *outputs[1, :3]], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("data.series=null", "if a column tells series apart, set 'data.series'"),
        ("data.targets=sale", "has no column 'sale'; its columns are 'day', 'shop', 'sales'"),
        ("data.targets=[]", "missing key 'data.targets'"),
        ("data.targets=kind", "in column 'kind' is not a number"),
        ("data.inputs=sales", "named twice"),
        ("head.horizon=null", "missing key 'head.horizon'"),
        ("head.horizon=2000000000", "is too short"),
        ("head.task=regression", "'head.horizon' goes with"),
        ("head=null", "missing key 'head.task'"),
        ("head.outputs=5", "needs 'head.outputs' to be 3"),
    ],
)
def test_what_cannot_work_is_refused(keys, cause):
    assert cause in runs.refusal(f"out=run {keys}")
    assert not Path("run").exists()
