"""What defines a run. docs/config.md describes each key."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from mamba_rt.backends import Device, Dtype, GemmMode
from mamba_rt.data.formats import Format
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig
from mamba_rt.nn.float_model import HeadConfig
from mamba_rt.optim.config import OptimConfig
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count, Fraction, Natural, NotNegative, Positive, Rule, Seed

Name = Annotated[str, Rule("a name or a path", lambda value: value != "" and "\0" not in value)]

Epochs = Annotated[float, Rule("above 0 and at most 1e9", lambda value: 0 < value <= 1e9)]

# The keys that each of these rules out.
EXCLUSIONS = {
    "head.task": ["dpo.beta", "finetune.quantize", "added_tokens", "data.weights", "data.format", "data.chat_template"],
    "train.carry_state": ["dpo.beta", "data.weights", "data.packing=whole"],
    "dpo.beta": ["data.text", "data.format", "data.packing=windows", "train.segment_len", "train.balance_loss"],
}


@dataclass(frozen=True)
class DataConfig:
    path: tuple[Name, ...] = ()
    weights: tuple[Positive, ...] = ()  # of the entries of `path`, which are then mixed
    val_path: tuple[Name, ...] = ()
    val_fraction: Fraction = 0.1  # of the end of `path`, unless there is a `val_path`
    text: Name | None = None  # the field of a record that holds its text
    format: Format = "auto"
    chat_template: Name | None = None  # None: the tokenizer's
    packing: Literal["auto", "whole", "windows"] = "auto"
    token_bits: Annotated[int, Rule("16, 32 or 64", lambda value: value in (16, 32, 64))] | None = None
    bos: bool = True  # whether a document of text gets the tokenizer's opening token
    # The rest is for tables.
    targets: tuple[Name, ...] = ()
    inputs: tuple[Name, ...] | None = None  # None: every other column of numbers
    time: Name | None = None
    series: Name | None = None
    season: Count | None = None  # None: a day, a week or a year, by the step
    time_format: Name | None = None
    decimal: Literal["point", "comma"] | None = None

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.path):
            raise MambaError(f"'data.weights' needs a number for each of the {len(self.path)} entries of 'data.path'")
        if self.text and self.format != "auto":
            raise MambaError("'data.text' and 'data.format' both say what to read of a record: leave one out")

    @property
    def names_columns(self) -> bool:
        return bool(self.targets or self.inputs or self.time or self.series)


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 1000
    epochs: Epochs | None = None  # decides `steps`, once the data is read
    batch_size: Count = 16
    seq_len: Count = 256
    accumulate: Count = 1  # batches in a step
    recompute: Literal["auto", Recompute] = "none"
    carry_state: bool = False
    segment_len: Count | None = None  # None: seq_len
    balance_loss: NotNegative = 0.0  # the weight of the experts' load-balancing loss
    log_every: Count = 10
    eval_every: Natural = 500  # 0: at the end only
    eval_tokens: Count = 1 << 20
    save_every: Natural = 1000  # 0: at the end only
    keep_checkpoints: Count = 3
    plot: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        if self.segment_len and self.seq_len % self.segment_len:
            raise MambaError(f"'train.segment_len' must divide 'train.seq_len', and {self.segment_len} does not")
        if self.step_tokens >= 1 << 31:
            keys = "'train.batch_size', 'train.seq_len' and 'train.accumulate'"
            raise MambaError(f"{keys} make {self.step_tokens:,} tokens a step, which is over 2**31 - 1")

    @property
    def step_tokens(self) -> int:
        return self.accumulate * self.batch_size * self.seq_len

    @property
    def segments(self) -> int:
        return self.seq_len // (self.segment_len or self.seq_len)


@dataclass(frozen=True)
class DpoConfig:
    beta: NotNegative = 0.0  # 0 is off


@dataclass(frozen=True)
class SampleConfig:
    prompt: str = ""  # empty: the first tokens of the data
    max_tokens: Natural = 300
    temperature: NotNegative = 0.8


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    device: Device = "auto"
    dtype: Dtype = "auto"
    graphs: bool = True
    gemm: GemmMode = "deterministic"
    seed: Seed = 0
    out: Name | None = None
    init: Name | None = None
    tokenizer: Name | None = None
    added_tokens: tuple[Name, ...] = ()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = dataclasses.field(default_factory=OptimConfig)
    sample: SampleConfig = SampleConfig()
    finetune: FinetuneConfig = EVERYTHING
    dpo: DpoConfig = DpoConfig()
    head: HeadConfig = dataclasses.field(default_factory=HeadConfig)

    def __post_init__(self) -> None:
        if self.data.names_columns and not self.head.task:
            raise MambaError(
                "missing key 'head.task': for a table's columns, say forecast, regression or classification"
            )
        if self.head.task and self.train.carry_state:
            raise MambaError("'train.carry_state' is for text: with 'head.task', each sequence stands alone")
        if self.head.task and self.tokenizer:
            raise MambaError("'tokenizer' is for text: with 'head.task', the inputs are floats")
        self._check_combinations()
        if self.model.bidirectional and self.train.segment_len:
            raise MambaError("'train.segment_len' needs a state, which 'model.bidirectional' layers do not have")
        if self.model.rotates_by_position and self.train.carry_state:
            raise MambaError("'train.carry_state' does not count positions on, which 'model.dragon.position' needs")
        if "attention" in self.model.kinds and (self.train.carry_state or self.train.segments > 1):
            key = "train.carry_state" if self.train.carry_state else "train.segment_len"
            raise MambaError(f"{key!r} needs a state of fixed size, which 'attention' layers do not have")

    def _check_combinations(self) -> None:
        data, train = self.data, self.train
        is_set = {
            "head.task": self.head.task,
            "dpo.beta": self.dpo.beta,
            "finetune.quantize": self.finetune.quantize,
            "added_tokens": self.added_tokens,
            "data.weights": data.weights,
            "data.text": data.text,
            "data.format": data.format != "auto",
            "data.chat_template": data.chat_template,
            f"data.packing={data.packing}": True,
            "train.carry_state": train.carry_state,
            "train.segment_len": train.segments > 1,
            "train.balance_loss": train.balance_loss,
        }
        for key, others in EXCLUSIONS.items():
            for other in others:
                if is_set.get(key) and is_set.get(other):
                    raise MambaError(f"{other!r} cannot be used with {key!r}")
        if self.dpo.beta and not self.init:
            raise MambaError("missing key 'init': DPO starts from a model, which is also its reference")


def plain(value: Any) -> Any:
    """A config as the dicts and lists that YAML holds."""
    if dataclasses.is_dataclass(value):
        return {key: plain(item) for key, item in vars(value).items()}
    return list(value) if isinstance(value, tuple) else value


def dotted(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
