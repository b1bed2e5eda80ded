# Pretrain SmolLM2-135M's architecture from scratch on plain text.
#   unbroken train configs/pretrain.yaml data.train='corpus/*.jsonl' data.eval=held_out.txt
run_dir: runs/pretrain
model:
  path: HuggingFaceTB/SmolLM2-135M
  init: scratch
data:
  train: data/train.txt
  max_length: 2048
train:
  batch_tokens: 524288
optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: wsd
  warmup_ratio: 0.01
eval:
  every_steps: 1000
