# Over ppo_lora.yaml: short replies of distilgpt2 on a CPU, logged to CSV. Run small/reward_model.yaml first.
model:
  init_args:
    policy: distilbert/distilgpt2
    reward:
      init_args:
        model: runs/reward_model_small/export
        max_length: 64
    sampling:
      max_new_tokens: 16
    lr: 2.0e-4
data:
  init_args:
    val_share: 0.15
    max_val_prompts: 96
    max_prompt_tokens: 32
    epochs_per_round: 2
trainer:
  default_root_dir: runs/ppo_lora_small
  max_epochs: 30
  check_val_every_n_epoch: 30
  accumulate_grad_batches: 1
  logger: true
