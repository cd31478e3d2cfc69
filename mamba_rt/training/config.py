"""What defines a run. docs/config.md describes each key."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from mamba_rt.backends import Device, Dtype, GemmMode
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.finetune import EVERYTHING, FinetuneConfig
from mamba_rt.nn.float_model import HeadConfig
from mamba_rt.optim.config import OptimConfig
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count, Fraction, Natural, NotNegative, Rule, Seed

Name = Annotated[str, Rule("a name or a path", lambda value: value != "" and "\0" not in value)]


@dataclass(frozen=True)
class DataConfig:
    path: tuple[Name, ...] = ()
    val_path: tuple[Name, ...] = ()
    val_fraction: Fraction = 0.1  # of the end of `path`, unless there is a `val_path`
    text: Name | None = None  # the field of a record that holds its text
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

    @property
    def names_columns(self) -> bool:
        return bool(self.targets or self.inputs or self.time or self.series)


@dataclass(frozen=True)
class TrainConfig:
    steps: Count = 1000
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
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = dataclasses.field(default_factory=OptimConfig)
    sample: SampleConfig = SampleConfig()
    finetune: FinetuneConfig = EVERYTHING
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
        if self.head.task and self.finetune.quantize:
            raise MambaError("'finetune.quantize' is for language models, not for a 'head.task'")
        if self.model.bidirectional and self.train.segment_len:
            raise MambaError("'train.segment_len' needs a state, which 'model.bidirectional' layers do not have")
        if self.model.rotates_by_position and self.train.carry_state:
            raise MambaError("'train.carry_state' does not count positions on, which 'model.dragon.position' needs")
        if "attention" in self.model.kinds and (self.train.carry_state or self.train.segments > 1):
            key = "train.carry_state" if self.train.carry_state else "train.segment_len"
            raise MambaError(f"{key!r} needs a state of fixed size, which 'attention' layers do not have")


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
