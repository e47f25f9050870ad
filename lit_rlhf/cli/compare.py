"""`lit-rlhf compare`: several models on the same prompts, with the same random numbers."""

import gc
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import own_part
from lit_rlhf.checkpoints.rebuilding import saved_policy, saved_tokenizer
from lit_rlhf.checkpoints.storage import as_path, is_remote
from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.cli.comparison import Comparison
from lit_rlhf.core.errors import UsageError, memory_advice, require
from lit_rlhf.data.experience import HELD_OUT_PROMPTS_PER_DEVICE, ExperienceDataModule
from lit_rlhf.data.prompts import end_of_turn
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.models.networks import Networks
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.round import Group, require_played

_FOR_ANY_MODEL = ("trust_remote_code", "cache_dir", "local_files_only", "token")  # unlike a `revision`


def compare(
    names: Sequence[str],
    module: SamplingModule,
    data: ExperienceDataModule,
    trainer: Trainer,
    *,
    best: bool,
    output: str,
) -> None:
    """`module` lends its rewards and settings, and is never built. One model is in memory at a time."""
    require(2 <= len(names) <= 26, "`compare` takes from 2 to 26 models.")
    require(
        data.test_prompts is not None or data.has_validation(),
        "There are no prompts to compare on: set `test_prompts`, `val_prompts` or `val_share`.",
    )
    checkpoints = [_checkpoint(name, module, best=best) for name in names]  # a wrong name is reported before sampling
    try:
        as_path(output).parent.mkdir(parents=True, exist_ok=True)
        as_path(output).open("a").close()
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from error
    module.scorer.setup(trainer.strategy.root_device)
    results: list[list[Group]] = []
    asked: list[list[object]] = []  # each model's prompts
    try:
        for name, checkpoint in zip(names, checkpoints, strict=True):
            rank_zero_info(f"Sampling {checkpoint or name}")
            with memory_advice("while loading a model: `compare` holds each on one device, in fp32."):
                results.append(_sample(_networks(name, checkpoint, module), module, data, trainer, asked))
            _require_scores(results[-1], module)
            gc.collect()
    finally:
        module.scorer.close()
    shown = [str(checkpoint or name) for name, checkpoint in zip(names, checkpoints, strict=True)]
    comparison = Comparison(shown, results, module.held_out_metrics)
    print(comparison.as_text())
    as_path(output).write_text(comparison.as_html(), "utf-8")
    print(f"The completions, side by side: {output}")


def _require_scores(groups: list[Group], module: SamplingModule) -> None:
    require_played(groups)
    scores = [sample.score for group in groups for sample in group if not sample.fault]
    for name in module.scorer.weighted:
        if all(name in score.failures for score in scores):
            cause = scores[-1].failures[name].strip().splitlines()[-1]
            raise UsageError(f"The reward `{name}` failed on every completion. The last cause: {cause}")


def _checkpoint(name: str, module: SamplingModule, *, best: bool) -> Path | None:
    """None for an export or a hub id."""
    is_model = any(Path(name, file).exists() for file in ("config.json", "adapter_config.json"))
    if not is_model and (os.path.exists(name) or is_remote(name) or name.endswith(".ckpt")):
        path = locate(name, best=best and not name.endswith(".ckpt"))
        files.outline(path)
        return path
    try:
        _networks(name, None, module).tokenizer  # noqa: B018
    except UsageError as error:
        raise UsageError(f"{name!r} is no checkpoint, export or hub id that can be loaded. {error}") from error
    return None


def _networks(name: str, checkpoint: Path | None, module: SamplingModule) -> Networks:
    options: dict[str, Any] = {"fast_path": module.fast_path, "vision": replace(module.vision, train=False)}
    if checkpoint is None:
        if name == module.networks.source:
            return Networks(name, module.tokenizer, model_kwargs=module.model_kwargs, **options)
        shared = {key: value for key, value in module.model_kwargs.items() if key in _FOR_ANY_MODEL}
        return Networks(name, model_kwargs=shared, **options)
    loaded = read_checkpoint(checkpoint, trust_remote_code=module.model_kwargs.get("trust_remote_code", False))
    tokenizer = saved_tokenizer(loaded, None, None)
    if template := own_part(loaded)["state"]["prompt_format"].get("chat_template"):  # as its export would have
        tokenizer.chat_template = template
    return Networks(saved_policy(loaded), tokenizer, **options)


@torch.no_grad()
def _sample(
    networks: Networks, module: SamplingModule, data: ExperienceDataModule, trainer: Trainer, asked: list[list[object]]
) -> list[Group]:
    """With the random numbers of `lit-rlhf test`, or else of `validate`."""
    networks.load_policy()
    require(getattr(networks.policy.model, "can_generate", lambda: True)(), "A reward model writes no text to compare.")
    ranks = Ranks(device=trainer.strategy.root_device)
    collector = Collector(
        networks,
        module.scorer,
        sampling=module.val_sampling,
        group_size=module.val_group_size,
        cache_tokens=module.hparams.get("cache_tokens"),
        tasks=module.tasks,
        heartbeat=Heartbeat(ranks),
        context=lambda: _autocast(trainer),
    )
    room = networks.prompt_room(collector.sampling.token_limit)
    data.open(
        networks.tokenizer,
        room=room,
        tasks=module.tasks,
        processor=networks.processor,
        reward_columns=module.scorer.columns,
    )
    networks.end_of_turn = end_of_turn(data.format_settings(), networks.tokenizer)
    is_test = data.test_prompts is not None
    prompts = data.held_out("test" if is_test else "validate")
    asked.append([each.content for each in prompts])
    require(
        asked[-1] == asked[0],
        "The models' tokenizers or contexts drop or cut different prompts. Leave out the prompts that are too long.",
    )
    networks.policy.to(ranks.device).eval()
    networks.verify_fast_paths(ranks, expects_images=bool(module.tasks))
    collector.verify_fast_paths(ranks)
    key, size = (module.seed, "test" if is_test else "val"), HELD_OUT_PROMPTS_PER_DEVICE
    starts = range(0, len(prompts), size)
    return [group for at in starts for group in collector.roll_out(prompts[at : at + size], key=key, first=at)]


def _autocast(trainer: Trainer) -> torch.autocast:
    dtype = torch.float16 if trainer.precision.startswith("16") else torch.bfloat16
    return torch.autocast(trainer.strategy.root_device.type, dtype, enabled="16" in trainer.precision)
