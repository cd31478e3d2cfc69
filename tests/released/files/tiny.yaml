
device: cpu
model: {d_model: 16, n_layer: 1, mamba2: {d_state: 4, headdim: 8}}
train: {steps: 3, batch_size: 2, seq_len: 16, log_every: 1, eval_tokens: 64}
optim: {lr: 1e-2}
sample: {max_tokens: 0}
