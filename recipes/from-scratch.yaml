# yaml-language-server: $schema=../docs/recipe.schema.json
# Trains a small Llama from random weights on a blend of two sources. It downloads nothing, and is
# small enough for a CPU. Paths start at the working directory. See docs/first-run.md.
run_dir: runs/from-scratch
model:
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
data:
  tokenizer: bytes  # or a hub id, a folder or a tokenizer.json
  seq_len: 128
  train:  # what is held out becomes the sets holdout/prose and holdout/code
    prose: {path: prose.jsonl, weight: 0.7, holdout: 0.1}
    code: {path: code.jsonl, weight: 0.3, holdout: 0.1}
training: {train_iters: 400, global_batch_size: 16, log_interval: 20}
optimizer: {lr: 3e-3, warmup_ratio: 0.05}
validation: {eval_at_step_zero: true, eval_interval: 100}
checkpoint: {save_interval: 50}
