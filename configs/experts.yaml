# A small hybrid in which each token takes two of eight experts, and a shared MLP. It learns the quickstart's data.
extends: quickstart.yaml

model:
  layers: [mamba2+moe, attention+moe]
  attention: {num_heads: 3, num_heads_kv: 1, rotary_emb_dim: 32, qkv_proj_bias: false, out_proj_bias: false}
  moe: {experts: 8, top_k: 2, width: 64, shared_width: 128}

train:
  balance_loss: 0.01
