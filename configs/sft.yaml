# Fine-tunes a model on conversations or other examples, with LoRA. Add init=MODEL and data.path=FILE.
# To train every weight, add finetune.lora_rank=0 and optim.lr=2e-5.
finetune:
  lora_rank: 16

data:
  val_fraction: 0.05

train:
  epochs: 2
  batch_size: 2
  seq_len: 2048
  recompute: auto
  eval_every: 200

optim:
  lr: 3e-4
  warmup_steps: 5
  weight_decay: 0
