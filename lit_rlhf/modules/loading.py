"""From a checkpoint to the module that saved it."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from lightning.pytorch import LightningModule

from lit_rlhf._patches.lightning import instantiate, set_hyperparameters
from lit_rlhf.checkpoints.settings import plain, require_stored
from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.checkpoints.trust import require_allowed


def load_module(
    kind: type[LightningModule],
    path: str | os.PathLike,
    arguments: Mapping[str, object],
    strict: bool | None,
    weights_only: bool | None,
    allow: Collection[str],
    trust_remote_code: bool,
) -> Any:
    """Do the work of `load_from_checkpoint`. The caller's `arguments` replace the saved ones."""
    checkpoint = read_checkpoint(locate(path), weights_only=weights_only, trust_remote_code=trust_remote_code)
    saved = plain(checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    checkpoint[kind.CHECKPOINT_HYPER_PARAMS_KEY] = saved
    taken = {name: value for name, value in saved.items() if name not in arguments}
    require_stored(taken, kind.__name__)
    if weights_only is not False:
        require_allowed(taken, [allow] if isinstance(allow, str) else allow, kind.__name__)
    module = instantiate(kind, checkpoint, strict, arguments)
    if "_instantiator" in saved:  # a config's classes are objects now, which the next checkpoint could not store
        set_hyperparameters(module, saved | plain(arguments))
    return module
