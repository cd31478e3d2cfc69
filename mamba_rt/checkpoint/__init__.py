"""Model folders: `config.json` and `model.safetensors`, with the tokenizer."""

import json
import os
from pathlib import Path

from safetensors.numpy import load_file, save_file

from mamba_rt.config import Mamba2Config, ModelConfig
from mamba_rt.parameters import Parameters
from mamba_rt.tokenizer import ByteTokenizer, Tokenizer


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        keys = json.loads((self.folder / "config.json").read_text())
        mixer = Mamba2Config(
            keys["state_size"], keys["conv_kernel"], keys["expand"], keys["head_dim"], keys["n_groups"]
        )
        sizes = keys["hidden_size"], keys["num_hidden_layers"], keys["vocab_size"]
        self.config = ModelConfig(*sizes, tie_embeddings=keys["tie_word_embeddings"], mamba2=mixer)

    def load_into(self, parameters: Parameters) -> None:
        for name, values in load_file(self.folder / "model.safetensors").items():
            parameters.write(name.replace("embeddings", "embedding"), values)

    def tokenizer(self) -> Tokenizer | None:
        return ByteTokenizer() if (self.folder / "byte_tokenizer.json").exists() else None


def save(
    folder: str | os.PathLike[str], config: ModelConfig, parameters: Parameters, tokenizer: Tokenizer | None
) -> None:
    save_file({name: parameters.read(name) for name in parameters.entries}, Path(folder) / "model.safetensors")
