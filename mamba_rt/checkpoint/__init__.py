"""Model folders: `config.json` and `model.safetensors`, with the tokenizer."""

import dataclasses
import json
import os
from pathlib import Path

from safetensors.numpy import load_file, save_file

from mamba_rt import schema
from mamba_rt.config import ModelConfig
from mamba_rt.errors import MambaError
from mamba_rt.parameters import Parameters
from mamba_rt.tokenizer import ByteTokenizer, Tokenizer

KEYS = "d_model", "n_layer", "vocab_size", "d_intermediate", "rms_norm", "pad_vocab_size_multiple", "tie_embeddings"


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], a_activation: str | None = None) -> None:
        self.folder = Path(source)
        if not (self.folder / "config.json").is_file():
            raise MambaError(f"no config.json in {str(source)!r}")
        keys = json.loads((self.folder / "config.json").read_text())
        mixer = {key: value for key, value in keys["ssm_cfg"].items() if key != "layer"}
        self.config = schema.build(ModelConfig, {key: keys[key] for key in KEYS} | {"mamba2": mixer})
        self.stop_ids: tuple[int, ...] = ()

    def stored_name(self, name: str) -> str:
        return name

    def load_into(self, parameters: Parameters) -> None:
        for name, values in load_file(self.folder / "model.safetensors").items():
            parameters.write(name, values)

    def tokenizer(self) -> Tokenizer | None:
        return ByteTokenizer() if (self.folder / "byte_tokenizer.json").exists() else None


def save(
    folder: str | os.PathLike[str],
    config: ModelConfig,
    parameters: Parameters,
    tokenizer: Tokenizer | None,
    dialect: str = "mamba-ssm",
) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: parameters.read(name) for name in parameters.entries}, folder / "model.safetensors")
    mixer = {"layer": "Mamba2", **dataclasses.asdict(config.mamba2)}
    (folder / "config.json").write_text(json.dumps({key: getattr(config, key) for key in KEYS} | {"ssm_cfg": mixer}))
    if tokenizer:
        tokenizer.save(folder)
