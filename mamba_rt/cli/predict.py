"""`infer.py --predict`: runs a model that was trained with `head.task`, and writes CSV."""

import argparse
import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mamba_rt.api.backbone import Backbone
from mamba_rt.checkpoint.backbone import BACKBONE
from mamba_rt.cli import terminal
from mamba_rt.data import arrays
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import import_extra

BATCH_STEPS = 1 << 14
DIGITS = 7  # as many as f32 has
PLOT_SUFFIXES = ".png", ".svg", ".pdf"
TEXT_FLAGS = "json", "state", "save_state", "quantize", "tokenizer", "adapter"


def check_options(options: argparse.Namespace) -> None:
    if options.predict is None:
        if options.plot or options.time_format or options.decimal:
            raise MambaError("--plot, --time-format and --decimal go with --predict")
        folder = os.path.expanduser(options.model)
        if os.path.isfile(os.path.join(folder, BACKBONE)) and not os.path.exists(os.path.join(folder, "config.json")):
            raise MambaError(f"{options.model!r} reads numbers and not text: run it with --predict FILE")
        return
    for flag in TEXT_FLAGS:
        if getattr(options, flag):
            raise MambaError(f"--{flag.replace('_', '-')} does not go with --predict")
    if options.plot is not None:
        plot = Path(options.plot)
        if plot.suffix.lower() not in PLOT_SUFFIXES or plot.is_dir() or not plot.parent.is_dir():
            raise MambaError(
                f"--plot must name a .png, .svg or .pdf file in a folder that exists, not {options.plot!r}"
            )
        import_extra("matplotlib", "plot", "--plot")


def run(options: argparse.Namespace) -> None:
    net = Backbone.load(options.model, device=options.device, dtype=options.dtype)
    if spec := net._settings.table:
        prediction = net._predict(options.predict, options.time_format, options.decimal)
        zone = "Z" if prediction.history.times.in_utc else ""
        _write_rows([list(prediction.columns)])
        _write_rows(zip(*(_spelled(column, zone) for column in prediction.columns.values()), strict=True))
        if options.plot:
            from mamba_rt.cli.prediction_plot import draw  # needs matplotlib and pyarrow, which are optional

            draw(Path(options.plot), spec, prediction)
    elif options.plot:
        raise MambaError("--plot needs a model that was trained on a table")
    else:
        _predict_arrays(net, options.predict)


def _predict_arrays(net: Backbone, path: str) -> None:
    """A row for each step of each sequence."""
    x, lengths = arrays.inputs_of(path)
    size = max(1, BATCH_STEPS // x.shape[1])
    for first in range(0, len(x), size):
        padding = np.arange(x.shape[1]) >= lengths[first : first + size, None]
        outputs, _ = net.forward(np.where(padding[..., None], 0, x[first : first + size]), resets=padding)
        if not first:
            _write_rows([["sequence", "step", *(f"output_{index}" for index in range(outputs.shape[-1]))]])
        _write_rows([first + row, step, *_spelled(outputs[row, step])] for row, step in np.argwhere(~padding))


def _spelled(column: np.ndarray, zone: str = "") -> list[str]:
    """Dates as ISO 8601, and numbers with enough digits to show how they vary."""
    if column.dtype.kind == "M":
        return [str(each).replace("T", " ") + zone if "T" in str(each) else str(each) for each in column]
    if column.dtype == np.float64:
        level = np.abs(column).max() / np.ptp(column) if np.ptp(column) else 1
        digits = min(DIGITS + max(0, int(np.log10(level))), 15)
        return [np.format_float_positional(each, digits, fractional=False, trim="-") for each in column]
    return [str(each) for each in column]


def _write_rows(rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(written := io.StringIO(), lineterminator="\n").writerows(rows)
    terminal.write(written.getvalue())
