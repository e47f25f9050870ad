"""Exports the policy of a module that is in memory: gathers its weights, and has the first rank write them."""

import os
from typing import TYPE_CHECKING

from lit_rlhf.checkpoints import hub
from lit_rlhf.checkpoints.export import MEMORY_ADVICE, DType, ExportOptions, as_trained, write_model
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.core.errors import memory_advice, require
from lit_rlhf.data.prompts import end_of_turn
from lit_rlhf.distributed.strategy import finish_prefetch, is_sharded
from lit_rlhf.models.writing import StoredTensors, stored_tensors
from lit_rlhf.runtime.run_folder import RunFolder

if TYPE_CHECKING:
    from lit_rlhf.modules.base import PolicyModule


def export_policy(
    module: "PolicyModule",
    folder: str | os.PathLike,
    *,
    adapter: bool,
    best: bool,
    dtype: DType | None,
    push_to_hub: str | None,
) -> None:
    """Do the work of `PolicyModule.export`, which describes the arguments."""
    options = ExportOptions(adapter, dtype)
    trainer = module.attached_trainer
    require(trainer or not best, "`best` needs the Trainer of the run; or use `lit-rlhf export --best true`.")
    sharded = is_sharded(module.policy)
    writes = trainer is None or trainer.is_global_zero
    if not (writes or sharded):
        return
    if sharded:
        finish_prefetch(trainer)
    model = module.policy.model
    options.require_fits(model)
    resized = module.networks.is_resized
    try:
        # Every rank takes part in gathering sharded weights, also after the first one has failed.
        with (
            memory_advice(MEMORY_ADVICE),
            stored_tensors(model, adapter=adapter, dtype=options.dtype, with_embeddings=resized) as tensors,
        ):
            if writes:
                _write(module, tensors, folder, options, best=best)
    finally:
        if sharded and trainer:  # A rank that went on and failed would have rank 0 killed while it writes.
            trainer.strategy.barrier("export")
    if writes and push_to_hub:
        hub.push(as_path(folder), push_to_hub)


def _write(
    module: "PolicyModule", tensors: StoredTensors, folder: str | os.PathLike, options: ExportOptions, *, best: bool
) -> None:
    """Write the policy. With `best`, the run's best checkpoint replaces its weights."""
    checkpoint = None
    if best:
        checkpoint = RunFolder.of(module.trainer).read_best(module.run_metadata)
    module.networks.end_of_turn = end_of_turn(module.prompt_format, module.tokenizer)
    trained = as_trained(
        module.networks,
        module.run_metadata,
        module.prompt_format,
        module.tool_schemas,
        module.hparams,
        checkpoint,
    )
    write_model(trained, tensors, folder, options)
