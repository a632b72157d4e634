# yaml-language-server: $schema=../docs/recipe.schema.json
# Continues SmolLM2-135M on Wikipedia text while watching what it forgets. Small enough for a CPU.
# It reads five JSON Lines files, each with a `text` field, from the working directory.
run_dir: runs/forgetting
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 512
  train: wiki-train.jsonl
training:
  train_iters: 20
  global_batch_size: 4
optimizer:
  lr: 3e-4
  warmup_iters: 2
validation:
  eval_interval: 10
  eval_at_step_zero: true
  sets:
    wiki: wiki.jsonl
    code: code.jsonl
    math: math.jsonl
    shakespeare: shakespeare.jsonl
