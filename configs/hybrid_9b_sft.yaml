# Fine-tune the text of Qwen3.5 9B, a hybrid of linear and full attention, on 8 H100s. Its vision tower is left alone.
# For speed, install its kernels first: pip install flash-linear-attention causal-conv1d
#   unbroken plan configs/hybrid_9b_sft.yaml --gpus 8 --gpu h100
run_dir: runs/qwen3.5-sft
model:
  path: Qwen/Qwen3.5-9B
data:
  train: trl-lib/Capybara
  holdout: 0.01
  max_length: 8192
train:
  batch_size: 128
optimizer:
  lr: 1.0e-5
  warmup_ratio: 0.03
