"""The name under which `modules.base` calls `loggers.prepare_wandb`."""

from lit_rlhf.runtime.loggers import prepare_wandb

prepare = prepare_wandb
