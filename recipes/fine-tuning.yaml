# yaml-language-server: $schema=../docs/recipe.schema.json
# Teaches the base SmolLM2-135M to answer GSM8K's questions in a chat. See docs/fine-tuning.md.
run_dir: runs/fine-tuning
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M
  lora: {rank: 16}
  add_tokens: ["<|im_start|>", "<|im_end|>"]  # the template's markers, which the base never learnt
data:
  seq_len: 512
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # for its chat template
  train: {path: math-chat.jsonl, holdout: 0.1}
training: {epochs: 2, global_batch_size: 4}
optimizer: {lr: 1e-3, warmup_ratio: 0.1}
validation:
  eval_at_step_zero: true
  eval_interval: 30
  sets: {code: code.jsonl, shakespeare: shakespeare.jsonl}
