# Align SmolLM3-3B with DPO, on 8 H100s. To follow smollm3_sft, add model.path=runs/smollm3-sft.
#   unbroken plan configs/smollm3_dpo.yaml --gpus 8 --gpu h100
run_dir: runs/smollm3-dpo
model:
  path: HuggingFaceTB/SmolLM3-3B
objective:
  name: dpo
  beta: 0.05
data:
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: {path: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
  max_length: 4096
train:
  batch_size: 128
optimizer:
  lr: 1.0e-6
  warmup_ratio: 0.1
eval:
  every_steps: 100
