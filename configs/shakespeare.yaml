# A byte-level Mamba-2 for a megabyte of text, such as tinyshakespeare, on a GPU. Pass data.path=FILE.
# So little text is soon learnt by heart, hence the strong dropout and weight decay.
model:
  d_model: 256
  n_layer: 6
  dropout: 0.2
  mamba2:
    d_state: 64

train:
  steps: 1200
  batch_size: 64
  seq_len: 256
  eval_every: 200
  save_every: 0

optim:
  lr: 4e-3
  warmup_steps: 50
  final_lr_fraction: 0.02
  weight_decay: 3.0
