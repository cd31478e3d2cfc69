"""Model folders, in the layouts of mamba-ssm, transformers and Mistral. docs/checkpoints.md describes them."""

from mamba_rt.checkpoint.reader import Checkpoint
from mamba_rt.checkpoint.writer import Base, Dialect, save, save_adapter

__all__ = ["Base", "Checkpoint", "Dialect", "save", "save_adapter"]
