"""What defines a model. Names follow mamba-ssm's where it has one; docs/config.md describes each."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.schema import Count, Fraction, Natural, NotNegative, Positive, Rule, Share
from mamba_rt.utils.sizes import round_up

MIXERS = "mamba1", "mamba2", "mamba3", "attention"
# Far above any real model, and low enough that a slip is refused before anything is built layer by layer.
Depth = Annotated[int, Rule("from 1 to 4096", lambda value: 1 <= value <= 1 << 12)]
Width = Annotated[int, Rule("from 1 to 1048576", lambda value: 1 <= value <= 1 << 20)]
WidthOrZero = Annotated[int, Rule("from 0 to 1048576", lambda value: 0 <= value <= 1 << 20)]
FEED_FORWARDS = "mlp", "moe"
PARALLEL = "attention&mamba2"  # a block of two mixers side by side, whose outputs are added
Activation = Literal["swiglu", "relu2"]
Taps = Annotated[int, Rule("from 1 to 8", lambda value: 1 <= value <= 8)]
Limits = Annotated[tuple[float, float], Rule("[low, high], from 0 up", lambda pair: 0 <= pair[0] <= pair[1])]


@dataclass(frozen=True)
class Mamba1Config:
    d_state: Width = 16
    d_conv: Taps = 4
    expand: Width = 2
    dt_rank: Width | None = None  # None: d_model / 16, rounded up
    bias: bool = False
    conv_bias: bool = True
    mixer_rms_eps: Positive | None = None  # of norms on dt, B and C, as in Falcon-Mamba
    mixer_rms_weights: bool = False  # whether those have weights, as in Jamba

    def check(self, d_model: int) -> None:
        if self.mixer_rms_weights and not self.mixer_rms_eps:
            raise MambaError("'model.mamba1.mixer_rms_weights' does nothing without 'model.mamba1.mixer_rms_eps'")


@dataclass(frozen=True)
class Mamba2Config:
    d_state: Width = 128
    d_conv: Taps = 4
    expand: Width = 2
    headdim: Count = 64
    ngroups: Count = 1
    dt_limit: Limits = (0.0, math.inf)
    rmsnorm: bool = True
    norm_before_gate: bool = False
    bias: bool = False
    conv_bias: bool = True
    num_heads: Width | None = None  # None: expand * d_model / headdim
    norm_groups: Count | None = None  # of the gated norm. None: ngroups
    in_multiplier: Positive = 1.0
    projection_multipliers: tuple[Positive, Positive, Positive, Positive, Positive] = (1.0,) * 5  # of z, x, B, C and dt
    out_multiplier: Positive = 1.0

    def channels(self, d_model: int) -> int:
        return self.num_heads * self.headdim if self.num_heads else self.expand * d_model

    def check(self, d_model: int) -> None:
        _check_heads("model.mamba2", self.channels(d_model), self.headdim, self.ngroups)
        _check_divides("model.mamba2.norm_groups", self.norm_groups or 1, self.channels(d_model), "channels")


@dataclass(frozen=True)
class Mamba3Config:
    d_state: Width = 128
    expand: Width = 2
    headdim: Count = 64
    ngroups: Count = 1
    rope_fraction: Share = 0.5
    is_mimo: bool = False
    mimo_rank: Annotated[int, Rule("from 1 to 8", lambda value: 1 <= value <= 8)] = 4
    is_outproj_norm: bool = False
    A_floor: Positive = 1e-4
    A_activation: Literal["heavy_tail", "softplus"] = "heavy_tail"

    def check(self, d_model: int) -> None:
        _check_heads("model.mamba3", self.expand * d_model, self.headdim, self.ngroups)
        if self.d_state % 2 or self.d_state * self.rope_fraction < 2:
            raise MambaError(f"'model.mamba3.d_state' must be even and leave a pair to rotate, not {self.d_state}")


@dataclass(frozen=True)
class AttentionConfig:
    num_heads: Width | None = None  # None: d_model / 64, rounded up
    num_heads_kv: Count | None = None  # None: num_heads
    head_dim: Width | None = None  # None: d_model / num_heads
    rotary_emb_dim: Natural = 0
    rotary_emb_base: Positive = 10000.0
    softmax_scale: Positive | None = None  # None: head_dim ** -0.5
    d_conv: Taps | None = None
    qkv_proj_bias: bool = True
    out_proj_bias: bool = True
    rotary_scaling: Literal["none", "linear", "llama3"] = "none"
    rotary_factor: Positive = 1.0  # by which the frequencies are divided
    # Llama 3 divides those that turn under `low` times in so many tokens, and none that turn over `high` times.
    rotary_original_length: Count = 8192
    rotary_low_freq_factor: Positive = 1.0
    rotary_high_freq_factor: Positive = 4.0
    in_multiplier: Positive = 1.0
    out_multiplier: Positive = 1.0

    def sizes(self, d_model: int) -> tuple[int, int, int]:
        """Query heads, key heads and the width of each."""
        heads = self.num_heads or math.ceil(d_model / 64)
        return heads, self.num_heads_kv or heads, self.head_dim or d_model // heads

    def check(self, d_model: int) -> None:
        heads, key_heads, width = self.sizes(d_model)
        if self.head_dim is None:
            _check_divides("model.attention.num_heads", heads, d_model, "channels")
        _check_divides("model.attention.num_heads_kv", key_heads, heads, "heads")
        if self.rotary_emb_dim % 2 or self.rotary_emb_dim > width:
            wanted = f"even and at most the head's {width} channels"
            raise MambaError(f"'model.attention.rotary_emb_dim' must be {wanted}, not {self.rotary_emb_dim}")
        if self.rotary_scaling == "none" and self.rotary_factor != 1:
            raise MambaError("'model.attention.rotary_factor' does nothing without 'model.attention.rotary_scaling'")
        if self.rotary_low_freq_factor >= self.rotary_high_freq_factor:
            raise MambaError("'model.attention.rotary_high_freq_factor' must be above 'rotary_low_freq_factor'")


@dataclass(frozen=True)
class MlpConfig:
    width: Width | None = None  # None: d_intermediate, rounded up to a multiple of 128 as mamba-ssm does
    activation: Activation = "swiglu"
    bias: bool = False
    gate_multiplier: Positive = 1.0
    out_multiplier: Positive = 1.0

    def check(self, d_model: int) -> None:
        if self.gate_multiplier != 1 and self.activation != "swiglu":
            raise MambaError(f"'model.mlp.gate_multiplier' does nothing for {self.activation!r}, which has no gate")


@dataclass(frozen=True)
class MoeConfig:
    experts: Annotated[int, Rule("from 2 to 512", lambda value: 2 <= value <= 512)] = 8
    top_k: Annotated[int, Rule("from 1 to 32", lambda value: 1 <= value <= 32)] = 2  # experts for each token
    width: Width | None = None  # of an expert. None: d_model
    shared_width: WidthOrZero = 0  # of an MLP that every token takes as well
    activation: Activation = "swiglu"
    router: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid also has a bias that only steers the choice
    normalize: bool = True  # whether the chosen experts' scores are divided by their sum
    scale: Positive = 1.0
    groups: Annotated[int, Rule("from 1 to 32", lambda value: 1 <= value <= 32)] = 1
    top_groups: Count = 1  # a token chooses within so many groups: those whose best two experts score most

    def check(self, d_model: int) -> None:
        _check_divides("model.moe.groups", self.groups, self.experts, "experts")
        size = self.experts // self.groups
        if self.top_groups > self.groups or size < 2:
            raise MambaError("'model.moe.groups' must be at least 'model.moe.top_groups', with two experts in each")
        if self.top_k > size * self.top_groups:
            raise MambaError(
                f"'model.moe.top_k' is {self.top_k}, but a token has {size * self.top_groups} experts to choose from"
            )


@dataclass(frozen=True)
class DragonConfig:
    heads: Width = 4
    expand: Width = 4
    memory: Literal["rho", "rwkv8"] = "rho"
    position: Literal["alibi", "rope", "pope"] = "alibi"
    slopes: tuple[NotNegative, ...] | None = None  # None: 2 ** (-head / heads)
    threshold: NotNegative = 0.0
    norm: Literal["standard", "tanh", "erf"] = "standard"  # which is RMSNorm or LayerNorm, as `rms_norm` says

    def latent(self, d_model: int) -> int:
        """The width of a head."""
        return self.expand * d_model // self.heads

    def check(self, d_model: int) -> None:
        _check_divides("model.dragon.heads", self.heads, self.expand * d_model, "channels")
        if self.memory == "rwkv8" and self.position != "alibi":
            raise MambaError("'model.dragon.position' does nothing for the memory 'rwkv8', which learns its decay")
        if self.position == "rope" and self.latent(d_model) % 2:
            raise MambaError(f"'model.dragon.position' 'rope' needs heads of even width, not {self.latent(d_model)}")
        if self.slopes is not None and (self.memory, self.position, len(self.slopes)) != ("rho", "alibi", self.heads):
            raise MambaError(
                f"'model.dragon.slopes' needs 'rho' with 'alibi', and a value for each of {self.heads} heads"
            )


@dataclass(frozen=True)
class ModelConfig:
    d_model: Width
    n_layer: Depth
    vocab_size: Count = 256
    layers: Annotated[tuple[str, ...], Rule("at least one kind", bool)] = ("mamba2",)  # repeats to fill n_layer
    d_intermediate: WidthOrZero = 0  # if given, an MLP follows each mixer that has no second block
    rms_norm: bool = True
    norm_eps: Positive = 1e-5
    pad_vocab_size_multiple: Count = 16
    tie_embeddings: bool = True
    dropout: Fraction = 0.0
    bidirectional: bool = False
    ternary: bool = False
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0  # of every block's output
    logits_multiplier: Positive = 1.0
    mamba1: Mamba1Config = Mamba1Config()
    mamba2: Mamba2Config = Mamba2Config()
    mamba3: Mamba3Config = Mamba3Config()
    attention: AttentionConfig = AttentionConfig()
    mlp: MlpConfig = MlpConfig()
    moe: MoeConfig = MoeConfig()
    dragon: DragonConfig = DragonConfig()

    def __post_init__(self) -> None:
        if len(self.layers) > self.n_layer:
            raise MambaError(f"'model.layers' lists {len(self.layers)} kinds, but 'model.n_layer' is {self.n_layer}")
        for kind in self.kinds:
            getattr(self, kind).check(self.d_model)
        if "mlp" in self.kinds and not self.mlp_width:
            raise MambaError("missing key 'model.mlp.width': 'model.layers' has an 'mlp'")
        if self.ternary and "moe" in self.kinds:
            raise MambaError("'model.ternary' is not for 'moe' layers")
        if self.is_dragon and self.residual_multiplier != 1:
            raise MambaError("'model.residual_multiplier' is not for 'dragon' layers")
        if self.is_dragon and set(self.layers) != {"dragon"}:
            raise MambaError("'model.layers' cannot mix 'dragon' with other kinds: its layers share their weights")
        if self.is_dragon and (self.d_intermediate or self.bidirectional):
            key = "d_intermediate" if self.d_intermediate else "bidirectional"
            raise MambaError(f"'model.{key}' is not for 'dragon' layers")

    @property
    def is_dragon(self) -> bool:
        return "dragon" in self.layers

    @property
    def rotates_by_position(self) -> bool:
        """Whether a state of fixed size holds its tokens' exact positions."""
        return self.is_dragon and self.dragon.position != "alibi"

    @property
    def layer_kinds(self) -> list[str]:
        """An entry of `layers` for each layer."""
        return [self.layers[index % len(self.layers)] for index in range(self.n_layer)]

    @property
    def blocks(self) -> list[tuple[str, ...]]:
        """Each layer's blocks."""
        return [self.blocks_of(layer) for layer in self.layer_kinds]

    @property
    def kinds(self) -> list[str]:
        """The kinds of block that the model has. Each is the name of a section."""
        blocks = (block for layer in self.layers for block in self.blocks_of(layer))
        return list(dict.fromkeys(kind for block in blocks for kind in block.split("&")))

    @property
    def mlp_width(self) -> int:
        return self.mlp.width or round_up(self.d_intermediate, 128)

    @property
    def padded_vocab_size(self) -> int:
        return round_up(self.vocab_size, self.pad_vocab_size_multiple)

    @property
    def branches(self) -> int:
        """How many times the model adds to its residual stream."""
        repeats, rest = divmod(self.n_layer, len(self.layers))
        counts = [len(self.blocks_of(layer)) for layer in self.layers]
        return repeats * sum(counts) + sum(counts[:rest])

    def blocks_of(self, layer: str) -> tuple[str, ...]:
        first, *rest = (kind.strip() for kind in layer.split("+"))
        mixes = first in (*MIXERS, PARALLEL)
        if not rest and (mixes or first in (*FEED_FORWARDS, "dragon")):
            return (first, "mlp") if mixes and self.d_intermediate else (first,)
        if mixes and len(rest) == 1 and rest[0] in FEED_FORWARDS:
            return first, rest[0]
        wanted = f"one of {', '.join((*MIXERS, PARALLEL, *FEED_FORWARDS))}, dragon, or two blocks such as mamba2+mlp"
        raise MambaError(f"'model.layers' must be {wanted}, not {layer!r:.60}")


def _check_heads(section: str, channels: int, headdim: int, groups: int) -> None:
    _check_divides(f"{section}.headdim", headdim, channels, "channels")
    _check_divides(f"{section}.ngroups", groups, channels // headdim, "heads")


def _check_divides(key: str, value: int, whole: int, of_what: str) -> None:
    if whole % value:
        raise MambaError(f"{key!r} must divide the {whole} {of_what}, and {value} does not")
