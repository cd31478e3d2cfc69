"""The `mamba-train` command."""

import argparse
import sys
from collections.abc import Sequence

from mamba_rt.cli import commands, plain_errors
from mamba_rt.distributed import mpi
from mamba_rt.training.config_file import read_settings


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Trains a Mamba model. docs/config.md describes every key.",
        epilog="example: %(prog)s configs/quickstart.yaml data.path=book.txt train.steps=200 out=runs/book",
    )
    parser.add_argument("config", help="a YAML file; those that ship, such as configs/quickstart.yaml, work anywhere")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="replaces a key of the config")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="continue the run in `out` from its last checkpoint")
    mode.add_argument("--dry-run", action="store_true", help="print parameters and planned GPU memory; needs no GPU")
    mode.add_argument("--profile", action="store_true", help="print one step's time for each kernel")
    given = parser.parse_intermixed_args(arguments)
    signal = 0
    with plain_errors(), mpi.joined() as group:
        settings = read_settings(given.config, given.overrides)
        if not (given.dry_run or given.profile):
            signal = commands.train(settings, given.config, given.resume, group)
        elif group.is_main:
            (commands.dry_run if given.dry_run else commands.profile)(settings)
    if signal:
        sys.exit(128 + signal)
