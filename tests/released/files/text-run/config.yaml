model:
  d_model: 16
  n_layer: 1
  vocab_size: 256
  layers:
  - mamba2
  d_intermediate: 0
  rms_norm: true
  norm_eps: 1.0e-05
  pad_vocab_size_multiple: 16
  tie_embeddings: true
  dropout: 0.1
  bidirectional: false
  ternary: false
  mamba1:
    d_state: 16
    d_conv: 4
    expand: 2
    dt_rank: null
    bias: false
    conv_bias: true
    mixer_rms_eps: null
  mamba2:
    d_state: 4
    d_conv: 4
    expand: 2
    headdim: 8
    ngroups: 1
    dt_limit:
    - 0.0
    - .inf
    rmsnorm: true
    norm_before_gate: false
    bias: false
    conv_bias: true
  mamba3:
    d_state: 128
    expand: 2
    headdim: 64
    ngroups: 1
    rope_fraction: 0.5
    is_mimo: false
    mimo_rank: 4
    is_outproj_norm: false
    A_floor: 0.0001
    A_activation: heavy_tail
  attention:
    num_heads: null
    num_heads_kv: null
    head_dim: null
    rotary_emb_dim: 0
    rotary_emb_base: 10000.0
    softmax_scale: null
    d_conv: null
    qkv_proj_bias: true
    out_proj_bias: true
  dragon:
    heads: 4
    expand: 4
    memory: rho
    position: alibi
    slopes: null
    threshold: 0.0
device: cpu
dtype: auto
graphs: true
gemm: deterministic
seed: 0
out: text-run
init: null
tokenizer: null
data:
  path:
  - book.txt
  val_path: []
  val_fraction: 0.1
train:
  steps: 3
  batch_size: 2
  seq_len: 16
  accumulate: 1
  recompute: none
  carry_state: false
  segment_len: null
  log_every: 1
  eval_every: 500
  eval_tokens: 64
  save_every: 1000
  keep_checkpoints: 3
  plot: false
  tensorboard: false
optim:
  lr: 0.01
  warmup_steps: 0
  final_lr_fraction: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  vector_decay: 0.0
  clip: 1.0
sample:
  prompt: ''
  max_tokens: 0
  temperature: 0.8
finetune:
  freeze: []
  unfreeze: []
  lora_rank: 0
  lora_alpha: null
  lora_targets: []
head:
  task: null
  per: step
  inputs: null
  outputs: null
