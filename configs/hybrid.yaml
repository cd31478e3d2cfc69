# The 130m model with attention in every eighth layer. The list repeats to fill the 24 layers.
extends: 130m.yaml
model:
  layers: [mamba2, mamba2, mamba2, mamba2, attention, mamba2, mamba2, mamba2]
  attention: {num_heads: 12, num_heads_kv: 4, rotary_emb_dim: 32}
optim:
  lr: 1.5e-3
