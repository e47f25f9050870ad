# Over a GRPO config: RLOO (Ahmadian et al. 2024) takes the mean of a group's other rewards, net of KL, as the baseline.
model:
  init_args:
    advantage: rloo
    aggregation: constant
    kl_in: reward
    kl_estimator: k1
