run_dir: kto
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8}
objective: {name: kto, max_prompt_length: 24}
data: {train: pairs.jsonl, eval: held_out_pairs.jsonl, max_length: 48}   # each pair makes two examples
train: {batch_size: 8, max_steps: 10}
optimizer: {lr: 5.0e-4}
checkpoint: {every_steps: 4}
