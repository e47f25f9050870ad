# Over reward_model.yaml: distilgpt2 on a CPU, for small/ppo_lora.yaml.
model:
  init_args:
    policy: distilbert/distilgpt2
    lr: 5.0e-5
    warmup_steps: 5
data:
  init_args:
    val_share: 0.15
    max_tokens: 64
    examples_per_step: 8
trainer:
  default_root_dir: runs/reward_model_small
  max_steps: 60
  precision: 32-true
  accumulate_grad_batches: 1
