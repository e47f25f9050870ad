# Over ppo_dates.yaml: fewer, larger updates at a higher rate, which need far less time on a CPU.
model:
  init_args:
    kl_coef: 1.0  # the classifier sees the format alone, so only the reference keeps the digits right
    critic_lr: 1.0e-2
    lr: 2.0e-4
    lr_decay: linear
data:
  init_args:
    prompts_per_round: 64
    epochs_per_round: 2
    updates_per_round: 2
trainer:
  default_root_dir: runs/ppo_dates_small
