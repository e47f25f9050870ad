"""`lit-rlhf compare` samples several models on the same prompts, with the same random numbers."""

import gc
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.agents.outcome import no_reports, scored_together
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import lit_rlhf_part
from lit_rlhf.checkpoints.rebuilding import saved_policy, saved_tokenizer
from lit_rlhf.checkpoints.storage import as_path, is_remote
from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.cli.comparison import Comparison
from lit_rlhf.core.errors import UsageError, memory_advice, require
from lit_rlhf.data.prompts import end_of_turn
from lit_rlhf.datamodules.experience import HELD_OUT_PROMPTS_PER_DEVICE, ExperienceDataModule
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.models.networks import Networks
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.round import Group, require_a_whole_episode
from lit_rlhf.types import Prompt

# These of the config's `model_kwargs` apply to every compared model. Others, such as `revision`, are for its policy.
_SHARED_MODEL_KWARGS = ("trust_remote_code", "cache_dir", "local_files_only", "token")


def compare(
    names: Sequence[str],
    module: SamplingModule,
    data: ExperienceDataModule,
    trainer: Trainer,
    *,
    best: bool,
    output: str,
) -> None:
    """Print a table of each model's metrics, and write a page with their completions.

    `module` supplies the rewards and the settings, and is never built. One model is in memory at a time.
    """
    require(2 <= len(names) <= 26, "`compare` takes from 2 to 26 models.")  # Each is shown under a letter.
    require(
        data.test_prompts is not None or data.has_validation(),
        "There are no prompts to compare on: set `test_prompts`, `val_prompts` or `val_share`.",
    )
    # A wrong name or output path is reported before any sampling.
    checkpoints = [_find_checkpoint(name, module, best=best) for name in names]
    _require_writable(output)
    labels = [str(checkpoint or name) for name, checkpoint in zip(names, checkpoints, strict=True)]

    evaluator = _Evaluator(module, data, trainer)
    groups_by_model = []
    module.scorer.setup(trainer.strategy.root_device)
    try:
        for name, checkpoint, label in zip(names, checkpoints, labels, strict=True):
            rank_zero_info(f"Sampling {label}")
            with memory_advice("while loading a model: `compare` holds each on one device, in fp32."):
                groups = evaluator.sample(_make_networks(name, checkpoint, module))
            _require_scores(groups, module)
            groups_by_model.append(groups)
            gc.collect()
    finally:
        module.scorer.close()

    if module.agent is not None:  # What it reported for any model bounds the scores of all stopped episodes.
        groups_by_model, _ = scored_together(groups_by_model, module.scorer, no_reports())
    comparison = Comparison(labels, groups_by_model, module.held_out_metrics)
    print(comparison.as_text())
    as_path(output).write_text(comparison.as_html(), "utf-8")
    print(f"The completions, side by side: {output}")


class _Evaluator:
    """Samples one model after another on the held-out prompts.

    It uses the prompts and the random numbers of `lit-rlhf test`, or without test prompts those of `validate`.
    """

    def __init__(self, module: SamplingModule, data: ExperienceDataModule, trainer: Trainer) -> None:
        self._module = module
        self._data = data
        self._trainer = trainer
        self._uses_test_prompts = data.test_prompts is not None
        self._prompts_of_first_model: list[object] | None = None

    @torch.no_grad()
    def sample(self, networks: Networks) -> list[Group]:
        """Load a model, and return its scored completions of each prompt."""
        module = self._module
        networks.load_policy()
        model: Any = networks.policy.model
        if hasattr(model, "can_generate"):
            require(model.can_generate(), "A reward model writes no text to compare.")
        ranks = Ranks(device=self._trainer.strategy.root_device)
        collector = self._make_collector(networks, ranks)
        prompts = self._read_prompts(networks, collector.prompt_room(collector.sampling.token_limit))
        networks.policy.to(ranks.device).eval()
        networks.verify_fast_paths(ranks, expects_images=bool(module.tasks))
        collector.backends.verify_fast_paths(ranks)

        seed_key = (module.seed, "test" if self._uses_test_prompts else "val")
        groups: list[Group] = []
        for start in range(0, len(prompts), HELD_OUT_PROMPTS_PER_DEVICE):
            batch = prompts[start : start + HELD_OUT_PROMPTS_PER_DEVICE]
            groups += collector.roll_out(batch, key=seed_key, first=start).groups
        return groups

    def _make_collector(self, networks: Networks, ranks: Ranks) -> Collector:
        module = self._module
        return Collector(
            networks,
            module.scorer,
            sampling=module.val_sampling,
            group_size=module.val_group_size,
            cache_tokens=module.hparams.get("cache_tokens"),
            tasks=module.tasks,
            heartbeat=Heartbeat(ranks),
            context=self._autocast,
        )

    def _read_prompts(self, networks: Networks, room: int | None) -> Sequence[Prompt]:
        """Return the held-out prompts in this model's tokens, and check that every model gets the same ones."""
        data = self._data
        data.open(
            networks.tokenizer,
            room=room,
            tasks=self._module.tasks,
            processor=networks.processor,
            reward_columns=self._module.scorer.columns,
            code_tasks=self._module.scorer.code_tasks,
        )
        networks.end_of_turn = end_of_turn(data.format_settings(), networks.tokenizer)
        prompts = data.held_out("test" if self._uses_test_prompts else "validate")
        contents: list[object] = [prompt.content for prompt in prompts]
        if self._prompts_of_first_model is None:
            self._prompts_of_first_model = contents
        require(
            contents == self._prompts_of_first_model,
            "The models' tokenizers or contexts drop or cut different prompts. "
            "Leave out the prompts that are too long.",
        )
        return prompts

    def _autocast(self) -> torch.autocast:
        precision = self._trainer.precision
        dtype = torch.float16 if precision.startswith("16") else torch.bfloat16
        return torch.autocast(self._trainer.strategy.root_device.type, dtype, enabled="16" in precision)


def _find_checkpoint(name: str, module: SamplingModule, *, best: bool) -> Path | None:
    """Return the checkpoint that a name stands for, or None for an export or a hub id. Refuse any other name."""
    is_export = any(Path(name, file).exists() for file in ("config.json", "adapter_config.json"))
    if not is_export and (os.path.exists(name) or is_remote(name) or name.endswith(".ckpt")):
        path = locate(name, best=best and not name.endswith(".ckpt"))
        files.outline(path)  # This raises if the checkpoint is missing or damaged.
        return path
    try:
        _make_networks(name, None, module).tokenizer  # noqa: B018 (this loads the tokenizer, and no weights)
    except UsageError as error:
        raise UsageError(f"{name!r} is no checkpoint, export or hub id that can be loaded. {error}") from error
    return None


def _require_writable(output: str) -> None:
    try:
        as_path(output).parent.mkdir(parents=True, exist_ok=True)
        as_path(output).open("a").close()
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from error


def _make_networks(name: str, checkpoint: Path | None, module: SamplingModule) -> Networks:
    """Return the `Networks` of one compared model: the checkpoint's if there is one, and otherwise the named model."""
    options: dict[str, Any] = {"fast_path": module.fast_path, "vision": replace(module.vision, train=False)}
    if checkpoint is None:
        if name == module.networks.source:
            return Networks(name, module.tokenizer, model_kwargs=module.model_kwargs, **options)
        model_kwargs = {key: value for key, value in module.model_kwargs.items() if key in _SHARED_MODEL_KWARGS}
        return Networks(name, model_kwargs=model_kwargs, **options)
    loaded = read_checkpoint(checkpoint, trust_remote_code=module.model_kwargs.get("trust_remote_code", False))
    tokenizer = saved_tokenizer(loaded, None, None)
    chat_template = lit_rlhf_part(loaded)["state"]["prompt_format"].get("chat_template")
    if chat_template:  # The checkpoint's export would have this template too.
        tokenizer.chat_template = chat_template
    return Networks(saved_policy(loaded), tokenizer, **options)


def _require_scores(groups: list[Group], module: SamplingModule) -> None:
    """Refuse a model's results if every episode failed, or one of the rewards failed on every completion."""
    require_a_whole_episode(groups)
    scores = []
    for group in groups:
        scores += [sample.score for sample in group if not sample.fault]
    for name in module.scorer.weighted:
        if all(name in score.failures for score in scores):
            cause = scores[-1].failures[name].strip().splitlines()[-1]
            raise UsageError(f"The reward `{name}` failed on every completion. The last cause: {cause}")
