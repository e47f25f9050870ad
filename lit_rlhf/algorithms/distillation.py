"""On-policy distillation (Agarwal et al. 2024)."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.regularization import Clipping
from lit_rlhf.core.errors import require, require_choice, require_number
from lit_rlhf.core.options import passed_on, with_options
from lit_rlhf.environments.tools import EnvironmentSpec, ToolsSpec
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.functional.sequences import Aggregation
from lit_rlhf.metrics import Values
from lit_rlhf.models.head import Target
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.models.teacher import Teacher
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.rollout.round import Group
from lit_rlhf.types import Sampler, Sampling, SamplingChanges

Divergence = Literal["reverse_kl", "forward_kl", "jsd"]


@with_options
class Distillation(OnPolicyModule):
    """The policy writes, and at each token its whole distribution is drawn to the teacher's.

    Args:
        teacher: A hub id, a folder or a module, with the policy's tokenizer. It stays frozen.
        reward: Rewards as for `GRPO`, whose loss is then added. A completion without a score still learns from the
            teacher.
        divergence: reverse_kl is KL(policy || teacher), which seeks the teacher's modes. forward_kl is KL(teacher ||
            policy), which covers them. jsd is the generalised Jensen-Shannon divergence, between the two.
        jsd_beta: The teacher's share in jsd's mixture. Near 0 it acts as forward_kl, and near 1 as reverse_kl.
        reward_coef: Weight of GRPO's loss. At 0, rewards are only logged.
        clip: How far the ratio in GRPO's loss may move from 1.
    """

    teacher: Teacher
    needs_reward = False

    def __init__(
        self,
        policy: str | nn.Module,
        teacher: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        divergence: Divergence = "reverse_kl",
        jsd_beta: float = 0.5,
        reward_coef: float = 1.0,
        clip: float = 0.2,
        group_size: int = 8,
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
        entropy_coef: float = 0.0,
        router_aux_loss_coef: float = 0.0,
        aggregation: Aggregation = "token",
        reward_clip: float | None = None,
        missing_eos_penalty: float = 0.0,
        mask_truncated: bool = False,
        importance_cap: float | None = None,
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
        require_choice("divergence", divergence, get_args(Divergence))
        require_number("jsd_beta", jsd_beta)
        require(0 < jsd_beta < 1, "`jsd_beta` must be between 0 and 1. For the ends, set `divergence` to a KL.")
        require(divergence == "jsd" or jsd_beta == 0.5, "`jsd_beta` has no effect without `divergence: jsd`.")
        require_number("reward_coef", reward_coef)
        require(
            group_size > 1 or not (reward_coef and self.scorer.weighted),
            "To learn from a reward, `group_size` must be at least 2. To only log it, set `reward_coef` to 0.",
        )
        require(
            self.scorer.weighted or not (reward_clip or missing_eos_penalty),
            "`reward_clip` and `missing_eos_penalty` need a `reward`.",
        )
        self.divergence, self.jsd_beta, self.reward_coef = divergence, jsd_beta, reward_coef
        self._teacher_source = [teacher]  # in a list, a module is no submodule
        self.clipping = Clipping(clip, None, None, None)

    def build_networks(self) -> None:
        super().build_networks()
        self.teacher = self.networks.load_teacher(*self._teacher_source)

    def compared_distribution(self, batch: Batch) -> Target:
        beta = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(self.divergence, self.jsd_beta)
        return Target(self.teacher.distribution(batch), beta)

    def prepare(self, experience: Experience) -> Experience:
        advantages = experience.per_token(F.group_advantages(experience.scores, experience.groups))
        return experience.replace(advantages=advantages)

    def _is_extended(self) -> bool:
        return type(self) is not Distillation

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        self.track("loss/divergence", output.kl, batch.mask)
        loss = output.kl + self.regularizer(batch, output, old_logprobs)
        if self.reward_coef and self.scorer.weighted:
            loss = loss + self.reward_coef * self._clipped_loss(batch, output.logprobs, old_logprobs, self.clipping)
        return batch.reduce(loss)

    def measured_metrics(self, groups: Sequence[Group]) -> dict[str, Values]:
        def passes(batch: Batch) -> dict[str, Tensor]:
            return {"divergence": self.policy(batch, kl_to=self.compared_distribution(batch)).kl}

        experience = Experience.from_samples(groups)
        return {"loss/divergence": self.measure(experience, passes).divergence[experience.chosen]}
