# ZeRO-3 also shards the weights, the reference's and the critic's included.
trainer:
  strategy: deepspeed_stage_3
