run_dir: pretrain
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct   # for its architecture, tokenizer and chat template
  init: scratch
  overrides: {hidden_size: 128, intermediate_size: 384, num_hidden_layers: 2, num_attention_heads: 2, num_key_value_heads: 2}
data: {train: text.txt, holdout: 0.02, max_length: 128}
train: {batch_size: 8, max_steps: 60}
optimizer: {lr: 5.0e-3, warmup_steps: 5}
checkpoint: {every_steps: 10}
