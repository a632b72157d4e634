# yaml-language-server: $schema=../docs/recipe.schema.json
# Continues SmolLM2-135M on Wikipedia text, and replays as much Python as it takes to keep the
# `code` set within 0.1 nats of where it began. Small enough for a CPU.
# It reads JSON Lines files, each with a `text` field, from the working directory.
run_dir: runs/steered
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 128
  train:
    wiki: {path: wiki-train.jsonl, weight: 0.98}
    python: {path: python-train.jsonl, weight: 0.02}
training:
  train_iters: 64
  global_batch_size: 8
optimizer:
  lr: 3e-4
  warmup_iters: 4
validation:
  eval_at_step_zero: true
  sets:
    code: {path: code-odd.jsonl, eval_interval: 4, max_regression: 0.1, protected_by: python}
    code-unsteered: code-even.jsonl  # the unbiased test
    wiki: wiki.jsonl
    math: math.jsonl
    shakespeare: shakespeare.jsonl
