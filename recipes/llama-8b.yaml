# yaml-language-server: $schema=../docs/recipe.schema.json
# The shape of Llama 3.1 8B, trained from scratch on one node of 8 GPUs of 80 GB. See docs/scale.md.
#   heldout check recipes/llama-8b.yaml --world-size 8 --gpu-memory 80
#   scripts/launch.sh recipes/llama-8b.yaml
run_dir: runs/llama-8b
model:
  vocab_size: 128256            # Llama 3's, of which the placeholder tokenizer uses 49,152
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  rope_theta: 500000
  rope_scaling:
    rope_type: llama3
    factor: 8
    low_freq_factor: 1
    high_freq_factor: 4
    original_max_position_embeddings: 8192
  tie_word_embeddings: false
data:
  seq_len: 8192
  tokenizer: HuggingFaceTB/SmolLM2-135M             # PLACEHOLDER: use your own tokenizer
  train: {path: "trainer/**/*.py", format: text}    # PLACEHOLDER: this project's source
training:
  train_iters: 10000
  global_batch_size: 128
  log_interval: 10
  activation_checkpointing: selective
optimizer:
  lr: 3e-4
  min_lr: 3e-5
  warmup_iters: 500
validation:
  eval_interval: 500
  eval_at_step_zero: true
  sets:
    prose: {path: "docs/*.md", documents: paragraph}  # PLACEHOLDER: this project's manual
    code: {path: "data/**/*.py", format: text}        # PLACEHOLDER: more of its source
checkpoint:
  save_interval: 500
