"""On-policy distillation (Agarwal et al. 2024)."""

from collections.abc import Sequence
from typing import Literal, Unpack, get_args

from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.options import TokenLossOptions
from lit_rlhf.algorithms.regularization import Clipping
from lit_rlhf.core.errors import require, require_choice, require_number
from lit_rlhf.core.options import option_group, options_of, with_options
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.metrics import Values
from lit_rlhf.models.head import Target
from lit_rlhf.models.teacher import Teacher
from lit_rlhf.modules.options import GroupSizeOptions
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.rollout.round import Group

Divergence = Literal["reverse_kl", "forward_kl", "jsd"]

_BETA_OF_KL = {"reverse_kl": 1.0, "forward_kl": 0.0}  # The two KLs are the ends of the range of `jsd_beta`.


@option_group
class DistillationOptions(TokenLossOptions, GroupSizeOptions, total=False):
    """The options that `Distillation` shares with other algorithms. It has no reference and no KL penalty."""


@with_options
class Distillation(OnPolicyModule):
    """The policy writes, and at each token its whole distribution is drawn to the teacher's.

    Model options:
        teacher: A hub id, a folder or a module, with the policy's tokenizer. It stays frozen.

    Loss options:
        divergence: reverse_kl is KL(policy || teacher), which seeks the teacher's modes. forward_kl is KL(teacher ||
            policy), which covers them. jsd is the generalised Jensen-Shannon divergence, between the two.
        jsd_beta: The teacher's share in jsd's mixture. Near 0 it acts as forward_kl, and near 1 as reverse_kl.
        reward_coef: Weight of GRPO's loss. At 0, rewards are only logged.
        clip: How far the ratio in GRPO's loss may move from 1.

    Rewards options:
        reward: Rewards as for `GRPO`, whose loss is then added. A completion without a score still learns from the
            teacher.
    """

    teacher: Teacher
    needs_reward = False
    allows_shortcuts = True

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
        **given: Unpack[DistillationOptions],
    ) -> None:
        options = DistillationOptions(**given)
        super().__init__(policy, reward, **options_of(OnPolicyModule, options))
        require_choice("divergence", divergence, get_args(Divergence))
        require_number("jsd_beta", jsd_beta)
        require(0 < jsd_beta < 1, "`jsd_beta` must be between 0 and 1. For the ends, set `divergence` to a KL.")
        require(divergence == "jsd" or jsd_beta == 0.5, "`jsd_beta` has no effect without `divergence: jsd`.")
        require_number("reward_coef", reward_coef)
        self.divergence = divergence
        self.jsd_beta = jsd_beta
        self.reward_coef = reward_coef
        require(
            self.group_size > 1 or not self._learns_from_rewards,
            "To learn from a reward, `group_size` must be at least 2. To only log it, set `reward_coef` to 0.",
        )
        require(
            self.scorer.weighted or not (options["reward_clip"] or options["missing_eos_penalty"]),
            "`reward_clip` and `missing_eos_penalty` need a `reward`.",
        )
        self._teacher_source = [teacher]  # The list keeps a module from becoming a submodule.
        self.clipping = Clipping(clip, clip_high=None, dual_clip=None, ratio_cap=None)

    @property
    def _learns_from_rewards(self) -> bool:
        return bool(self.reward_coef and self.scorer.weighted)

    def build_networks(self) -> None:
        super().build_networks()
        (source,) = self._teacher_source
        self.teacher = self.networks.load_teacher(source)

    def prepare(self, experience: Experience) -> Experience:
        advantages = F.group_advantages(experience.scores, experience.groups)
        return experience.replace(advantages=experience.per_token(advantages))

    def compared_distribution(self, batch: Batch) -> Target:
        """Return the teacher's distribution, so that the policy's `kl` is the chosen divergence from it."""
        beta = _BETA_OF_KL.get(self.divergence, self.jsd_beta)
        return Target(self.teacher.distribution(batch), beta)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        self.track("loss/divergence", output.kl, batch.mask)
        loss = output.kl + self.regularizer(batch, output, old_logprobs)
        if self._learns_from_rewards:
            loss = loss + self.reward_coef * self._clipped_loss(batch, output.logprobs, old_logprobs, self.clipping)
        return batch.reduce(loss)

    def measured_metrics(self, groups: Sequence[Group]) -> dict[str, Values]:
        def passes(batch: Batch) -> dict[str, Tensor]:
            return {"divergence": self.policy(batch, kl_to=self.compared_distribution(batch)).kl}

        experience = self.measure(Experience.from_samples(groups), passes)
        return {"loss/divergence": experience.divergence[experience.chosen]}
