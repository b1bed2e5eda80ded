# Train a LoRA adapter for Llama 3.1 8B on votes, on one H100. The model is gated: run `hf auth login` first.
#   unbroken plan configs/kto_8b_lora.yaml --gpus 1 --gpu h100
run_dir: runs/kto-8b
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  lora: {r: 16, alpha: 16}     # with the adapter off, the same weights are the reference
objective:
  name: kto
  max_prompt_length: 1024
data:
  train: trl-lib/kto-mix-14k
  holdout: 0.02
  max_length: 2048
train:
  batch_size: 32
optimizer:
  lr: 5.0e-6
  warmup_ratio: 0.1
