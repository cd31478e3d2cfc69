# The smallest published size, as Mamba-2. For another family, add model.layers=mamba1 or model.layers=mamba3.
# It needs data.path=...; the schedule covers 2.5 billion tokens, about 20 for each parameter.
tokenizer: EleutherAI/gpt-neox-20b

model:
  d_model: 768
  n_layer: 24
  vocab_size: 50277
  layers: mamba2

data:
  val_fraction: 0.005

train:
  steps: 4800
  batch_size: 16
  seq_len: 2048
  accumulate: 16
  recompute: auto
  log_every: 1
  eval_every: 250
  save_every: 250

optim:
  lr: 3e-3
  warmup_steps: 400
  final_lr_fraction: 0.01
