# Over sft.yaml: a few steps of distilgpt2 on a CPU.
model:
  init_args:
    policy: distilbert/distilgpt2
    warmup_steps: 2
data:
  init_args:
    max_tokens: 128
    examples_per_step: 8
trainer:
  default_root_dir: runs/sft_small
  max_steps: 20
  precision: 32-true
  accumulate_grad_batches: 1
