"""What a model that was trained on a table knows about it. This is saved in the backbone's settings."""

from dataclasses import dataclass
from typing import Literal

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count, Positive


@dataclass(frozen=True)
class Step:
    """The time from one row to the next."""

    unit: Literal["number", "microsecond", "weekday", "month"]
    size: Positive


@dataclass(frozen=True)
class Scaling:
    """The model sees (value - mean) / scale, for each column."""

    means: tuple[float, ...] = ()
    scales: tuple[Positive, ...] = ()


@dataclass(frozen=True)
class SeriesScaling:
    name: str  # empty if the table has one series
    scales: tuple[Positive, ...]  # for each target


@dataclass(frozen=True)
class TableSpec:
    task: Literal["forecast", "regression", "classification"]
    per: Literal["step", "sequence"]
    history: Count
    horizon: Count  # 1 unless the task is a forecast
    targets: tuple[str, ...]
    inputs: tuple[str, ...]
    time: str | None = None
    series: str | None = None
    classes: tuple[str, ...] = ()
    step: Step | None = None  # of a forecast
    marked: tuple[str, ...] = ()  # the columns that have a further input, which is 1 where their value is missing
    input_scaling: Scaling = Scaling()
    target_scaling: Scaling = Scaling()  # of a regression
    series_scaling: tuple[SeriesScaling, ...] = ()  # of a forecast

    @property
    def columns_read(self) -> tuple[str, ...]:
        """The columns whose values the model is given, in the order of its inputs. The marks follow them."""
        return self.targets + self.inputs if self.task == "forecast" else self.inputs

    @property
    def input_size(self) -> int:
        return len(self.columns_read) + len(self.marked)

    @property
    def output_size(self) -> int:
        return len(self.classes) or self.horizon * len(self.targets)

    def check(self, inputs: int | None, outputs: int | None) -> None:
        """Refuses a saved description that does not fit itself or the model."""
        scaled_targets = len(self.targets) if self.task == "regression" else 0
        fits = (
            (inputs, outputs) == (self.input_size, self.output_size)
            and set(self.marked) <= set(self.columns_read)
            and (self.step is not None) == (self.task == "forecast")
            and bool(self.classes) == (self.task == "classification")
            and len(self.input_scaling.means) == len(self.input_scaling.scales) == len(self.inputs)
            and len(self.target_scaling.means) == len(self.target_scaling.scales) == scaled_targets
            and all(len(each.scales) == len(self.targets) for each in self.series_scaling)
        )
        if not fits:
            raise MambaError("the description of its table is damaged")
