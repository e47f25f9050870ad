"""The options that several algorithms share. An option that only one algorithm takes is in its constructor."""

from typing import Annotated, Literal, TypedDict

from torch import nn

from lit_rlhf.algorithms.preferences import PairLoss
from lit_rlhf.algorithms.regularization import Estimator
from lit_rlhf.core.options import Default, option_group
from lit_rlhf.functional.losses import Aggregation
from lit_rlhf.modules.options import GroupSizeOptions, PolicyOptions, RolloutOptions


@option_group
class RouterOptions(TypedDict, total=False):
    """The option of every algorithm that trains a language model.

    Loss options:
        router_aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load.
    """

    router_aux_loss_coef: Annotated[float, Default(0.0)]


@option_group
class ReferenceOptions(TypedDict, total=False):
    """The option of an algorithm that has a reference model.

    KL options:
        reference: The model that KL and log-ratios are measured against. By default, the policy as it starts.
    """

    reference: Annotated[str | nn.Module | None, Default(None)]


@option_group
class OnlineReferenceOptions(ReferenceOptions, total=False):
    """The options of an on-policy algorithm that has a reference model.

    KL options:
        reference_refresh: Set the reference to the policy every this many rounds.
    """

    reference_refresh: Annotated[int | None, Default(None)]


@option_group
class OnlineOptions(RolloutOptions, RouterOptions, total=False):
    """The options of every on-policy algorithm.

    Loss options:
        entropy_coef: Weight of the entropy bonus.
        mask_truncated: Leave completions that ran out of tokens out of the loss.
        early_stop_kl: Skip the rest of a round from the step whose mean KL per token to the old policy exceeds this.
        max_ratio: Skip a step whose mean probability ratio to the old policy exceeds this.

    Rewards options:
        missing_eos_penalty: Taken from the score of a completion that ran out of tokens.
    """

    entropy_coef: Annotated[float, Default(0.0)]
    mask_truncated: Annotated[bool, Default(False)]
    early_stop_kl: Annotated[float | None, Default(None)]
    max_ratio: Annotated[float | None, Default(None)]
    missing_eos_penalty: Annotated[float, Default(0.0)]


@option_group
class TokenLossOptions(OnlineOptions, total=False):
    """The options of an on-policy algorithm with a loss for each token, which is every one but `OnlineDPO`.

    Loss options:
        aggregation: How token losses are averaged. "token" is the mean over all tokens of the step. "sequence" is the
            mean of each completion's mean. "constant" divides their sum by completions times `max_new_tokens`.
        importance_cap: Weight tokens by learner over sampler probability, up to this much. With `rounds_ahead`, a
            round from earlier weights is always weighted, by default up to 2.

    Rewards options:
        reward_clip: Bounds scores to plus and minus this.
    """

    aggregation: Annotated[Aggregation, Default("token")]
    importance_cap: Annotated[float | None, Default(None)]
    reward_clip: Annotated[float | None, Default(None)]


@option_group
class PolicyGradientOptions(TokenLossOptions, OnlineReferenceOptions, total=False):
    """The options that `GRPO`, `PPO` and `OnPolicyModule` share, with the same defaults.

    KL options:
        kl_to: Whether KL is to the reference, or to the policy that sampled the round.
        kl_target: Adapt `kl_coef` toward this many nats per completion.
        kl_horizon: Completions over which the adapted coefficient moves by up to 20%.
        kl_clamp: Bounds each token's KL term to plus and minus this.

    Rewards options:
        normalize_rewards: Standardise scores by their running mean and deviation.
    """

    kl_to: Annotated[Literal["reference", "sampler"], Default("reference")]
    kl_target: Annotated[float | None, Default(None)]
    kl_horizon: Annotated[int, Default(10000)]
    kl_clamp: Annotated[float | None, Default(None)]
    normalize_rewards: Annotated[bool, Default(False)]


@option_group
class OnPolicyOptions(PolicyGradientOptions, GroupSizeOptions, total=False):
    """The options of `OnPolicyModule`. `PPO` gives other defaults to these two and to `group_size`.

    KL options:
        kl_estimator: k1 is the log-ratio, k2 half its square, k3 the unbiased estimate that is never negative, abs its
            size, and full the exact KL over the vocabulary.
        kl_in: Whether KL is added to the loss or taken from each token's reward.
    """

    kl_estimator: Annotated[Estimator, Default("k3")]
    kl_in: Annotated[Literal["loss", "reward"], Default("loss")]


@option_group
class ClipOptions(TypedDict, total=False):
    """The bounds that `PPO` and `GRPO` put on the probability ratio.

    Loss options:
        clip: How far the ratio may fall below 1, and rise above it unless `clip_high` is set.
        clip_high: How far the ratio may rise above 1.
        dual_clip: Bounds the loss of a negative advantage at this many times its size.
        ratio_cap: An upper bound on the probability ratio, which is applied before the clipping.
    """

    clip: Annotated[float, Default(0.2)]
    clip_high: Annotated[float | None, Default(None)]
    dual_clip: Annotated[float | None, Default(None)]
    ratio_cap: Annotated[float | None, Default(None)]


@option_group
class PairLossOptions(TypedDict, total=False):
    """The options of the loss that `DPO` and `OnlineDPO` share.

    Loss options:
        loss: sigmoid is DPO's, hinge stops at a margin of 1, ipo is a squared error, and bco_pair holds each reply
            against 0. cpo, simpo and orpo need no reference: they compare the replies' log-probs, their means, or the
            odds of those. A dict of weights mixes several.
        beta: Scales the implied rewards. A larger one keeps the policy closer to the reference. In orpo, it is the
            weight of the odds' term. By default it is 2 for simpo and 0.1 for the other losses, as in their papers.
        label_smoothing: The probability that a pair is the wrong way round.
        sft_coef: Weight of the chosen reply's mean cross-entropy. By default 1 for cpo and orpo, and otherwise 0.
        length_normalized: Take each reply's mean log-ratio in place of its sum.
        simpo_gamma: The margin that simpo asks for.
    """

    loss: Annotated[PairLoss | dict[PairLoss, float], Default("sigmoid")]
    beta: Annotated[float | None, Default(None)]
    label_smoothing: Annotated[float, Default(0.0)]
    sft_coef: Annotated[float | None, Default(None)]
    length_normalized: Annotated[bool, Default(False)]
    simpo_gamma: Annotated[float, Default(0.5)]


@option_group
class TextOptions(PolicyOptions, RouterOptions, total=False):
    """The options of `SFT`, `DPO` and `KTO`."""
