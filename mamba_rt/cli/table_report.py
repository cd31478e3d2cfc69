"""Ends a run on a table with its error on the held-out rows, in the data's own units."""

from pathlib import Path

from mamba_rt.api.backbone import Backbone, tables
from mamba_rt.cli import terminal
from mamba_rt.data.arrays import Examples
from mamba_rt.data.tables import steps
from mamba_rt.data.tables.windows import Windows
from mamba_rt.training.config import RunConfig
from mamba_rt.utils.files import write_json

FILE = "errors.json"


def report(folder: Path, config: RunConfig, held_out: Examples) -> None:
    """Measures the saved model, on the windows that validation uses."""
    cut = held_out.corpus
    assert isinstance(cut, Windows)
    net = Backbone.load(folder, device=config.device, dtype=config.dtype)
    season = config.data.season or (steps.usual_season(cut.spec.step) if cut.spec.step else None)
    errors = tables.errors(net.forward, cut, held_out.sample(config.train.eval_tokens), season)
    write_json(folder / FILE, errors)

    lines = [["held-out error", "", "mean absolute", "root mean square"]]
    for target, guesses in errors.items():
        for name, error in guesses.items():
            label = f"{name} ({season} steps)" if name == "last season" else name
            lines.append([target, label, f"{error['mae']:,.6g}", f"{error['rmse']:,.6g}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    terminal.write("\n")
    for line in lines:
        terminal.write(
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>", widths, strict=True)) + "\n"
        )
    if cut.spec.step and not season:
        print("note: to compare with repeating the last season, give its steps as 'data.season'")
