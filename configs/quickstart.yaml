# A small Mamba-2 that learns to write Python, byte by byte, in about a minute on two CPU cores.
# For your own text, add data.path=book.txt.
model:
  d_model: 96
  n_layer: 2
  mamba2:
    d_state: 16
    headdim: 64

data:
  path: stdlib:*.py

train:
  steps: 1000
  batch_size: 16
  seq_len: 64
  eval_every: 250
  eval_tokens: 16384

optim:
  lr: 1e-2
  warmup_steps: 30
