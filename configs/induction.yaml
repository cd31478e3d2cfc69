# Induction heads in two layers of Mamba-1. The first run writes the example's data, induction.jsonl.
dtype: f32
seed: 3  # some seeds never leave chance

model:
  d_model: 64
  n_layer: 2
  vocab_size: 16
  layers: [mamba1]

data:
  path: induction.jsonl
  val_fraction: 0

train:
  steps: 12000
  batch_size: 8
  seq_len: 1024
  carry_state: true  # an example that a window cuts keeps its beginning
  log_every: 100
  save_every: 0

optim:
  lr: 8e-3
  warmup_steps: 100
  weight_decay: 0
  eps: 1e-15  # keeps shrinking the leak of the state when the loss is almost 0

sample:
  max_tokens: 0
