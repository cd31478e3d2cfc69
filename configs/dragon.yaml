# A small Dragon that learns to write Python, byte by byte, on a CPU. For your own text, add data.path=book.txt.
# For a variant, add model.dragon.memory=rwkv8 or model.ternary=true.
model:
  layers: dragon
  d_model: 64
  n_layer: 3
  rms_norm: false
  tie_embeddings: false
  dragon:
    heads: 4
    expand: 4
    memory: rho
    position: alibi

data:
  path: stdlib:*.py

train:
  steps: 1000
  batch_size: 16
  seq_len: 64
  eval_every: 250
  eval_tokens: 16384

optim:
  lr: 5e-3
  warmup_steps: 30
