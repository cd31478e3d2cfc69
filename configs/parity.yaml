# Parity in one layer of Mamba-3. The first run writes the example's data, parity.jsonl.
# For the same run with Mamba-2, add model.layers=mamba2.
dtype: f32  # 16 bits would round the angle of every turn
seed: 1  # some seeds never find the turn

model:
  d_model: 32
  n_layer: 1
  vocab_size: 64
  tie_embeddings: false
  layers: [mamba3]
  mamba2: {d_state: 16, headdim: 16}
  mamba3: {d_state: 16, headdim: 16, A_activation: softplus}  # whose decay falls off much faster

data:
  path: parity.jsonl
  val_fraction: 0

train:
  steps: 4000
  batch_size: 4
  seq_len: 512
  carry_state: true  # an example that a window cuts keeps its beginning
  log_every: 100
  save_every: 0

optim:
  lr: 3e-2
  warmup_steps: 100
  final_lr_fraction: 0.01
  weight_decay: 0
  eps: 1e-15  # keeps refining the angle when the loss is almost 0

sample:
  max_tokens: 0
