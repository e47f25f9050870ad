# PPO on a recurrent actor with a separate recurrent critic, under ZeRO-2 with DeepSpeedCPUAdam.
# `lit-rlhf predict` keeps the best of 4 samples. small/ppo_rwkv.yaml runs the same code on a CPU.
seed_everything: 0
model:
  class_path: lit_rlhf.PPO
  init_args:
    policy: RWKV/rwkv-4-169m-pile
    critic: RWKV/rwkv-4-169m-pile
    reward:
      - class_path: lit_rlhf.rewards.RewardModel
        init_args:
          model: OpenAssistant/reward-model-deberta-v3-large-v2
          # For a binned head whose score is sampled, run reward_model_binned.yaml and set:
          # model: runs/reward_model_binned/export
          # bin_score: sample
    sampling:
      max_new_tokens: 128
    best_of: 4
    value_init: orthogonal
    pooled_value: false  # true: one value a completion
    clip: 0.2
    value_clip: 0.2
    entropy_coef: 0.01
    kl_coef: 0.0  # above 0 adds the KL that the next three lines describe
    kl_estimator: full
    kl_to: sampler
    kl_in: loss
    optimizer:  # becomes DeepSpeedCPUAdam under offload
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-5, betas: [0.9, 0.99], eps: 1.0e-8, weight_decay: 0.0, fused: true}
    lr_multipliers: {time_mix: 1, time_decay: 2, time_first: 3}  # the second preset is 5, 5, 5
data:
  class_path: lit_rlhf.ExperienceDataModule
  init_args:
    prompts: Anthropic/hh-rlhf
    val_share: 0.01
    max_val_prompts: 128
    template: "User: {prompt}\n\nBot:"
    chat: false  # the template is the whole format
    max_prompt_tokens: 256
    overlong: cut
    prompts_per_round: 32
    epochs_per_round: 2
    updates_per_round: 4
trainer:
  default_root_dir: runs/ppo_rwkv
  max_epochs: 500
  check_val_every_n_epoch: 50
  gradient_clip_val: 1.0
  strategy: deepspeed_stage_2_offload
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: last, every_n_epochs: 50, save_on_train_epoch_end: true, enable_version_counter: false}
    - class_path: lit_rlhf.callbacks.ExportCallback
