"""The checkpoint side of every algorithm."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn

from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import FORMAT_VERSION, KEY, own_part, require_same_shapes, require_same_sources
from lit_rlhf.checkpoints.settings import is_unstored, plain
from lit_rlhf.errors import require
from lit_rlhf.models.reference import AdapterReference
from lit_rlhf.runtime.guarded_io import describe_strategy
from lit_rlhf.strategies.sharding import assign, full_shape, full_tensor
from lit_rlhf.strategies.zero import settle


class CheckpointedModule(LightningModule):
    """Saves what trains and what cannot be loaded again; of other frozen weights, only a fingerprint."""

    def __init__(self) -> None:
        super().__init__()
        self._fingerprints: dict[str, Tensor] = {}  # by setting, of weights as they were loaded
        self._snapshot_names: set[str] = set()  # frozen parameters that have no source
        arguments = _given_hyperparameters.get()  # LightningCLI's, which are plain already
        if arguments is None:
            calls = collect_init_args(inspect.currentframe(), [], classes=(CheckpointedModule,))  # type: ignore[arg-type]
            arguments = calls[-1]  # of the class that the user called
        self._set_hparams(plain(arguments))
        self._hparams_initial = plain(arguments)

    def build(self) -> None:
        """Load the networks, if that has not happened yet."""
        raise NotImplementedError

    def run_state(self) -> dict[str, Any]:
        """Plain values that a resumed run needs. Subclasses add theirs."""
        return {}

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        pass

    def _frozen_names(self) -> set[str]:
        frozen = {name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
        return frozen | {name for name, _ in self.named_buffers() if name.startswith("reference.")}

    def _trained_shapes(self) -> dict[str, list[int]]:
        return {name: full_shape(p) for name, p in self.named_parameters() if p.requires_grad}

    def _named_snapshots(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if name in self._snapshot_names}

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        self.build()
        return super().parameters(recurse)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        self.build()
        state = super().state_dict(*args, **kwargs)
        for name in self._frozen_names():
            state.pop(kwargs.get("prefix", "") + name, None)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.build()
        report = super().load_state_dict(state_dict, strict=False, assign=assign)
        frozen = self._frozen_names()
        report.missing_keys[:] = [name for name in report.missing_keys if name not in frozen]
        require(not strict or not (report.missing_keys or report.unexpected_keys), f"The weights do not fit: {report}")
        return report

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        settle(self.trainer)
        reference = getattr(self, "reference", None)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain(self.hparams)
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "strategy": describe_strategy(self.trainer),
            "fingerprints": self._fingerprints,
            "shapes": self._trained_shapes(),
            "snapshots": {name: full_tensor(p).cpu() for name, p in self._named_snapshots().items()},
            "bare_reference": isinstance(reference, AdapterReference) and reference.is_bare,
            "state": self.run_state(),
        }

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raise a `UsageError` unless the checkpoint fits this module."""
        saved = own_part(checkpoint)
        require_same_shapes(saved["shapes"], self._trained_shapes())
        require_same_sources(saved["fingerprints"], self._fingerprints)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_checkpoint(checkpoint)
        saved = own_part(checkpoint)
        for name, parameter in self.named_parameters():
            if name in saved["snapshots"]:
                assign(parameter, saved["snapshots"][name])
                self._snapshot_names.add(name)
        reference = getattr(self, "reference", None)
        if saved.get("bare_reference") and isinstance(reference, AdapterReference):
            reference.return_to_base()  # `policy` may be the very module whose adapter that run trained
        self.load_run_state(saved["state"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike,
        map_location: torch.device | str | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """From a file, or a ZeRO or FSDP2 folder. Keywords replace the saved arguments."""
        checkpoint = files.read(checkpoint_path, weights_only)
        checkpoint["state_dict"] = files.read_weights(checkpoint_path, checkpoint)
        saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        missing = [name for name, value in saved.items() if is_unstored(value) and name not in kwargs]
        require(
            not missing,
            f"A checkpoint cannot store the Python objects given as {', '.join(f'`{name}`' for name in missing)}. Pass "
            f"them again: {cls.__name__}.load_from_checkpoint(path, {', '.join(f'{name}=...' for name in missing)}).",
        )
        module: Any = _load_state(cls, checkpoint, strict=strict, **kwargs)
        if (
            "_instantiator" in saved
        ):  # a config's classes have become objects, which the next checkpoint could not store
            module._hparams, module._hparams_initial = saved | plain(kwargs), saved | plain(kwargs)
        return module if map_location is None else module.to(map_location)
