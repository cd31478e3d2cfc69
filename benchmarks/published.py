"""The sizes of published hybrids, as keys of their `config.json`. Benchmarks fill them with random weights."""

from mamba_rt.checkpoint import configs
from mamba_rt.nn.config import ModelConfig

_NEMOTRON = {"model_type": "nemotron_h", "vocab_size": 131072, "ssm_state_size": 128, "n_groups": 8, "head_dim": 128}

PUBLISHED: dict[str, dict] = {
    "nemotron-nano-9b-v2": {
        **_NEMOTRON,
        "hidden_size": 4480,
        "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
        "mamba_num_heads": 128,
        "mamba_head_dim": 80,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "intermediate_size": 15680,
    },
    "nemotron-3-nano-30b-a3b": {
        **_NEMOTRON,
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "granite-4-h-tiny": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "tie_word_embeddings": True,
        "hidden_size": 1536,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)],
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "rms_norm_eps": 1e-5,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.0078125,
        "logits_scaling": 6,
    },
    "falcon-h1-tiny": {
        "model_type": "falcon_h1",
        "vocab_size": 32768,
        "tie_word_embeddings": True,
        "hidden_size": 512,
        "num_hidden_layers": 24,
        "mamba_d_ssm": 768,
        "mamba_n_heads": 24,
        "mamba_d_state": 64,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rope_theta": 1e11,
        "intermediate_size": 768,  # which gives the model its 90M parameters
        "embedding_multiplier": 0.11083984375,
        "lm_head_multiplier": 0.078125,
    },
}


def keys_of(name: str) -> dict:
    """A Granite's name may end in how many layers to keep, as in granite-4-h-tiny/10."""
    name, _, layers = name.partition("/")
    keys = PUBLISHED[name]
    if not layers:
        return keys
    return keys | {"num_hidden_layers": int(layers), "layer_types": keys["layer_types"][: int(layers)]}


def config_of(name: str) -> ModelConfig:
    return configs.read(keys_of(name))
