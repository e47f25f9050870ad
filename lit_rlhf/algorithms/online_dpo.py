"""DPO on pairs of the policy's own samples (Guo et al. 2024)."""

from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.preferences import PairLoss, PreferenceLoss, pair_metrics, reduce_examples
from lit_rlhf.callbacks.protocols import experience_data
from lit_rlhf.core.errors import require
from lit_rlhf.core.options import OptionOf, passed_on, with_options
from lit_rlhf.environments.tools import EnvironmentSpec, ToolsSpec
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.types import Sampler, Sampling, SamplingChanges


@with_options
class OnlineDPO(OnPolicyModule):
    """The best completion of each group is preferred to the worst. A group whose scores tie gives no pair.

    Args:
        reference: What the log-ratio is taken against. By default, the policy as it starts.
        loss: sigmoid is DPO's, hinge stops at a margin of 1, ipo is a squared error, and bco_pair holds each reply
            against 0. cpo, simpo and orpo need no reference: they compare the replies' log-probs, their means, or the
            odds of those. A dict of weights mixes several.
        beta: Scales the implied rewards. A larger one keeps the policy closer to the reference. In orpo, it is the
            weight of the odds' term. By default it is 2 for simpo and 0.1 for the other losses, as in their papers.
        label_smoothing: The probability that a pair is the wrong way round.
        sft_coef: Weight of the chosen reply's mean cross-entropy. By default 1 for cpo and orpo, and otherwise 0.
        length_normalized: Take each reply's mean log-ratio in place of its sum.
        simpo_gamma: The margin that simpo asks for.
        mask_truncated: Make no pair of a completion that ran out of tokens.
    """

    completions_together = 2
    beta, label_smoothing, sft_coef = OptionOf("_pairs"), OptionOf("_pairs"), OptionOf("_pairs")

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        loss: PairLoss | dict[PairLoss, float] = "sigmoid",
        beta: float | None = None,
        label_smoothing: float = 0.0,
        sft_coef: float | None = None,
        length_normalized: bool = False,
        simpo_gamma: float = 0.5,
        group_size: int = 2,
        sampling: Sampling | None = None,
        val_sampling: SamplingChanges | Sampling | None = None,
        val_group_size: int = 1,
        pass_score: float = 1.0,
        pass_reward: int | str | None = None,
        best_of: int = 1,
        sampler: Sampler | None = None,
        cache_tokens: int | None = None,
        lockstep: bool = False,
        refill_tries: int = 0,
        tie_reward: int | str | None = None,
        tools: ToolsSpec | None = None,
        environment_factory: EnvironmentSpec | None = None,
        max_turns: int | None = None,
        tool_timeout: float | None = 60.0,
        max_reply_chars: int = 10_000,
        reference: str | nn.Module | None = None,
        reference_refresh: int | None = None,
        entropy_coef: float = 0.0,
        router_aux_loss_coef: float = 0.0,
        missing_eos_penalty: float = 0.0,
        mask_truncated: bool = False,
        early_stop_kl: float | None = None,
        max_ratio: float | None = None,
        tokenizer: TokenizerSource | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        vision: Vision | None = None,
        micro_batch_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(**passed_on(OnPolicyModule, locals()))
        require(group_size > 1, "`group_size` must be at least 2: a pair is two completions of one prompt.")
        self._pairs = PreferenceLoss(
            loss, beta, label_smoothing, sft_coef, length_normalized, simpo_gamma, self._defaults
        )
        self._pairs.require_use_of(reference_refresh if reference is None else reference)

    @property
    def needs_reference(self) -> bool:
        return self._pairs.needs_reference

    def attach(self) -> None:
        super().attach()
        if self.trainer.state.fn == "fit" and hasattr(data := experience_data(self.trainer), "updates_per_round"):
            message = "`updates_per_round` cannot exceed `prompts_per_round`, since each prompt gives one pair."
            require(data.updates_per_round <= data.prompts_per_round, message)

    def select_completions(self, experience: Experience) -> Experience:
        counts = F.sequence_sum(experience.mask.long(), experience.lengths) > 0
        scores = experience.scores.where(counts, torch.nan)
        rows = F.best_and_worst(scores, experience.groups).flatten()
        pairs = experience.select(rows)
        pairs.together = self.completions_together
        return pairs.replace(mask=pairs.mask & pairs.per_token(~F.tied(scores, experience.groups)[rows]))

    def prepare(self, experience: Experience) -> Experience:
        return experience.replace(forwarded=F.sequence_sum(experience.mask.long(), experience.lengths) > 0)

    def loss_weights(self, step: Experience) -> Tensor:
        return F.loss_weights(step.mask, step.lengths, "sequence")

    def _is_extended(self) -> bool:
        return type(self) is not OnlineDPO

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        losses, rewards = self._pairs(batch, output.logprobs, batch.reference_logprobs)
        loss = reduce_examples(self, batch, losses, pair_metrics(batch, rewards, "pair"))
        return loss + (batch.weights * self.regularizer(batch, output, old_logprobs)).sum()
