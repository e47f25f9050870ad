# Over a GRPO config: DAPO (Yu et al. 2025): a higher upper clip, a token-level loss, dynamic sampling and overlong shaping.
model:
  init_args:
    clip: 0.2
    clip_high: 0.28
    aggregation: token
    refill_tries: 3
    tie_reward: 0  # only the first weighted reward counts, so the length penalty cannot hide a zero-variance group
    kl_coef: 0.0
    reward+:
      - class_path: lit_rlhf.rewards.LengthReward
        init_args: {max_tokens: 512, free_tokens: 410}  # set these to sampling.max_new_tokens, and to 80% of it
