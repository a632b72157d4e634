# A small model learns mostly Python, a little prose and no C++, and is scored on all three.
model:
  hidden_size: 96
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 3
data:
  tokenizer: bytes
  seq_len: 128
training:
  train_iters: 400
  global_batch_size: 16
  log_interval: 20
optimizer:
  lr: 6e-3
  warmup_iters: 20
validation:
  eval_interval: 100
  eval_at_step_zero: true
