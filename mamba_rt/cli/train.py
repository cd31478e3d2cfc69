"""The `mamba-train` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from mamba_rt.cli import commands, plain_errors
from mamba_rt.cli.example_data import write_example_data
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.distributed import mpi
from mamba_rt.training.config_file import read_settings, shipped_configs
from mamba_rt.utils.resources import shipped
from mamba_rt.utils.version import __version__

EPILOG = """\
shipped configs: {configs}

example: %(prog)s quickstart data.path=book.txt train.steps=200 out=runs/book

Every key is described in {manual}
"""


def main(arguments: Sequence[str] | None = None) -> None:
    configs, manual = ", ".join(shipped_configs()), str(shipped("docs") / "config.md")
    parser = argparse.ArgumentParser(
        description="Trains a Mamba model.",
        epilog=EPILOG.format(configs=configs, manual=manual.replace("%", "%%")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("config", nargs="?", help="a YAML file, or the name of a shipped config")
    parser.add_argument("--version", action="version", version=f"mamba-rt {__version__}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="replaces a key of the config")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="continue the run in `out` from its last checkpoint")
    mode.add_argument("--dry-run", action="store_true", help="print parameters and planned GPU memory; needs no GPU")
    mode.add_argument("--profile", action="store_true", help="print one step's time for each kernel")
    mode.add_argument("--show", type=int, metavar="N", help="print the data's Nth example, with what is learned marked")
    given = parser.parse_intermixed_args(arguments)
    if given.config is None:
        parser.error(f"name a YAML file, or one of the shipped configs: {configs}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # names and samples may have characters that the locale lacks
    signal = 0
    keep_freed_memory()
    with plain_errors(), mpi.joined() as group:
        settings = read_settings(given.config, given.overrides)
        if group.is_main:
            write_example_data(given.config, settings)
        group.all_gather(None)  # the other ranks wait for that file
        if not (given.dry_run or given.profile or given.show is not None):
            signal = commands.train(settings, given.config, given.resume, group)
        elif group.is_main and given.show is not None:
            commands.show(settings, given.show)
        elif group.is_main:
            (commands.dry_run if given.dry_run else commands.profile)(settings)
    if signal:
        sys.exit(128 + signal)
