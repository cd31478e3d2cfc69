"""Model folders, in the layouts of mamba-ssm, transformers and Mistral. docs/checkpoints.md describes them."""

from mamba_rt.checkpoint.reader import Checkpoint
from mamba_rt.checkpoint.writer import Dialect, save

__all__ = ["Checkpoint", "Dialect", "save"]
