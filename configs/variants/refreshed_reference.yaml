# Over a GRPO config: the reference catches up with the policy every 50 rounds. It needs a kl_coef above 0.
model:
  init_args:
    reference_refresh: 50
