# Fine-tune Llama 3.1 8B over a 4-bit base, on one 16 GB card. The model is gated: run `hf auth login` first.
#   unbroken plan configs/qlora_8b.yaml --gpus 1 --gpu t4
run_dir: runs/qlora-8b
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  quantize: nf4
  lora: {r: 16, alpha: 32}
data:
  train: trl-lib/Capybara
  holdout: 0.01
  max_length: 2048
optimizer:
  lr: 2.0e-4
  warmup_ratio: 0.03
