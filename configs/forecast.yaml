# Regression at every step of float sequences. The first run writes the example's data, forecast.npz.
model:
  d_model: 32
  n_layer: 2
  mamba2: {d_state: 16, headdim: 16}

head:
  task: regression

data:
  path: forecast.npz

train:
  steps: 300
  batch_size: 8
  eval_every: 100

optim:
  lr: 1e-2
  warmup_steps: 10
