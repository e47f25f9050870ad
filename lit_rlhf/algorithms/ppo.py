"""Proximal Policy Optimization (Schulman et al. 2017), as Ziegler et al. 2019 apply it to language models."""

from collections.abc import Mapping
from typing import Literal, Unpack

from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.options import ClipOptions, PolicyGradientOptions
from lit_rlhf.algorithms.regularization import Clipping, Estimator
from lit_rlhf.core.errors import require, require_choice, require_number
from lit_rlhf.core.options import option_group, options_of, with_options
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.models.critic import Critic
from lit_rlhf.modules.optimization import Rates
from lit_rlhf.rewards.scorer import RewardSpec


@option_group
class PPOOptions(ClipOptions, PolicyGradientOptions, total=False):
    """The options that `PPO` shares with other algorithms."""


@with_options
class PPO(OnPolicyModule):
    """A critic learns the return from each token on, and the policy follows the advantage over it.

    Loss options:
        gamma: Discount for each token.
        gae_lambda: From 0, which trusts the critic, to 1, which trusts the observed return.
        whiten_advantages: Standardise advantages over the whole round.

    Critic options:
        critic: A separate causal model with the policy's tokenizer; a reward model brings its head. By default the
            value head sits on the policy's own trunk.
        value_coef: Weight of the value loss, which is half the squared error.
        value_clip: How far a value may move in a round before its loss stops rewarding the move; null for no limit.
        value_init: The new value head's weights: zero, or orthogonal with gain sqrt(2).
        pooled_value: One value for a whole completion, whose advantage is its reward minus that value.
        critic_lr: Learning rate of the critic and its head. By default it is the policy's, except that a new value
            head gets the lower of 1e-3 and 1 / hidden size, if that is higher.
        critic_grad_clip: Clip the critic's gradient to this norm by itself; the Trainer's limit is then the policy's.
    """

    critic: Critic
    has_token_losses = True

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        group_size: int = 1,
        kl_coef: float = 0.05,
        kl_estimator: Estimator = "k1",
        kl_in: Literal["loss", "reward"] = "reward",
        gamma: float = 1.0,
        gae_lambda: float = 0.95,
        whiten_advantages: bool = True,
        critic: str | nn.Module | None = None,
        value_coef: float = 0.1,
        value_clip: float | None = 0.2,
        value_init: Literal["zero", "orthogonal"] = "zero",
        pooled_value: bool = False,
        critic_lr: float | None = None,
        critic_grad_clip: float | None = None,
        **given: Unpack[PPOOptions],
    ) -> None:
        options = PPOOptions(**given)
        super().__init__(
            policy,
            reward,
            group_size=group_size,
            kl_coef=kl_coef,
            kl_estimator=kl_estimator,
            kl_in=kl_in,
            **options_of(OnPolicyModule, options),
        )
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.whiten_advantages = whiten_advantages
        self._critic_source = [critic]  # The list keeps a module from becoming a submodule.
        self.value_coef = value_coef
        self.value_clip = value_clip
        self.value_init = value_init
        self.pooled_value = pooled_value
        self.critic_lr = critic_lr
        self.critic_grad_clip = critic_grad_clip
        self._check_options()
        self.clipping = Clipping(**options_of(Clipping, options))

    def build_networks(self) -> None:
        super().build_networks()
        (source,) = self._critic_source
        orthogonal = self.value_init == "orthogonal"
        self.critic = self.networks.load_critic(source, pooled=self.pooled_value, orthogonal=orthogonal)

    def prepare(self, experience: Experience) -> Experience:
        experience = self.measure(experience, self._value_pass)
        old_values = experience.old_values
        mask = experience.mask
        if self.pooled_value:
            returns = experience.per_token(F.sequence_sum(self.shaped_rewards(experience), experience.lengths))
            advantages = returns - old_values
        else:
            previous = experience.previous_tokens()
            rewards = self.shaped_rewards(experience, previous)
            advantages, returns = F.gae(
                rewards,
                old_values,
                experience.lengths,
                gamma=self.gamma,
                lam=self.gae_lambda,
                mask=mask,
                previous=previous,
            )
        self.track("value/explained_variance", F.explained_variance(old_values[mask], returns[mask]))
        if self.whiten_advantages:
            advantages = F.whiten(advantages, mask, roles=experience.token_roles())
        return experience.replace(advantages=advantages, returns=returns)

    def _pools_tokens(self) -> bool:
        return super()._pools_tokens() or self.pooled_value

    def _value_pass(self, batch: Batch) -> dict[str, Tensor]:
        """Return the critic's (T,) values. A critic without a trunk of its own reads the policy's hidden states."""
        hidden = None
        if not self.critic.trunk:
            hidden = self.policy.hidden(batch)
        return {"old_values": self.critic(batch, hidden)}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        policy_loss = self._clipped_loss(batch, output.logprobs, old_logprobs, self.clipping)
        values = self.critic(batch, output.hidden)
        value_loss, value_clipped = F.value_loss(values, batch.old_values, batch.returns, clip=self.value_clip)
        self.track("loss/value", value_loss, batch.mask)
        self.track("value/clip_fraction", value_clipped, batch.mask)
        return batch.reduce(policy_loss + self.value_coef * value_loss + self.regularizer(batch, output, old_logprobs))

    def optimizer_rates(self) -> Rates:
        by_prefix = {}
        if self.critic_lr is not None:
            by_prefix["critic."] = self.critic_lr
        new_head: set[nn.Parameter] = set()
        if self.critic.has_new_head:
            new_head = set(self.critic.head.parameters())
        return Rates(self.default_lr, by_prefix, new_head, self.critic.head.in_features, lr_covers_head=False)

    def separate_clip_norms(self) -> Mapping[str, float]:
        if self.critic_grad_clip is None:
            return {}
        return {"critic.": self.critic_grad_clip}

    def check_strategy(self) -> None:
        require(
            self.critic_grad_clip is None or not zero_stage(self.trainer),
            "`critic_grad_clip` cannot work under DeepSpeed, which clips all gradients by one norm inside its step.",
        )
        super().check_strategy()

    def _check_options(self) -> None:
        require_number("gamma", self.gamma, at_most=1)
        require_number("gae_lambda", self.gae_lambda, at_most=1)
        require_number("value_coef", self.value_coef)
        require_choice("value_init", self.value_init, ("zero", "orthogonal"))
        if self.value_clip is not None:
            require_number("value_clip", self.value_clip, positive=True)
        if self.critic_lr is not None:
            require_number("critic_lr", self.critic_lr)
        if self.critic_grad_clip is not None:
            require_number("critic_grad_clip", self.critic_grad_clip, positive=True)
