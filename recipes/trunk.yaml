# yaml-language-server: $schema=../docs/recipe.schema.json
# Continues pretraining on a new domain, and replays as much old text as it takes to hold a budget
# on forgetting. The rate is constant; cool-down.yaml decays it in a branch. Small enough for a CPU.
# Paths start at the working directory. See docs/continued-pretraining.md.
run_dir: runs/trunk
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 128
  train:
    new: {path: new.jsonl, weight: 0.9}
    old: {path: old.jsonl, weight: 0.1}  # where steering starts
training: {train_iters: 48, global_batch_size: 8}
optimizer: {lr: 1e-4, warmup_iters: 4, schedule: constant}
validation:
  eval_at_step_zero: true
  eval_interval: 24
  sets:
    new: new-valid.jsonl
    old: {path: old-valid.jsonl, eval_interval: 4, max_regression: 0.05, protected_by: old}
checkpoint:
  keep_every: 24  # the steps that can be branched from
