"""Draws the predictions of `infer.py --predict`. A forecast is drawn after the history that it continues."""

from pathlib import Path

import numpy as np

from mamba_rt.api.backbone.tables import STEP_COLUMN, Prediction
from mamba_rt.checkpoint.table_spec import TableSpec
from mamba_rt.data.tables import times
from mamba_rt.utils import disk
from mamba_rt.utils.resources import import_extra

MAX_PANELS = 8
HORIZONS_SHOWN = 4  # of history, unless the model reads more


def draw(path: Path, spec: TableSpec, prediction: Prediction) -> None:
    """A panel for each target of the first few series. With an answer for each whole series, one for each target."""
    history, columns = prediction.history, prediction.columns
    by_series = bool(spec.series) and (spec.task == "forecast" or spec.per == "step")
    count = len(history.series_names) if by_series else 1
    panels = [(series, target) for series in range(min(count, MAX_PANELS)) for target in spec.targets][:MAX_PANELS]
    figure = import_extra("matplotlib.figure", "plot", "--plot").Figure((9, 1 + 2 * len(panels)), layout="constrained")
    for axes, (series, target) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        name, values = history.series_names[series], columns[target]
        moments = columns.get(spec.time or STEP_COLUMN, np.arange(1, len(values) + 1))
        own = np.flatnonzero(columns[str(spec.series)] == name) if by_series else np.arange(len(values))
        own = own[np.argsort(moments[own], kind="stable")]
        if spec.task == "forecast":
            shown = history.spans[series][-max(spec.history, HORIZONS_SHOWN * spec.horizon) :]
            past = times.as_array(history.times._replace(values=history.times.values[shown]))
            axes.plot(past, history.targets[shown, spec.targets.index(target)], label="history")
        axes.plot(moments[own], values[own], "." if spec.classes else ".-", color="C1", label="predicted")
        axes.set_title(f"{target}, {name}" if by_series else target, parse_math=False)
        axes.grid(True, alpha=0.3)
        axes.legend()
    with disk.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=120)
