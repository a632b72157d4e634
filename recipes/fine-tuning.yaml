# yaml-language-server: $schema=../docs/recipe.schema.json
# Tunes an instruct model on a chat file with LoRA, and watches a benchmark. Small enough for a CPU.
# It needs the `tasks` extra. Paths start at the working directory. See docs/fine-tuning.md.
#   heldout train recipes/fine-tuning.yaml data.train.path=MY_CHATS.jsonl
run_dir: runs/fine-tuning
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  seq_len: 512
  train: {path: chats.jsonl, holdout: 0.1}  # a tenth is kept out of training, as the set `holdout`
training: {epochs: 1, global_batch_size: 4}
optimizer: {lr: 1e-3, warmup_ratio: 0.1}
validation:
  eval_at_step_zero: true
  eval_interval: 15
  tasks:
    arc_easy: {task: arc_easy, limit: 200}  # downloaded, unless you give it a `path`
  samples: ["A box holds 12 pencils. How many pencils are in 4 boxes?"]
checkpoint: {save_interval: 15}
