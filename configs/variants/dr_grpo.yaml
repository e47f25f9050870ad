# Over a GRPO config: Dr. GRPO (Liu et al. 2025) divides by neither the group's deviation nor a completion's length.
model:
  init_args:
    advantage: dr_grpo
    aggregation: constant
    kl_coef: 0.0
