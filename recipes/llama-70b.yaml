# yaml-language-server: $schema=../docs/recipe.schema.json
# The shape of Llama 3.1 70B, trained from scratch on one node of 8 GPUs of 180 GB. See docs/scale.md.
# Its fp32 weights, gradients and moments alone take 141 GB on each, so no H100 or H200 holds it.
#   heldout check recipes/llama-70b.yaml --world-size 8 --gpu-memory 180
#   scripts/launch.sh recipes/llama-70b.yaml
run_dir: runs/llama-70b
model:
  vocab_size: 128256            # Llama 3's, of which the placeholder tokenizer uses 49,152
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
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
  activation_checkpointing: full
optimizer:
  lr: 1.5e-4
  min_lr: 1.5e-5
  warmup_iters: 500
validation:
  eval_interval: 500
  eval_at_step_zero: true
  sets:
    prose: {path: "docs/*.md", documents: paragraph}  # PLACEHOLDER: this project's manual
    code: {path: "data/**/*.py", format: text}        # PLACEHOLDER: more of its source
parallelism:
  tp: 8
checkpoint:
  save_interval: 500
