import numpy as np

from formulas import conv, linear

HYBRID = {"d_model": 32, "layers": ["mamba2", "attention"], "mamba2": {"d_state": 16, "headdim": 16}}
SMALL = {
    "attention": {
        **HYBRID,
        "n_layer": 2,
        "attention": {
            "num_heads": 4,
            "num_heads_kv": 2,
            "head_dim": 16,
            "rotary_emb_dim": 8,
            "d_conv": 4,
            "qkv_proj_bias": False,
            "out_proj_bias": False,
        },
    },
    "attention-odd": {
        **HYBRID,
        "n_layer": 2,
        "layers": ["attention", "mamba2"],
        "attention": {
            "num_heads": 3,
            "num_heads_kv": 1,
            "head_dim": 67,
            "rotary_emb_dim": 66,
            "rotary_emb_base": 50,
            "softmax_scale": 0.4,
            "rotary_scaling": "llama3",
            "rotary_factor": 4,
            "rotary_original_length": 64,
        },
    },
}
WIDE = {
    "attention-130m": {
        "d_model": 768,
        "n_layer": 2,
        "layers": ["mamba2", "attention"],
        "attention": {"rotary_emb_dim": 64},
    },
    "attention-groups": {
        "d_model": 768,
        "n_layer": 2,
        "layers": ["attention", "mamba2"],
        "attention": {"num_heads": 8, "num_heads_kv": 2, "head_dim": 128, "rotary_emb_dim": 64, "d_conv": 4},
    },
}


def rotate(heads, position, frequencies):
    pairs = len(frequencies)
    turned = (heads[:, :pairs] + 1j * heads[:, pairs : 2 * pairs]) * np.exp(1j * position * np.array(frequencies))
    return np.concatenate([turned.real, turned.imag, heads[:, 2 * pairs :]], axis=1)


def frequency(own, pair):
    plain = own.rotary_emb_base ** (-2 * pair / own.rotary_emb_dim)
    turns, low, high = (
        own.rotary_original_length * plain / (2 * np.pi),
        own.rotary_low_freq_factor,
        own.rotary_high_freq_factor,
    )
    if own.rotary_scaling != "llama3" or turns < low:
        return plain / own.rotary_factor
    smooth = min(1, (turns - low) / (high - low))
    return (1 - smooth) * plain / own.rotary_factor + smooth * plain


def mix(config, weights, u):
    own, (heads, key_heads, width) = config.attention, config.attention.sizes(config.d_model)
    qkv = linear(weights, "in_proj", u)
    qkv = conv(weights, "conv1d", qkv) if own.d_conv else qkv

    keys, values, y = [], [], []
    frequencies = [frequency(own, pair) for pair in range(own.rotary_emb_dim // 2)]
    for t, token in enumerate(qkv):
        q, k, v = np.split(token.reshape(-1, width), [heads, heads + key_heads])
        q, k = (rotate(each, t, frequencies) for each in (q, k))
        keys.append(k.repeat(heads // key_heads, axis=0))
        values.append(v.repeat(heads // key_heads, axis=0))
        shares = np.exp(np.einsum("hd,shd->sh", q, keys) * (own.softmax_scale or width**-0.5))
        y.append(np.einsum("sh,shd->hd", shares / shares.sum(axis=0), values).ravel())
    return linear(weights, "out_proj", np.array(y))
