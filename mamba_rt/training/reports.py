"""Where a run's numbers go: the progress bar, metrics.jsonl, and if asked, a plot and TensorBoard."""

import importlib.util
import math
import sys
import time
from typing import Any

from tqdm import tqdm

from mamba_rt.training.config import TrainConfig
from mamba_rt.training.folder import RunFolder
from mamba_rt.utils import disk
from mamba_rt.utils.errors import MambaError

EXTRAS = {"plot": "matplotlib", "tensorboard": "tensorboardX"}
PLOT_SECONDS = 300  # between redrawings


def check_extras(train: TrainConfig) -> None:
    for key, package in EXTRAS.items():
        if getattr(train, key) and not importlib.util.find_spec(package):
            raise MambaError(f"'train.{key}' needs {package}: pip install 'mamba-rt[{key}]'")


class Reports:
    def __init__(
        self, folder: RunFolder, train: TrainConfig, done: int, is_main: bool, peak_speed: float | None
    ) -> None:
        """Only the main rank reports anything. `peak_speed` is the tokens/s at the GPUs' peak, if that is known."""
        self.peak_speed = peak_speed
        self.folder, self.plots, self.plotted = folder, train.plot and is_main, time.monotonic()
        self.events: Any = None
        if train.tensorboard and is_main:
            writer = importlib.import_module("tensorboardX").SummaryWriter
            self.events = writer(str(folder.path / "tensorboard"), purge_step=done + 1, flush_secs=30)
        interval = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every redrawing
        pace: dict[str, Any] = {"mininterval": interval, "maxinterval": math.inf} if is_main else {"disable": True}
        self.bar = tqdm(total=train.steps, initial=done, unit="step", **pace)

    def advance(self, step: int) -> None:
        self.bar.update(step - self.bar.n)

    def log(self, record: dict[str, Any]) -> None:
        self.folder.log(record)
        speed = f"{record['tokens_per_second']:,} tokens/s"
        if self.peak_speed:
            speed += f", {record['tokens_per_second'] / self.peak_speed:.0%} of peak"
        if "loss" in record:  # a step with nothing to score has none
            self.bar.set_postfix_str(f"loss {record['loss']:.3f}, {speed}", refresh=False)
        if "val_loss" in record:
            loss = f"loss {record['loss']:.4f}, " if "loss" in record else ""
            line = f"step {record['step']}: {loss}validation loss {record['val_loss']:.4f}"
            tqdm.write(line + (f", accuracy {record['val_accuracy']:.2%}" if "val_accuracy" in record else ""))
            sys.stdout.flush()
        if self.events:
            for key in record.keys() - {"step"}:
                self.events.add_scalar(key, record[key], record["step"])
        if self.plots and time.monotonic() > self.plotted + PLOT_SECONDS:
            self._plot()

    def close(self) -> None:
        self.bar.close()
        if self.events:
            self.events.close()

    def finish(self) -> None:
        if self.plots:
            self._plot()

    def _plot(self) -> None:
        figure = importlib.import_module("matplotlib.figure").Figure(figsize=(8, 6), layout="constrained")
        records = self.folder.records()
        losses, speeds = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        lines = [(losses, "loss", "-"), (losses, "val_loss", "o-"), (speeds, "tokens_per_second", "-")]
        for axes, key, style in lines:
            points = [record for record in records if key in record]
            axes.plot([point["step"] for point in points], [point[key] for point in points], style, label=key)
            axes.grid(True, alpha=0.3)
        losses.set(ylabel="mean loss")
        losses.legend()
        speeds.set(xlabel="step", ylabel="tokens/s", ylim=(0, None))
        with disk.replacing(self.folder.path / "plot.png") as partial:
            figure.savefig(partial, format="png", dpi=120)
        self.plotted = time.monotonic()
