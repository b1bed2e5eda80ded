# Train a LoRA adapter for the attention and the experts of Qwen3 30B-A3B, on 4 H100s.
#   unbroken plan configs/moe_30b_lora.yaml --gpus 4 --gpu h100
run_dir: runs/qwen3-moe-lora
model:
  path: Qwen/Qwen3-30B-A3B-Instruct-2507
  lora: {r: 8, alpha: 16, target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}
data:
  train: trl-lib/Capybara
  holdout: 0.01
  max_length: 4096
train:
  batch_size: 32
optimizer:
  lr: 1.0e-4
  warmup_ratio: 0.03
