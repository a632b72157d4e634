# yaml-language-server: $schema=../docs/recipe.schema.json
# Continues trunk.yaml's run from step 800, with the rate falling towards 0 over 200 steps and half
# of the samples from better data. The model comes from the checkpoint. The trunk is not changed.
run_dir: runs/cool-down
data:
  seq_len: 1024
  train:
    web: {path: web.jsonl, weight: 0.5}  # goes on from its place in the trunk
    curated: {path: curated.jsonl, weight: 0.5}
training:
  train_iters: 1000  # steps count on from the trunk's: 800, plus decay_iters
  global_batch_size: 64
  skip_spikes: true
optimizer:
  lr: 3e-4
  warmup_iters: 50
  schedule: wsd
  decay_iters: 200
validation:
  eval_interval: 100
  eval_at_step_zero: true
  sets:
    web: web-valid.jsonl
    curated: curated-valid.jsonl
checkpoint:
  save_interval: 100
  branch_from: runs/trunk/checkpoints/step-00000800
