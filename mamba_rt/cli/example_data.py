"""The data of the shipped example configs, which is generated rather than shipped."""

import os
import runpy
from pathlib import Path

from mamba_rt.training.config_file import Settings
from mamba_rt.utils import disk
from mamba_rt.utils.resources import shipped

# Each is written by the example of the same name.
EXAMPLE_FILES = "forecast.npz", "induction.jsonl", "parity.jsonl", "timeseries.csv"


def write_example_data(config_name: str, settings: Settings) -> None:
    """Writes the file that an example's config trains on, unless it exists or the user named another."""
    data = settings.get("data")
    name = data.get("path") if isinstance(data, dict) else None
    if name not in EXAMPLE_FILES or os.path.lexists(name):
        return
    path = Path(name)
    if path.stem == Path(config_name).stem:
        write = runpy.run_path(str(shipped("examples") / f"{path.stem}.py"))["write"]
        with disk.replacing(path) as partial:
            write(partial)
        print(f"note: wrote the example's data to {name!r}", flush=True)
