"""What a run with a `head` starts from and saves: arrays in place of text, and a backbone's file."""

import dataclasses
from pathlib import Path

import numpy as np

from mamba_rt.checkpoint import backbone
from mamba_rt.checkpoint.backbone import BACKBONE
from mamba_rt.checkpoint.backbone import Settings as BackboneSettings
from mamba_rt.checkpoint.table_spec import TableSpec
from mamba_rt.data.arrays import Arrays, Examples
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.float_model import HeadConfig
from mamba_rt.nn.parameters import Parameters
from mamba_rt.training.config import DataConfig, plain
from mamba_rt.training.config_file import Settings, merged
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.text_data import DIGEST_MARK, Data
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame

ENDS = "input.", "output."


class BackboneFile:
    """Opens a saved backbone, or a run's folder with one, as `Checkpoint` opens a language model."""

    def __init__(self, source: str | Path) -> None:
        self.path = backbone.file_of(source)
        with blame(self.path):
            self.settings, self.tensors = backbone.read(self.path)
        self.config: ModelConfig = self.settings.model

    def load_into(self, parameters: Parameters, without: tuple[str, ...] = ()) -> None:
        for name, shape in parameters.shapes.items():
            if not name.startswith(without):
                if name not in self.tensors or self.tensors[name].shape != shape:
                    raise MambaError(f"{self.path}: tensor {name!r} is missing, or does not have the shape {shape}")
                parameters.write(name, self.tensors[name])


class HeadRecipe(Recipe):
    """The data gives the head's sizes and the sequences' length."""

    source = BackboneFile
    tokenizer = None
    stop_ids = ()
    table: TableSpec | None = None

    def __init__(self, settings: Settings) -> None:
        paths = schema.convert(DataConfig, settings.get("data"), "data")
        head = schema.convert(HeadConfig, settings["head"], "head")
        if not paths.path:
            raise MambaError("missing key 'data.path': say what to train on, such as data.path=series.npz")
        super().__init__(self._read_data(settings, paths, head))
        self._check_data()

    def _read_data(self, settings: Settings, paths: DataConfig, head: HeadConfig) -> Settings:
        """Gives the settings with what the data decides filled in."""
        self._arrays = [Arrays(each, head) for each in (paths.path, paths.val_path) if each]
        first, widest = self._arrays[0], max(each.outputs for each in self._arrays)
        head = dataclasses.replace(head, inputs=head.inputs or first.inputs, outputs=head.outputs or widest)
        if head.classifies and head.outputs == 1:
            raise MambaError(f"{first.name}: classification needs at least two classes, numbered from 0")
        train = merged({"seq_len": first.length}, settings.get("train") or {})
        return settings | {"head": plain(head), "train": train}

    def _check_data(self) -> None:
        head, length = self.config.head, self.config.train.seq_len
        for each in self._arrays:
            sizes = {"head.inputs": (each.inputs, head.inputs), "train.seq_len": (each.length, length)}
            if not head.classifies or each.outputs > (head.outputs or 0):
                sizes["head.outputs"] = each.outputs, head.outputs
            for key, (actual, wanted) in sizes.items():
                if actual != wanted:
                    raise MambaError(f"{each.name} needs {key!r} to be {actual}, and it is {wanted}")

    def check_paths(self) -> None:
        """The files were opened, and so checked, when the recipe was made."""

    def open_data(self, mark: str = DIGEST_MARK) -> Data:
        arrays, *apart = self._arrays
        train, fraction = self.config.train, self.config.data.val_fraction
        held = 0 if apart or not fraction else max(1, round(arrays.count * fraction))
        if held == arrays.count:
            raise MambaError(f"{arrays.name} is too short: 'data.val_fraction' leaves no sequence to train on")
        val = Examples(arrays, arrays.count - held, held) if held else None
        if apart:
            val = Examples(apart[0], 0, apart[0].count)
        description = f"data: {arrays.count - held:,} sequences to train on, {val.count if val else 0:,} held out"
        data = Data(Examples(arrays, 0, arrays.count - held), val, [description], mark)
        if data.val and not any(batch.scored for batch in data.validation(train)):
            raise MambaError(f"{self._arrays[-1].name} has no target to validate on")
        return data

    def start(self, parameters: Parameters) -> None:
        """An input or output layer that `init` has in another size, or not at all, starts afresh."""
        parameters.initialize(self.config.seed)
        if self.init:
            theirs, ours = self.init.settings, self.config.head
            same = theirs.inputs == ours.inputs, theirs.outputs == ours.outputs
            fresh = tuple(end for end, fits in zip(ENDS, same, strict=True) if not fits)
            for end in fresh:
                if parameters.entries[f"{end}weight"].frozen:
                    raise MambaError(f"the {end[:-1]} layer is new, yet frozen: add '{end}*' to 'finetune.unfreeze'")
                print(f"note: the {end[:-1]} layer starts afresh, since {self.config.init!r} has none of its size")
            self.init.load_into(parameters, without=fresh)

    def save_model(self, folder: Path, parameters: Parameters) -> None:
        """The file has no optimizer moments, so it loads with a fresh optimizer."""
        config, weights = self.config, {name: parameters.read(name) for name in parameters.entries}
        settings = BackboneSettings(
            config.model, config.head.inputs, config.head.outputs, None, config.optim, config.seed, self.table
        )
        backbone.write(folder / BACKBONE, settings, weights | {"counts": np.zeros(2)})
