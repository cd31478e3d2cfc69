# Forecasts a table's columns. The first run writes the example's data, timeseries.csv: a shop's sales by the hour.
# For your own table, add data.path=FILE data.time=COLUMN data.targets=COLUMN, and data.series=COLUMN if it has several.
model:
  d_model: 32
  n_layer: 2
  mamba2: {d_state: 16, headdim: 16}

head:
  task: forecast
  horizon: 24

data:
  path: timeseries.csv
  time: date
  targets: sales

train:
  steps: 600
  batch_size: 16
  seq_len: 96
  eval_every: 200
  eval_tokens: 65536

optim:
  lr: 1e-2
  warmup_steps: 20
