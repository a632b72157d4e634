# yaml-language-server: $schema=../docs/recipe.schema.json
# Branches trunk.yaml's run at step 48, and decays the rate over 16 more steps. The model, the
# optimizer, the baseline and the steered share come from the checkpoint. The trunk is not changed.
# Give it the same files as the trunk. See docs/continued-pretraining.md.
run_dir: runs/cool-down
data:
  seq_len: 128
  train:
    new: {path: new.jsonl, weight: 0.9}
    old: {path: old.jsonl, weight: 0.1}  # another weight would restart the steering from it
training:
  train_iters: 64  # steps count on from the trunk's: 48, plus decay_iters
  global_batch_size: 8
optimizer: {lr: 1e-4, warmup_iters: 4, schedule: wsd, decay_iters: 16}
validation:
  eval_at_step_zero: true
  eval_interval: 24
  sets:
    new: new-valid.jsonl
    old: {path: old-valid.jsonl, eval_interval: 4, max_regression: 0.05, protected_by: old}
checkpoint:
  branch_from: runs/trunk/checkpoints/step-00000048
