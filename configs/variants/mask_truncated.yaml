# Over a GRPO config: completions that ran out of tokens stay out of the loss (DAPO's overlong filtering).
model:
  init_args:
    mask_truncated: true
