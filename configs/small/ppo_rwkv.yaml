# Over ppo_rwkv.yaml: the dates task on a CPU. Run small/sft_dates_rwkv.yaml and classifier_dates.yaml first.
model:
  init_args:
    policy: runs/sft_dates_rwkv/export
    critic: runs/sft_dates_rwkv/export
    reward:
      - class_path: lit_rlhf.rewards.ClassifierReward
        init_args: {model: runs/classifier_dates/export, label_column: label, output: logit}
      - class_path: lit_rlhf.rewards.Reward
        init_args: {fn: lit_rlhf.tasks.exact_match, weight: 0.0}  # only logged
    sampling:
      max_new_tokens: 12
    # The classifier sees the format alone, so only the reference keeps the digits right.
    kl_coef: 1.0
    kl_estimator: k1
    kl_to: reference
    kl_in: reward
    optimizer:
      init_args: {lr: 8.0e-4}
    critic_lr: 2.0e-3
    lr_decay: linear
data:
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: validation}
    test_prompts:
      class_path: lit_rlhf.tasks.Dates
      init_args: {split: test}
    val_share: 0.0
    max_val_prompts: null
    template: ""
    chat: null
    prompts_per_round: 64
    updates_per_round: 2
trainer:
  default_root_dir: runs/ppo_rwkv_small
  max_epochs: 160
  check_val_every_n_epoch: 20
