# Fine-tune Llama 3.3 70B over a 4-bit base, on two 48 GB cards. The model is gated: run `hf auth login` first.
#   unbroken plan configs/qlora_70b.yaml --gpus 2 --gpu rtx-a6000
run_dir: runs/qlora-70b
model:
  path: meta-llama/Llama-3.3-70B-Instruct
  quantize: nf4
  lora: {r: 16, alpha: 32}
data:
  train: trl-lib/Capybara
  holdout: 0.01
  max_length: 4096
optimizer:
  lr: 1.0e-4
  warmup_ratio: 0.03
