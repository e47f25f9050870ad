"""Exports a policy to a folder that transformers, or peft, loads without lit_rlhf.

An export starts from a checkpoint (`export_checkpoint`) or from a module in this process (`as_trained`). Both gather
what is needed in a `TrainedPolicy`, which `write_model` then writes one weight at a time.
"""

import copy
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_imports

from lit_rlhf._patches.torch import uncompiled
from lit_rlhf._patches.transformers import quietly
from lit_rlhf.chat.template import fix_date
from lit_rlhf.checkpoints import base_model, hub, model_folder, preprocessors
from lit_rlhf.checkpoints.card import describe_prompting, model_card
from lit_rlhf.checkpoints.format import lit_rlhf_part
from lit_rlhf.checkpoints.rebuilding import describe_policy, saved_tokenizer, trained_weights, unread_policy
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.settings import storable
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.core.errors import memory_advice, require, require_choice
from lit_rlhf.data.prompts import formatter_of
from lit_rlhf.models import lora, nf4
from lit_rlhf.models.loading import config_overrides, find_file
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import has_adapter
from lit_rlhf.models.writing import Revision, StoredTensors, stored_tensors, write_folder
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.types import Tokenizer

DType = Literal["float32", "bfloat16", "float16"]
MEMORY_ADVICE = "while exporting, which needs a few copies of the largest weight: under LoRA, export with `adapter`."


@dataclass(frozen=True)
class ExportOptions:
    """The options of an export. Its manifest stores them under the names of these fields.

    Attributes:
        adapter: Whether to write a LoRA adapter alone, instead of merging it into the model.
        dtype: The dtype of the written weights. By default they stay as they were trained.
    """

    adapter: bool = False
    dtype: DType | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:  # A `torch.dtype` is accepted too.
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
            require_choice("dtype", self.dtype, get_args(DType))

    def require_fits(self, model: nn.Module) -> None:
        """Refuse a model that cannot be exported with these options."""
        if self.adapter:
            require(has_adapter(model), "`adapter` is for runs that trained with `lora`.")
        else:
            require(
                not getattr(model, "is_quantized", False),
                "An adapter cannot be merged into a base that was loaded quantised: export with `adapter`.",
            )


@dataclass(frozen=True, kw_only=True)
class TrainedPolicy:
    """Everything that goes into an export.

    Attributes:
        model: The model, which may be sharded. Writing the export does not change it.
        revisions: What replaces its weights, if those of a checkpoint are exported.
        config: The config to write with it.
        generation_config: The generation config to write in place of the model's own.
        may_be_rounded: Whether its frozen weights may have been cast to 16 bits from more exact ones of the base.
        resized: Whether its vocabulary differs from its base's.
        tokenizer: The tokenizer that the run used.
        tokenizer_source: Where that tokenizer's own files are.
        prompt_format: The data module's settings that turn a row into a prompt.
        tools: The schemas of the tools that the policy was offered.
        run_metadata: The run and the step of these weights.
        source: The model that the run started from, as the user named it.
        base: Where that model's files are. If `source` is an adapter, this is the model under it.
        settings: The module's arguments, for the card.
        processor_files: The text of each of the processor's files, by name.
    """

    model: Any
    revisions: Mapping[Tensor, Revision]
    config: PreTrainedConfig | None
    generation_config: GenerationConfig | None
    may_be_rounded: bool
    resized: bool
    tokenizer: Tokenizer
    tokenizer_source: lora.Base | None
    prompt_format: Mapping[str, Any]
    tools: Sequence[dict]
    run_metadata: RunMetadata
    source: str | None
    base: lora.Base | None
    settings: Mapping[str, Any]
    processor_files: Mapping[str, str]


# Exporting a checkpoint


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
        tokenizer: A folder or hub id whose tokenizer replaces the run's.
        best: Take the run's best checkpoint by its monitored metric.
        dtype: The dtype of the written weights. By default they stay as they were trained, which is mostly float32.
        push_to_hub: A repository on the Hugging Face Hub to upload the export to. A new one is private.
        trust_remote_code: Run the code of a model or tokenizer that the run itself trusted.
    """
    options = ExportOptions(adapter, dtype)
    path = locate(checkpoint, best=best)
    loaded = read_checkpoint(path, trust_remote_code=trust_remote_code, lazily=True)
    metadata = _metadata_with_sources(loaded, [policy, tokenizer, path])
    # These checks come first, because building the model may take minutes.
    model_folder.require_writable(as_path(folder), metadata)
    if push_to_hub:
        hub.open_repository(push_to_hub)
    with memory_advice(MEMORY_ADVICE):
        trained = _from_checkpoint(loaded, metadata, policy, tokenizer, as_path(folder))
        options.require_fits(trained.model)
        weights_dtype = options.dtype or "float32"  # A checkpoint's weights are exported as they were optimized.
        with stored_tensors(
            trained.model, adapter=adapter, dtype=weights_dtype, with_embeddings=trained.resized
        ) as tensors:
            write_model(trained, tensors, folder, options)
    rank_zero_info(f"Exported step {metadata.step} from {path} to {folder}")
    if push_to_hub:
        hub.push(as_path(folder), push_to_hub)


def _metadata_with_sources(checkpoint: Mapping[str, Any], given: Sequence[str | Path | None]) -> RunMetadata:
    """Return a checkpoint's run metadata, with every folder that the export must not overwrite in its `sources`."""
    metadata = RunMetadata.of(checkpoint)
    recipe = lit_rlhf_part(checkpoint)["state"]["policy"]
    settings = checkpoint.get("hyper_parameters", {})
    names = [*local_models(settings), recipe["source"], recipe["tokenizer"], *given]
    return replace(metadata, sources=[*metadata.sources, *with_subfolders(names, recipe["model_kwargs"])])


def with_subfolders(names: Iterable[object], model_kwargs: Mapping[str, Any]) -> list[str]:
    """Return the names of these models and, if `model_kwargs` has a `subfolder`, the path of that folder in each."""
    folders = [str(name) for name in names if isinstance(name, str | os.PathLike) and name]
    subfolder = model_kwargs.get("subfolder")
    if subfolder:
        folders += [os.path.join(folder, subfolder) for folder in folders]
    return folders


def local_models(settings: object) -> Iterator[str]:
    """Yield each folder, anywhere among nested settings, that holds a model or a tokenizer."""
    if isinstance(settings, Mapping):
        for value in settings.values():
            yield from local_models(value)
    elif isinstance(settings, list):
        for value in settings:
            yield from local_models(value)
    elif isinstance(settings, str) and os.path.isdir(settings) and any(Path(settings).glob("*config.json")):
        yield os.path.realpath(settings)


def _from_checkpoint(
    checkpoint: dict[str, Any],
    metadata: RunMetadata,
    given_policy: str | None,
    given_tokenizer: str | None,
    folder: Path,
) -> TrainedPolicy:
    """Rebuild a checkpoint's model and tokenizer. A given policy or tokenizer replaces the one that it names."""
    state = lit_rlhf_part(checkpoint)["state"]
    recipe = state["policy"]
    source = given_policy or recipe["source"]
    model = unread_policy(checkpoint, source, model_folder.scratch_place(folder))
    base = None
    if source:
        base = lora.base_of(source, recipe["model_kwargs"])

    tokenizer = saved_tokenizer(checkpoint, given_tokenizer, given_policy)
    if recipe["chat_template"]:
        tokenizer.chat_template = recipe["chat_template"]
    fix_date(tokenizer, state["date"])
    tokenizer_name = recipe["tokenizer"]
    if given_tokenizer:
        tokenizer_name = given_tokenizer
    elif given_policy and recipe["tokenizer"] == recipe["source"]:  # The tokenizer has moved with the model.
        tokenizer_name = given_policy

    return TrainedPolicy(
        model=model,
        revisions=trained_weights(model, checkpoint),
        config=model.config,
        generation_config=None,
        may_be_rounded=False,
        resized=recipe.get("resized", False),
        tokenizer=tokenizer,
        tokenizer_source=_tokenizer_source(tokenizer_name, base, recipe["model_kwargs"]),
        prompt_format=state["prompt_format"],
        tools=state["tools"],
        run_metadata=replace(metadata, sources=[*metadata.sources, model.name_or_path]),
        source=source,
        base=base,
        settings=checkpoint.get("hyper_parameters", {}),
        processor_files=preprocessors.base_processor_files(model, base) | recipe.get("processor", {}),
    )


# Exporting a module in this process


def as_trained(
    networks: Networks,
    metadata: RunMetadata,
    prompt_format: Mapping[str, Any],
    tools: Sequence[dict],
    settings: Mapping[str, Any],
    checkpoint: Mapping[str, Any] | None,
) -> TrainedPolicy:
    """Gather the export of a run in this process.

    If a `checkpoint` of the run is given, which was read lazily, its weights replace the current ones.
    """
    model = uncompiled(networks.policy.model)
    revisions = {}
    if checkpoint:
        revisions = trained_weights(model, checkpoint)
        lacking = [
            name for name, weight in model.named_parameters() if weight.requires_grad and weight not in revisions
        ]
        require(not lacking, f"The best checkpoint has no weights named {lacking[:3]}, which `policy` trains.")
        metadata = replace(RunMetadata.of(checkpoint), sources=metadata.sources)
    base = networks.base
    tokenizer_name = getattr(networks.tokenizer, "name_or_path", None)
    processor_files = preprocessors.base_processor_files(model, base)
    processor_files |= preprocessors.changed_processor_files(networks)
    return TrainedPolicy(
        model=model,
        revisions=revisions,
        config=networks.policy.exported_config,
        generation_config=networks.generation_config,
        may_be_rounded=has_adapter(model) and not nf4.parameter_shapes(model),
        resized=networks.is_resized,
        tokenizer=networks.tokenizer,
        tokenizer_source=_tokenizer_source(tokenizer_name, base, networks.model_kwargs),
        prompt_format=prompt_format,
        tools=tools,
        run_metadata=metadata,
        source=describe_policy(networks)["source"],
        base=base,
        settings=storable(settings),
        processor_files=processor_files,
    )


def _tokenizer_source(name: str | None, base: lora.Base | None, model_kwargs: Mapping[str, Any]) -> lora.Base | None:
    """Return where the files of the tokenizer with this `name_or_path` are, with the options that load them."""
    if base and name == base.source:
        return base
    if name:
        return lora.Base(name, dict(model_kwargs))
    return None


# Writing the folder


def write_model(
    trained: TrainedPolicy, tensors: StoredTensors, folder: str | os.PathLike, options: ExportOptions
) -> None:
    """Write the weights, the tokenizer, the processor and the card. The folder changes only if all are written."""
    scratch = model_folder.scratch_place(as_path(folder))
    with model_folder.replacing(as_path(folder), trained.run_metadata, vars(options)) as staged, quietly():
        try:
            _write_weights(trained, tensors, staged, options, scratch)
        except FloatingPointError as error:
            raise FloatingPointError(
                "Some weights are NaN or infinite, so nothing was exported. Use an earlier checkpoint."
            ) from error
        formatter = formatter_of(trained.prompt_format, trained.tokenizer)
        if hasattr(trained.tokenizer, "save_pretrained"):
            preprocessors.write_tokenizer(_tokenizer_as_used(trained, formatter), staged, trained.tokenizer_source)
        preprocessors.write_processor(trained.processor_files, staged)
        _write_card(trained, staged, options, formatter)


def _write_weights(
    trained: TrainedPolicy, tensors: StoredTensors, folder: Path, options: ExportOptions, scratch: Path | None
) -> None:
    """Write the model as transformers does, and restore from the base what training did not change."""
    base = trained.base
    tensors.revisions.update(trained.revisions)
    if trained.generation_config is not None:
        tensors.outline.generation_config = trained.generation_config
    if options.adapter or not isinstance(trained.model, PreTrainedModel):
        write_folder(tensors, folder, base=base)
        return

    original_config = base_model.base_config(base)
    has_every_weight = False
    if base and not base_model.is_quantized(original_config):
        kind = type(tensors.outline)  # FSDP2 gives the model itself a subclass.
        if trained.may_be_rounded:
            exact = base_model.exact_weights(trained.model, kind, base, original_config, scratch)
            tensors.revisions = exact | tensors.revisions
        if original_config.get("architectures") == [kind.__name__] and not trained.resized:
            has_every_weight = base_model.append_unloaded_weights(tensors, base, options.dtype)
    write_folder(tensors, folder, trained.config)
    base_model.restore_config(folder, type(tensors.outline.config), original_config)
    if not has_every_weight:
        base_model.undeclare_extra_layers(folder)
    if base:
        _copy_model_code(original_config, base, folder)


def _copy_model_code(original_config: Mapping[str, Any], base: lora.Base, folder: Path) -> None:
    """Copy the Python files that the base's config names, for loaders that are told to trust them. None is run."""
    class_paths = original_config.get("auto_map", {}).values()
    pending_modules = [str(class_path).rpartition(".")[0] for class_path in class_paths]
    while pending_modules:
        module = pending_modules.pop(0)
        target = folder / f"{module}.py"
        if not module.isidentifier() or target.exists():
            continue
        path = find_file(base.source, target.name, base.model_kwargs)
        if path:
            shutil.copyfile(path, target)
            pending_modules += get_relative_imports(path)


def _tokenizer_as_used(trained: TrainedPolicy, formatter: Formatter) -> Any:
    """Return a copy of the tokenizer with the run's chat template, and the response template that reads tool calls."""
    tokenizer: Any = copy.deepcopy(trained.tokenizer)
    if formatter.chat_template:
        tokenizer.chat_template = formatter.chat_template
    if tokenizer.chat_template and (trained.tools or formatter.chat or formatter.chat_template):
        template = formatter.turn_format.responses.exported_template()
        tokenizer.response_template = template or getattr(tokenizer, "response_template", None)
    return tokenizer


def _write_card(trained: TrainedPolicy, folder: Path, options: ExportOptions, formatter: Formatter) -> None:
    revision = None
    base_options = None
    if trained.base:
        revision = trained.base.model_kwargs.get("revision")
    if trained.base and options.adapter:  # An adapter has no config of its own to hold these.
        base_options = config_overrides(trained.base.model_kwargs, trained.model.config)
    card = model_card(
        trained.run_metadata,
        base=trained.source,
        revision=revision,
        base_options=base_options,
        prompting=describe_prompting(trained.prompt_format, trained.tools, formatter),
        settings=trained.settings,
        adapter=options.adapter,
    )
    (folder / model_folder.CARD).write_text(card, "utf-8")
