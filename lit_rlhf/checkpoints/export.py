"""To a folder that transformers, or peft, loads alone."""

import copy
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_imports

from lit_rlhf._patches.torch import uncompiled
from lit_rlhf.chat.template import fix_date
from lit_rlhf.checkpoints import hub, model_folder
from lit_rlhf.checkpoints.base_config import base_config, restore_config, undeclare_extra_layers
from lit_rlhf.checkpoints.base_tokenizer import write_tokenizer
from lit_rlhf.checkpoints.base_weights import copy_unloaded_weights, restore_precision
from lit_rlhf.checkpoints.card import describe_prompting, model_card
from lit_rlhf.checkpoints.format import own_part
from lit_rlhf.checkpoints.processor import own_processor_files, processor_files, write_processor
from lit_rlhf.checkpoints.rebuilding import describe_policy, policy_weights, saved_policy, saved_tokenizer
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.settings import storable
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.core.errors import memory_advice, require, require_choice
from lit_rlhf.data.prompts import formatter_of
from lit_rlhf.distributed.sharding import has_finite_weights, replicate
from lit_rlhf.models import lora, nf4
from lit_rlhf.models.loading import find_file, quietly
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.writing import write_replica
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.types import Tokenizer

DType = Literal["float32", "bfloat16", "float16"]
_ADVICE = "while exporting, which needs the whole model in the host's memory: under LoRA, export with `adapter`."


@dataclass(frozen=True)
class Form:
    """How a model is written."""

    adapter: bool = False
    dtype: DType | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
            require_choice("dtype", self.dtype, get_args(DType))

    def require_fits(self, model: nn.Module) -> None:
        require(not self.adapter or lora.has_adapter(model), "`adapter` is for runs that trained with `lora`.")
        require(
            self.adapter or not getattr(model, "is_quantized", False),
            "An adapter cannot be merged into a base that was loaded quantised: export with `adapter`.",
        )


@dataclass(frozen=True, kw_only=True)
class Trained:
    """All that an export holds. Writing it changes `replica`."""

    replica: Any
    config: PreTrainedConfig | None
    resized: bool  # whether its vocabulary differs from its base's
    tokenizer: Tokenizer
    tokenizer_source: lora.Base | None
    prompt_format: Mapping[str, Any]
    tools: Sequence[dict]  # the schemas of those that the policy was offered
    run_metadata: RunMetadata
    source: str | None  # the model that the run started from, as the user named it
    base: lora.Base | None
    settings: Mapping[str, Any]
    processor: Mapping[str, str]  # its files


def whole_copy(model: nn.Module) -> Any:
    """On the host. A collective if the model is sharded."""
    with memory_advice(_ADVICE):
        return replicate(uncompiled(model), lambda weight: weight.cpu())


def as_trained(
    networks: Networks,
    replica: Any,
    metadata: RunMetadata,
    prompt_format: Mapping[str, Any],
    tools: Sequence[dict],
    settings: Mapping[str, Any],
    checkpoint: Mapping[str, Any] | None,
) -> Trained:
    """Of a run in this process, from a `whole_copy` of its policy. A `checkpoint` of the run replaces the weights."""
    if (generation := networks.generation_config) is not None:
        replica.generation_config = generation
    if checkpoint:
        for parameter in replica.parameters():  # on a CPU, they share memory with those that train
            parameter.data = parameter.data.clone()
        replica.load_state_dict(policy_weights(checkpoint), strict=False)
        metadata = replace(RunMetadata.of(checkpoint), sources=metadata.sources)
    base = networks.base
    return Trained(
        replica=replica,
        config=networks.policy.exported_config,
        resized=networks.is_resized,
        tokenizer=networks.tokenizer,
        tokenizer_source=_tokenizer_source(
            getattr(networks.tokenizer, "name_or_path", None), base, networks.model_kwargs
        ),
        prompt_format=prompt_format,
        tools=tools,
        run_metadata=metadata,
        source=describe_policy(networks)["source"],
        base=base,
        settings=storable(settings),
        processor=processor_files(replica, base) | own_processor_files(networks),
    )


def write_model(trained: Trained, folder: str | os.PathLike, form: Form) -> None:
    replica = trained.replica
    form.require_fits(replica)
    if not has_finite_weights(replica.parameters()):
        raise FloatingPointError(
            "Some weights are NaN or infinite, so nothing was exported. Use an earlier checkpoint."
        )
    with (
        model_folder.replacing(as_path(folder), trained.run_metadata, vars(form)) as staged,
        quietly(),
        memory_advice(_ADVICE),
    ):
        _write_weights(trained, staged, form)
        formatter = formatter_of(trained.prompt_format, trained.tokenizer)
        if hasattr(trained.tokenizer, "save_pretrained"):
            write_tokenizer(_tokenizer_as_used(trained, formatter), staged, trained.tokenizer_source)
        write_processor(trained.processor, staged)
        card = model_card(
            trained.run_metadata,
            base=trained.source,
            revision=trained.base.model_kwargs.get("revision") if trained.base else None,
            prompting=describe_prompting(trained.prompt_format, trained.tools, formatter),
            settings=trained.settings,
            adapter=form.adapter,
        )
        (staged / model_folder.CARD).write_text(card, "utf-8")


def _write_weights(trained: Trained, folder: Path, form: Form) -> None:
    """Write the model as transformers does, and then restore from the base what training did not change."""
    replica, base = trained.replica, trained.base
    is_whole_model = isinstance(replica, PreTrainedModel) and not form.adapter
    original = base_config(base) if is_whole_model else {}
    is_quantized = "quantization_config" in original or bool(nf4.parameter_shapes(replica))
    if base and is_whole_model and lora.has_adapter(replica) and not is_quantized:
        restore_precision(replica, base, original)
    write_replica(
        replica, folder, trained.config, base, adapter=form.adapter, dtype=form.dtype, with_embeddings=trained.resized
    )
    if not is_whole_model:
        return
    restore_config(folder, type(replica.config), original)
    is_like_base = original.get("architectures") == [type(replica).__name__] and "quantization_config" not in original
    if not (base and is_like_base and not trained.resized and copy_unloaded_weights(replica, folder, base, form.dtype)):
        undeclare_extra_layers(folder)
    if base:
        _copy_model_code(original, base, folder)


def _copy_model_code(original: Mapping[str, Any], base: lora.Base, folder: Path) -> None:
    """Copy the Python files that the base's config names, for loaders that are told to trust them. None is run."""
    names = [str(path).rpartition(".")[0] for path in original.get("auto_map", {}).values()]
    for name in names:
        target = folder / f"{name}.py"
        if (
            name.isidentifier()
            and not target.exists()
            and (path := find_file(base.source, target.name, base.model_kwargs))
        ):
            shutil.copyfile(path, target)
            names += get_relative_imports(path)


def _tokenizer_source(name: str | None, base: lora.Base | None, model_kwargs: Mapping[str, Any]) -> lora.Base | None:
    if base and name == base.source:
        return base
    return lora.Base(name, dict(model_kwargs)) if name else None


def _tokenizer_as_used(trained: Trained, formatter: Formatter) -> Any:
    """Return a copy with the run's chat template, and with the response template that reads its tool calls."""
    tokenizer: Any = copy.deepcopy(trained.tokenizer)
    if formatter.chat_template:
        tokenizer.chat_template = formatter.chat_template
    if tokenizer.chat_template and (trained.tools or formatter.chat or formatter.chat_template):
        template = formatter.turn_format.responses.exported_template()
        tokenizer.response_template = template or getattr(tokenizer, "response_template", None)
    return tokenizer


def export_checkpoint(
    checkpoint: str,
    folder: str,
    *,
    adapter: bool = False,
    policy: str | None = None,
    tokenizer: str | None = None,
    best: bool = False,
    dtype: DType | None = None,
    push_to_hub: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write a checkpoint's policy as a folder that transformers loads alone.

    Args:
        checkpoint: A checkpoint file, a ZeRO or FSDP2 folder, or a run's folder for its last checkpoint.
        folder: Where to write. A model that is there already is backed up.
        adapter: For a LoRA run, write the adapter alone instead of merging it.
        policy: The model that the run started from, if it has moved or was given as an object.
        tokenizer: Replaces the run's tokenizer.
        best: Take the run's best checkpoint by its monitored metric.
        dtype: Of the weights. By default they stay as they were trained, which is mostly float32.
        push_to_hub: A repository on the Hugging Face Hub to upload the export to. A new one is private.
        trust_remote_code: Run the code of a model or tokenizer that the run itself trusted.
    """
    form = Form(adapter, dtype)
    path = locate(checkpoint, best=best)
    loaded = read_checkpoint(path, trust_remote_code=trust_remote_code)
    state, metadata = own_part(loaded)["state"], RunMetadata.of(loaded)
    recipe, settings = state["policy"], loaded.get("hyper_parameters", {})
    named = [*local_models(settings), recipe["source"], recipe["tokenizer"], policy, tokenizer, path]
    metadata = replace(metadata, sources=[*metadata.sources, *map(str, filter(None, named))])
    model_folder.require_writable(as_path(folder), metadata)
    if push_to_hub:
        hub.open_repository(push_to_hub)
    model = saved_policy(loaded, policy)
    source = policy or recipe["source"]
    base = lora.base_of(source, recipe["model_kwargs"]) if source else None
    prompt_format = state["prompt_format"]
    used_tokenizer = saved_tokenizer(loaded, tokenizer, policy)
    if recipe["chat_template"]:
        used_tokenizer.chat_template = recipe["chat_template"]
    fix_date(used_tokenizer, state["date"])
    has_moved = policy and recipe["tokenizer"] == recipe["source"]
    tokenizer_name = tokenizer or (policy if has_moved else recipe["tokenizer"])
    trained = Trained(
        replica=whole_copy(model),
        config=model.config,
        resized=recipe.get("resized", False),
        tokenizer=used_tokenizer,
        tokenizer_source=_tokenizer_source(tokenizer_name, base, recipe["model_kwargs"]),
        prompt_format=prompt_format,
        tools=state["tools"],
        run_metadata=replace(metadata, sources=[*metadata.sources, model.name_or_path]),
        source=source,
        base=base,
        settings=settings,
        processor=processor_files(model, base) | recipe.get("processor", {}),
    )
    write_model(trained, folder, form)
    rank_zero_info(f"Exported step {metadata.step} from {path} to {folder}")
    if push_to_hub:
        hub.push(as_path(folder), push_to_hub)


def local_models(settings: object) -> Iterator[str]:
    """The folders, anywhere among some settings, that hold a model or a tokenizer."""
    if isinstance(settings, Mapping | list):
        for value in settings.values() if isinstance(settings, Mapping) else settings:
            yield from local_models(value)
    elif (
        isinstance(settings, str) and settings and os.path.isdir(settings) and any(Path(settings).glob("*config.json"))
    ):
        yield os.path.realpath(settings)
