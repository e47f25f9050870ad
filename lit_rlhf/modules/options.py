"""The options that the base modules give to every algorithm. core/options.py explains how they are declared."""

from typing import Annotated, Any, TypedDict

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable

from lit_rlhf.core.options import Default, option_group
from lit_rlhf.environments.tools import AgentSpec, EnvironmentSpec, ToolsSpec
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.types import Sampler, Sampling, SamplingChanges


@option_group
class ModuleOptions(TypedDict, total=False):
    """The options of every module.

    Model options:
        tokenizer: A hub id, a folder or a tokenizer. By default, the policy's.
        model_kwargs: For `from_pretrained`: revision, trust_remote_code (off by default), and the dtype of frozen
            weights, which otherwise follows the Trainer's precision. Weights that train are fp32, except under a
            precision such as `bf16-true`.
        lora: Train low-rank adapters in place of the weights. In Python, it may also be peft's `LoraConfig`.
        quantization: With `lora`, keep the frozen base in 4 bits (QLoRA). It needs bitsandbytes.
        seed: Fixes samples, shuffles and new weights. By default the checkpoint's, or else torch's.

    Optimizer options:
        lr: The learning rate. By default it is 1e-6, or 2e-5 for SFT and 1e-5 for reward modelling, and ten times that
            for adapters.
        weight_decay: Decoupled weight decay. At 0, an `optimizer` keeps its own.
        optimizer: Makes another optimizer than AdamW from parameter groups. Set the rate there or in `lr`, not in both.
        lr_multipliers: Scales the rate of each parameter whose name contains a key; the first match holds.
        warmup_steps: Optimizer steps over which the rate rises from 0. A fraction under 1 is that share of the run.
        lr_decay: How the rate falls over the rest of the run.
        min_lr_ratio: The share of the rate at which `lr_decay` ends.
        lr_scheduler: Makes another schedule from the optimizer. It steps with every optimizer step.

    Memory options:
        micro_batch_tokens: The most tokens in one forward and backward pass. It changes memory and time only. By
            default it follows from the model, the precision, the strategy and the device's total memory.
        context_parallel_size: Split each micro-batch's tokens over this many devices, for sequences that are too long
            for one. It must divide the number of devices, and changes memory and time only.
        gradient_checkpointing: Always recompute each layer in backward, to save memory. Otherwise that happens only
            in a step that has a sequence which does not fit without it, or which exceeds your `micro_batch_tokens`.
        fast_path: Use the packed pass and the grouped sampler wherever a start-up check finds that they match the
            model's standard forward pass.
        head_bytes: Memory that the logits of a training pass may take.
    """

    tokenizer: Annotated[TokenizerSource | None, Default(None)]
    model_kwargs: Annotated[dict[str, Any] | None, Default(None)]
    lora: Annotated[LoRA | None, Default(None)]
    quantization: Annotated[Quantization | None, Default(None)]
    seed: Annotated[int | None, Default(None)]

    lr: Annotated[float | None, Default(None)]
    weight_decay: Annotated[float, Default(0.0)]
    optimizer: Annotated[OptimizerCallable | None, Default(None)]
    lr_multipliers: Annotated[dict[str, float] | None, Default(None)]
    warmup_steps: Annotated[int | float, Default(0)]
    lr_decay: Annotated[Decay, Default("constant")]
    min_lr_ratio: Annotated[float, Default(0.0)]
    lr_scheduler: Annotated[LRSchedulerCallable | None, Default(None)]

    micro_batch_tokens: Annotated[int | None, Default(None)]
    context_parallel_size: Annotated[int, Default(1)]
    gradient_checkpointing: Annotated[bool, Default(False)]
    fast_path: Annotated[bool, Default(True)]
    head_bytes: Annotated[int, Default(2**30)]


@option_group
class PolicyOptions(ModuleOptions, total=False):
    """The options of every module but `RewardModeling`, whose model takes no images.

    Model options:
        vision: For a policy that takes images: whether its vision tower trains, and its processor's settings.
    """

    vision: Annotated[Vision | None, Default(None)]


@option_group
class RolloutOptions(PolicyOptions, total=False):
    """The options of every module that samples.

    Rewards options:
        refill_tries: Replace zero-variance groups with fresh prompts, up to this many times per round.
        tie_reward: The reward whose scores must differ within a group, by name or place. By default, the total.

    Sampling options:
        sampling: How training samples are drawn: `max_new_tokens`, `temperature`, `top_p` and the like.
        sampler: Replaces the built-in sampler, as a `VLLMSampler` does.
        routing_replay: Train a mixture of experts on the experts that the sampler chose for each token. By default it
            is on in 16 bits, and with a `sampler` that reports its experts.

    Episodes options:
        tools: Functions that the policy may call, or their import paths; or such a list for each task, by name.
        environment_factory: Makes each episode's `Environment`, or its instance of a class in TRL's style; or one
            factory for each task, by name. A row names its task in an `environment` column.
        agent: A function, its import path or an `AgentCommand` that plays each episode by calling the policy as an
            OpenAI-compatible server. It gets `base_url`, `api_key`, `model`, `prompt`, `seed` and the row's columns.
        max_turns: Most turns of the policy in an episode, or calls of an agent. Tool calls in the last turn do not
            run. `max_new_tokens` bounds the whole episode in any case.
        tool_timeout: Seconds allowed for a call of a tool or of an environment's method, or for an agent to make its
            next call.
        tool_workers: Run the functions of `tools` in this many processes, which are killed at `tool_timeout`. By
            default they run on threads, which cannot be ended.
        max_reply_chars: A longer reply of a tool or an environment is cut, and says so. So is one that would leave
            less than a quarter of the episode's remaining tokens for the answer.

    Validation options:
        val_sampling: How validation, test, prediction and `generate` draw; it may be greedy. In a config or a dict,
            what is left out follows `sampling`.
        val_group_size: Completions for each held-out prompt, and the largest k of pass@k.
        pass_score: The lowest score that counts as a pass.
        pass_reward: The reward that decides a pass: its name, or its place from 0 among those with a weight. By
            default, the only one that does not judge form, such as format or length.
        best_of: `predict` keeps the best of this many completions, by reward.

    Memory options:
        cache_tokens: Most tokens whose keys and values the built-in sampler holds at once. By default, what fits
            in a GPU's free memory. On a CPU it is 65,536, or less if the host's total memory calls for that.
        lockstep: Under ZeRO-3, sample from the shards. It is slower, and for a model too large for one device.
    """

    refill_tries: Annotated[int, Default(0)]
    tie_reward: Annotated[int | str | None, Default(None)]

    sampling: Annotated[Sampling | None, Default(None)]
    sampler: Annotated[Sampler | None, Default(None)]
    routing_replay: Annotated[bool | None, Default(None)]

    tools: Annotated[ToolsSpec | None, Default(None)]
    environment_factory: Annotated[EnvironmentSpec | None, Default(None)]
    agent: Annotated[AgentSpec | None, Default(None)]
    max_turns: Annotated[int | None, Default(None)]
    tool_timeout: Annotated[float | None, Default(60.0)]
    tool_workers: Annotated[int, Default(0)]
    max_reply_chars: Annotated[int, Default(10_000)]

    val_sampling: Annotated[SamplingChanges | Sampling | None, Default(None)]
    val_group_size: Annotated[int, Default(1)]
    pass_score: Annotated[float, Default(1.0)]
    pass_reward: Annotated[int | str | None, Default(None)]
    best_of: Annotated[int, Default(1)]

    cache_tokens: Annotated[int | None, Default(None)]
    lockstep: Annotated[bool, Default(False)]


@option_group
class GroupSizeOptions(TypedDict, total=False):
    """This option has a group of its own because `PPO` and `OnlineDPO` give it another default.

    Sampling options:
        group_size: Completions sampled for each prompt.
    """

    group_size: Annotated[int, Default(8)]


@option_group
class SamplingModuleOptions(RolloutOptions, GroupSizeOptions, total=False):
    """The options of `SamplingModule`."""
