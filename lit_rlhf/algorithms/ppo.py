"""Proximal Policy Optimization (Schulman et al. 2017), as Ziegler et al. 2019 apply it to language models."""

from collections.abc import Mapping
from typing import Any, Literal

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.regularization import Clipping, Estimator
from lit_rlhf.core.errors import require, require_choice, require_number
from lit_rlhf.core.options import passed_on, with_options
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.environments.tools import EnvironmentSpec, ToolsSpec
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.functional.sequences import Aggregation
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.optimization import Decay, Rates
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.types import Sampler, Sampling, SamplingChanges


@with_options
class PPO(OnPolicyModule):
    """A critic learns the return from each token on, and the policy follows the advantage over it.

    Args:
        critic: A separate causal model with the policy's tokenizer; a reward model brings its head. By default the
            value head sits on the policy's own trunk.
        gamma: Discount for each token.
        gae_lambda: From 0, which trusts the critic, to 1, which trusts the observed return.
        whiten_advantages: Standardise advantages over the whole round.
        clip: How far the ratio may fall below 1, and rise above it unless `clip_high` is set.
        clip_high: How far the ratio may rise above 1.
        dual_clip: Bounds the loss of a negative advantage at this many times its size.
        ratio_cap: Bounds the ratio before anything else.
        value_coef: Weight of the value loss, which is half the squared error.
        value_clip: How far a value may move in a round before its loss stops rewarding the move; null for no limit.
        value_init: The new value head's weights: zero, or orthogonal with gain sqrt(2).
        pooled_value: One value for a whole completion, whose advantage is its reward minus that value.
        critic_lr: Learning rate of the critic and its head. By default it is the policy's, except that a new value
            head gets the lower of 1e-3 and 1 / hidden size, if that is higher.
        critic_grad_clip: Clip the critic's gradient to this norm by itself; the Trainer's limit is then the policy's.
    """

    critic: Critic

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        critic: str | nn.Module | None = None,
        group_size: int = 1,
        kl_coef: float = 0.05,
        kl_estimator: Estimator = "k1",
        kl_in: Literal["loss", "reward"] = "reward",
        gamma: float = 1.0,
        gae_lambda: float = 0.95,
        whiten_advantages: bool = True,
        clip: float = 0.2,
        clip_high: float | None = None,
        dual_clip: float | None = None,
        ratio_cap: float | None = None,
        value_coef: float = 0.1,
        value_clip: float | None = 0.2,
        value_init: Literal["zero", "orthogonal"] = "zero",
        pooled_value: bool = False,
        critic_lr: float | None = None,
        critic_grad_clip: float | None = None,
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
        kl_to: Literal["reference", "sampler"] = "reference",
        kl_target: float | None = None,
        kl_horizon: int = 10000,
        kl_clamp: float | None = None,
        entropy_coef: float = 0.0,
        router_aux_loss_coef: float = 0.0,
        aggregation: Aggregation = "token",
        reward_clip: float | None = None,
        normalize_rewards: bool = False,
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
        require_number("gamma", gamma, at_most=1)
        require_number("gae_lambda", gae_lambda, at_most=1)
        require_number("value_coef", value_coef)
        require_choice("value_init", value_init, ("zero", "orthogonal"))
        for name, value in {
            "value_clip": value_clip,
            "critic_lr": critic_lr,
            "critic_grad_clip": critic_grad_clip,
        }.items():
            if value is not None:
                require_number(name, value, positive=name != "critic_lr")
        self._critic_source = [critic]  # in a list, a module is no submodule
        self.clipping = Clipping(clip, clip_high, dual_clip, ratio_cap)
        self.gamma, self.gae_lambda, self.whiten_advantages = gamma, gae_lambda, whiten_advantages
        self.value_coef, self.value_clip, self.value_init = value_coef, value_clip, value_init
        self.pooled_value, self.critic_lr, self.critic_grad_clip = pooled_value, critic_lr, critic_grad_clip

    def build_networks(self) -> None:
        super().build_networks()
        orthogonal = self.value_init == "orthogonal"
        self.critic = self.networks.load_critic(*self._critic_source, pooled=self.pooled_value, orthogonal=orthogonal)

    def check_strategy(self) -> None:
        require(
            self.critic_grad_clip is None or not zero_stage(self.trainer),
            "`critic_grad_clip` cannot work under DeepSpeed, which clips all gradients by one norm inside its step.",
        )
        super().check_strategy()

    def optimizer_rates(self) -> Rates:
        by_prefix = {} if self.critic_lr is None else {"critic.": self.critic_lr}
        new_head = set(self.critic.head.parameters()) if self.critic.has_new_head else set()
        return Rates(self.default_lr, by_prefix, new_head, self.critic.head.in_features, lr_covers_head=False)

    def own_clips(self) -> Mapping[str, float]:
        return {} if self.critic_grad_clip is None else {"critic.": self.critic_grad_clip}

    def prepare(self, experience: Experience) -> Experience:
        def values(batch: Batch) -> dict[str, Tensor]:
            return {"old_values": self.critic(batch, None if self.critic.trunk else self.policy.hidden(batch))}

        experience = self.measure(experience, values)
        rewards, old_values, mask = self.shaped_rewards(experience), experience.old_values, experience.mask
        if self.pooled_value:
            returns = experience.per_token(F.sequence_sum(rewards, experience.lengths))
            advantages = returns - old_values
        else:
            options: dict[str, Any] = {"gamma": self.gamma, "lam": self.gae_lambda, "mask": mask}
            advantages, returns = F.gae(rewards, old_values, experience.lengths, **options)
        self.track("value/explained_variance", F.explained_variance(old_values[mask], returns[mask]))
        advantages = F.whiten(advantages, mask) if self.whiten_advantages else advantages
        return experience.replace(advantages=advantages, returns=returns)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        policy_loss = self._clipped_loss(batch, output.logprobs, old_logprobs, self.clipping)
        values = self.critic(batch, output.hidden)
        value_loss, value_clipped = F.value_loss(values, batch.old_values, batch.returns, clip=self.value_clip)
        self.track("loss/value", value_loss, batch.mask)
        self.track("value/clip_fraction", value_clipped, batch.mask)
        return batch.reduce(policy_loss + self.value_coef * value_loss + self.regularizer(batch, output, old_logprobs))
