# Over a GRPO config: REINFORCE++ (Hu 2025) whitens each token's return, net of KL, over the whole round.
model:
  init_args:
    advantage: reinforce++
    kl_in: reward
    kl_estimator: k1
