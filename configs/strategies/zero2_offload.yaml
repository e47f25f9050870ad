# ZeRO-2, with the optimizer on the host.
trainer:
  strategy: deepspeed_stage_2_offload
