run_dir: dpo
model: {path: sft}
objective: {name: dpo, max_prompt_length: 64}
data: {train: pairs.jsonl, eval: held_out_pairs.jsonl, max_length: 128}
train: {batch_size: 4, max_steps: 30}
optimizer: {lr: 3.0e-4}
checkpoint: {every_steps: 10}
