"""Generate text with a model, or score a file. `python infer.py --help` lists the options."""

from mamba_rt.cli import entry

if __name__ == "__main__":
    entry.infer()
