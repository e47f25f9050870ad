# Over sft_dates.yaml: the same stage for RWKV.
#   lit-rlhf new-model runs/dates_scratch_rwkv --family rwkv
model:
  init_args:
    policy: runs/dates_scratch_rwkv
trainer:
  default_root_dir: runs/sft_dates_rwkv
