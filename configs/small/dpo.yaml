# Over dpo.yaml: a few steps of distilgpt2 on a CPU. Run small/sft.yaml first.
model:
  init_args:
    policy: runs/sft_small/export
    warmup_steps: 2
data:
  init_args:
    max_tokens: 128
    examples_per_step: 8
trainer:
  default_root_dir: runs/dpo_small
  max_steps: 20
  precision: 32-true
  accumulate_grad_batches: 1
