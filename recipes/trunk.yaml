# yaml-language-server: $schema=../docs/recipe.schema.json
# A trunk: it trains at a constant rate, so it can go on for as long as you like. To get a finished
# model from one of its kept steps, branch it with cool-down.yaml.
run_dir: runs/trunk
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 1024
  train:
    web: {path: web.jsonl, weight: 1}
training:
  train_iters: 2000
  global_batch_size: 64
  skip_spikes: true
optimizer:
  lr: 3e-4
  warmup_iters: 50
  schedule: constant
validation:
  eval_interval: 100
  eval_at_step_zero: true
  sets:
    web: web-valid.jsonl
    curated: curated-valid.jsonl
checkpoint:
  save_interval: 100
  keep_every: 400
