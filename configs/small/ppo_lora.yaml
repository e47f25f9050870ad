# Over ppo_lora.yaml: short film reviews on a CPU, logged to CSV. Run small/sft.yaml and small/reward_model.yaml first.
model:
  init_args:
    policy: runs/sft_small/export
    reward:
      - class_path: lit_rlhf.rewards.RewardModel
        init_args: {model: runs/reward_model_small/export}
      - class_path: lit_rlhf.rewards.Reward
        init_args:
          weight: 0.0  # only logged
          fn:
            class_path: lit_rlhf.rewards.ClassifierReward
            init_args: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
    sampling: {max_new_tokens: 16, temperature: 1.0, top_p: 1.0}
    val_group_size: 4
    kl_coef: 0.1
    lr: 5.0e-4
    critic_lr: 5.0e-4
data:
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.ReviewOpenings
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.ReviewOpenings
      init_args: {split: validation}
    test_prompts:
      class_path: lit_rlhf.tasks.ReviewOpenings
      init_args: {split: test}
    val_share: 0.0
    template: ""
    chat: null
    min_prompt_chars: 1
    prompts_per_round: 32
    epochs_per_round: 1
trainer:
  default_root_dir: runs/ppo_lora_small
  max_epochs: 20
  check_val_every_n_epoch: 20
  logger: true
