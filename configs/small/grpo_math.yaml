# Over grpo_math.yaml: the same code on a CPU, with built-in sums. For a run that learns, see grpo_arithmetic.yaml.
model:
  init_args:
    policy: HuggingFaceTB/SmolLM2-135M-Instruct
    sampling:
      max_new_tokens: 32
data:
  init_args:
    prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: train}
    val_prompts:
      class_path: lit_rlhf.tasks.Arithmetic
      init_args: {split: validation}
    prompts_per_round: 8
    updates_per_round: 4
trainer:
  default_root_dir: runs/grpo_math_small
  max_epochs: 10
  precision: 32-true
