"""The algorithms written out from their papers, with padded stock forwards and loops. It uses nothing of lit_rlhf."""

import copy
import math
import statistics
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Row:
    """One completion. The fields from `old` on have an entry for each token."""

    group: int
    prompt: list
    ids: list
    score: float | None
    truncated: bool
    chosen: list
    token_rewards: list
    sampled: list | None
    terms: list = ()  # each reward's own score
    old: torch.Tensor = None
    old_table: torch.Tensor = None
    reference_table: torch.Tensor = None
    old_values: list = None
    advantages: list = None
    returns: list = None
    counted: list = None  # the places that the loss counts


def forward(model, rows, field_name):
    """Return for each row the outputs that predict its completion's tokens."""
    texts = [row.prompt + row.ids for row in rows]
    width = max(map(len, texts))
    ids = torch.tensor([text + [3] * (width - len(text)) for text in texts])
    mask = torch.tensor([[1] * len(text) + [0] * (width - len(text)) for text in texts])
    output = model(input_ids=ids, attention_mask=mask, use_cache=False) if hasattr(model, "config") else model(ids)
    if not isinstance(output, torch.Tensor):
        output = output[field_name]
    return [output[index, len(row.prompt) - 1 : len(texts[index]) - 1] for index, row in enumerate(rows)]


def picked(table, row):
    return table[range(len(row.ids)), row.ids]


def standardise(rows):
    everything = [row.advantages[t] for row in rows for t in row.counted]
    mean = statistics.mean(everything)
    deviation = math.sqrt(statistics.variance(everything) + 1e-8)
    for row in rows:
        row.advantages = [(advantage - mean) / deviation for advantage in row.advantages]


@dataclass(kw_only=True)
class PlainGRPO:
    """The settings have the names of the module's. `bites` counts the tokens at which each bound was reached."""

    policy: nn.Module
    reference: nn.Module = None
    temperature: float = 1.0
    max_new_tokens: int = 8
    advantage: str = "grpo"
    objective: str = "ppo"
    aggregation: str = "token"
    clip: float = 0.2
    clip_high: float = None
    dual_clip: float = None
    ratio_cap: float = None
    kl_coef: float = 0.04
    kl_estimator: str = "k3"
    kl_in: str = "loss"
    kl_to: str = "reference"
    kl_clamp: float = None
    kl_target: float = None
    kl_horizon: int = 10000
    reference_refresh: int = None
    entropy_coef: float = 0.0
    mask_truncated: bool = False
    missing_eos_penalty: float = 0.0
    reward_clip: float = None
    importance_cap: float = None
    sapo_tau_positive: float = 1.0
    sapo_tau_negative: float = 1.05
    top_entropy_quantile: float = 1.0
    off_policy_threshold: float = None
    reward_weights: tuple = ()
    is_ahead: bool = False
    bites: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.policy = self.policy.eval()
        self.reference = (self.reference or copy.deepcopy(self.policy)).eval()
        self.rounds = 0
        self.nats = []

    def parameters(self):
        return {f"policy.model.{name}": p for name, p in self.policy.named_parameters()}

    def tables(self, model, rows):
        return [(logits / self.temperature).log_softmax(-1) for logits in forward(model, rows, "logits")]

    def kl(self, table, anchor, row):
        log_r = picked(anchor, row) - picked(table, row)
        kl = {
            "k1": -log_r,
            "k2": log_r**2 / 2,
            "k3": log_r.exp() - 1 - log_r,
            "abs": log_r.abs(),
            "full": (table.exp() * (table - anchor)).sum(-1),
        }[self.kl_estimator]
        if self.kl_clamp:
            self.bites["kl_clamp"] += int((kl.abs() > self.kl_clamp).sum())
            return kl.clamp(-self.kl_clamp, self.kl_clamp)
        return kl

    def rewards(self, row):
        """Return each token's reward. The score falls on the last token, and KL on each that the policy chose."""
        score = row.score
        if self.reward_clip is not None:
            score = max(-self.reward_clip, min(score, self.reward_clip))
        rewards = list(row.token_rewards)
        rewards[-1] += score - sum(row.token_rewards) - self.missing_eos_penalty * row.truncated
        if self.kl_in == "reward":
            for t, kl in enumerate(self.kl(row.old_table, row.reference_table, row).tolist()):
                rewards[t] -= self.kl_coef * kl * row.chosen[t]
        return rewards

    @torch.no_grad()
    def begin_round(self, rows):
        if self.reference_refresh and self.rounds % self.reference_refresh == 0 and self.rounds:
            self.reference = copy.deepcopy(self.policy)
        if self.kl_target and self.rounds:
            error = max(-0.2, min(self.nats[-1] / self.kl_target - 1, 0.2))
            self.kl_coef *= 1 + error * len(rows) / self.kl_horizon
        self.rounds += 1
        for row, old, fixed in zip(
            rows, self.tables(self.policy, rows), self.tables(self.reference, rows), strict=True
        ):
            row.old_table = old
            row.reference_table = fixed
            row.old = picked(old, row)
            left_out = row.score is None or (self.mask_truncated and row.truncated)
            row.counted = [t for t, chosen in enumerate(row.chosen) if chosen and not left_out]
            self.bites["truncated"] += row.truncated
        self.nats.append(statistics.mean(self.nats_to_reference(row) for row in rows))
        self.set_advantages([row for row in rows if row.score is not None])
        if self.top_entropy_quantile < 1:
            self.keep_highest_entropies(rows)

    def nats_to_reference(self, row):
        token_kl = row.old - picked(row.reference_table, row)
        if self.is_ahead:
            token_kl = (row.old - torch.tensor(row.sampled)).exp() * token_kl
        return float(token_kl[torch.tensor(row.chosen, dtype=torch.bool)].sum())

    def keep_highest_entropies(self, rows):
        tokens = [(row, t) for row in rows for t in row.counted]
        entropies = torch.stack([-(row.old_table[t].exp() * row.old_table[t]).sum() for row, t in tokens])
        lowest = entropies.quantile(1 - self.top_entropy_quantile)
        for (row, t), entropy in zip(tokens, entropies, strict=True):
            if entropy < lowest - 1e-5:
                row.advantages[t] = 0.0
                self.bites["entropy"] += 1

    def set_advantages(self, rows):
        if self.advantage == "reinforce++":
            for row in rows:
                rewards = self.rewards(row)
                row.advantages = [sum(rewards[t:]) for t in range(len(rewards))]
            return standardise(rows)
        if self.advantage == "gdpo":
            sums = [0.0] * len(rows)
            for k, weight in enumerate(self.reward_weights):
                for index, row in enumerate(rows):
                    if row.terms[k] is None:
                        continue
                    terms = [r.terms[k] for r in rows if r.group == row.group and r.terms[k] is not None]
                    spread = statistics.stdev(terms) if len(terms) > 1 else 0
                    sums[index] += weight * (row.terms[k] - statistics.mean(terms)) / (spread + 1e-6)
            for row, total in zip(rows, sums, strict=True):
                row.advantages = [(total - statistics.mean(sums)) / (statistics.stdev(sums) + 1e-6)] * len(row.ids)
            return None
        for row in rows:
            total = sum(self.rewards(row))
            others = [sum(self.rewards(other)) for other in rows if other.group == row.group and other is not row]
            advantage = total - statistics.mean([total, *others])
            if others and self.advantage == "grpo":
                advantage /= statistics.stdev([total, *others]) + 1e-6
            if self.advantage == "batch_scaled":
                advantage /= statistics.stdev(sum(self.rewards(other)) for other in rows) + 1e-6
            if others and self.advantage == "rloo":
                advantage = total - statistics.mean(others)
            row.advantages = [advantage] * len(row.ids)

    def surrogate(self, logprobs, row, t):
        """Return the objective at token `t`, which is to be maximised."""
        advantage = row.advantages[t]
        low = 1 - self.clip
        high = 1 + (self.clip_high or self.clip)
        log_ratio = logprobs - row.old
        ratio = log_ratio[t].exp()
        if self.objective == "gspo":
            ratio = log_ratio[row.counted].mean().exp()
        if self.off_policy_threshold is not None:
            has_left = (torch.tensor(row.sampled) - logprobs)[row.counted].mean() > self.off_policy_threshold
            self.bites["off_policy" if has_left else "near", advantage < 0] += 1
            if has_left and advantage < 0:
                return 0 * logprobs[t]
        if self.objective == "sapo":
            tau = self.sapo_tau_positive if advantage > 0 else self.sapo_tau_negative
            return advantage * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
        if self.ratio_cap and ratio > self.ratio_cap:
            self.bites["ratio_cap"] += advantage < 0
            ratio = torch.tensor(self.ratio_cap)
        self.bites["clip_low"] += bool(ratio < low and advantage < 0)
        self.bites["clip_high"] += bool(ratio > high and advantage > 0)
        if self.objective == "cispo":
            return ratio.detach().clamp(low, high) * advantage * logprobs[t]
        gain = torch.min(ratio * advantage, ratio.clamp(low, high) * advantage)
        if self.dual_clip and advantage < 0:
            self.bites["dual_clip"] += bool(gain < self.dual_clip * advantage)
            gain = gain.clamp(min=self.dual_clip * advantage)
        return gain

    def value_losses(self, rows):
        return [[0.0] * len(row.ids) for row in rows]

    def loss(self, rows):
        rows = [row for row in rows if row.counted]
        sums = []
        for row, table, value_losses in zip(rows, self.tables(self.policy, rows), self.value_losses(rows), strict=True):
            logprobs = picked(table, row)
            entropy = -(table.exp() * table).sum(-1)
            anchor = row.old_table if self.kl_to == "sampler" else row.reference_table
            kl = self.kl(table, anchor, row)
            total = 0.0
            for t in row.counted:
                weight = 1.0
                if self.importance_cap:
                    weight = min(math.exp(row.old[t] - row.sampled[t]), self.importance_cap)
                    self.bites["importance_cap"] += weight == self.importance_cap
                total = total - weight * self.surrogate(logprobs, row, t) - self.entropy_coef * entropy[t]
                total = total + value_losses[t]
                if self.kl_in == "loss":
                    total = total + self.kl_coef * kl[t]
            sums.append(total)
        if self.aggregation == "sequence":
            return sum(total / len(row.counted) for total, row in zip(sums, rows, strict=True)) / len(rows)
        if self.aggregation == "constant":
            return sum(sums) / (len(rows) * self.max_new_tokens)
        return sum(sums) / sum(len(row.counted) for row in rows)

    def step(self, rows, lr):
        """Take one step of SGD, and return its gradient."""
        parameters = {name: p for name, p in self.parameters().items() if p.requires_grad}
        gradients = torch.autograd.grad(self.loss(rows), list(parameters.values()), allow_unused=True)
        gradient = {name: g for name, g in zip(parameters, gradients, strict=True) if g is not None}
        with torch.no_grad():
            for name, g in gradient.items():
                parameters[name] -= lr * g
        return gradient


@dataclass(kw_only=True)
class PlainPPO(PlainGRPO):
    head: nn.Linear
    critic: nn.Module = None  # a trunk of its own
    kl_coef: float = 0.05
    kl_estimator: str = "k1"
    kl_in: str = "reward"
    gamma: float = 1.0
    gae_lambda: float = 0.95
    whiten_advantages: bool = True
    value_coef: float = 0.1
    value_clip: float = 0.2
    pooled_value: bool = False

    def parameters(self):
        parameters = super().parameters()
        if self.critic:
            parameters |= {f"critic.trunk.model.{name}": p for name, p in self.critic.named_parameters()}
        return parameters | {f"critic.head.{name}": p for name, p in self.head.named_parameters()}

    def values(self, rows):
        trunk = getattr(self.policy, "base_model", self.policy)
        if getattr(getattr(trunk, "config", None), "model_type", "").startswith("llama4"):  # it has the head too
            trunk = getattr(trunk, "language_model", trunk).model
        states = forward(self.critic or trunk, rows, "last_hidden_state")
        if self.pooled_value:
            states = [state.mean(0).expand_as(state) for state in states]
        return [self.head(state)[:, 0] for state in states]

    def set_advantages(self, rows):
        for row, values in zip(rows, self.values(rows), strict=True):
            rewards = self.rewards(row)
            values = values.tolist()
            row.old_values = values
            row.advantages = [0.0] * len(values)
            steps = [t for t, chosen in enumerate(row.chosen) if chosen]  # a tool's tokens take no time
            deltas = [
                sum(rewards[t:after]) + self.gamma * [*values, 0.0][after] - values[t]
                for t, after in zip(steps, [*steps[1:], len(values)], strict=True)
            ]
            for index, t in enumerate(steps):
                if self.pooled_value:
                    row.advantages[t] = sum(rewards) - values[t]
                else:
                    decay = self.gamma * self.gae_lambda
                    row.advantages[t] = sum(decay**k * delta for k, delta in enumerate(deltas[index:]))
            row.returns = [advantage + value for advantage, value in zip(row.advantages, values, strict=True)]
        if self.whiten_advantages:
            standardise(rows)

    def value_losses(self, rows):
        losses = []
        for row, values in zip(rows, self.values(rows), strict=True):
            old = torch.tensor(row.old_values)
            returns = torch.tensor(row.returns)
            error = (values - returns) ** 2
            if self.value_clip:
                held = (old + (values - old).clamp(-self.value_clip, self.value_clip) - returns) ** 2
                self.bites["value_clip"] += int((held > error + 1e-5).sum())
                error = torch.max(error, held)
            losses.append(self.value_coef * error / 2)
        return losses


@dataclass(kw_only=True)
class PlainDistillation(PlainGRPO):
    """Agarwal et al. 2024, equations 1, 2 and 5, with GRPO's surrogate for the reward."""

    teacher: nn.Module
    divergence: str = "reverse_kl"
    jsd_beta: float = 0.5
    reward_coef: float = 1.0

    def divergences(self, rows):
        with torch.no_grad():
            teachers = forward(self.teacher.eval(), rows, "logits")
        for table, logits in zip(self.tables(self.policy, rows), teachers, strict=True):
            student = table.exp()
            teacher = (logits[:, : table.shape[1]] / self.temperature).softmax(-1)
            mixture = self.jsd_beta * teacher + (1 - self.jsd_beta) * student
            yield {
                "reverse_kl": kl_of(student, teacher),
                "forward_kl": kl_of(teacher, student),
                "jsd": self.jsd_beta * kl_of(teacher, mixture) + (1 - self.jsd_beta) * kl_of(student, mixture),
            }[self.divergence]

    def loss(self, rows):
        total = 0.0
        count = 0
        for row, table, by_token in zip(rows, self.tables(self.policy, rows), self.divergences(rows), strict=True):
            for t in (t for t, chosen in enumerate(row.chosen) if chosen):
                gain = 0.0
                if row.score is not None:
                    gain = self.surrogate(picked(table, row), row, t)
                if self.importance_cap:
                    gain = gain * min(math.exp(row.old[t] - row.sampled[t]), self.importance_cap)
                total = total + by_token[t] - self.reward_coef * gain
                count = count + 1
        return total / count


def kl_of(first, second):
    return (first * (first / second).log()).sum(-1)


def pair_loss(chosen, rejected, fixed_chosen, fixed_rejected, *, loss="sigmoid", beta=0.1, **options):
    """Return a pair's loss from the token log-probs of both replies, under the policy and under the reference."""
    total = torch.mean if options.get("length_normalized") else torch.sum
    good = total(chosen - fixed_chosen)
    bad = total(rejected - fixed_rejected)
    wrong = options.get("label_smoothing", 0)

    def cross_entropy(logit):
        return -(1 - wrong) * logit.sigmoid().log() - wrong * (1 - logit.sigmoid()).log()

    def odds(logprobs):
        return logprobs.mean().exp() / (1 - logprobs.mean().exp())

    gap = good - bad
    losses = {
        "sigmoid": cross_entropy(beta * gap),
        "hinge": (1 - wrong) * (1 - beta * gap).clamp(min=0) + wrong * (1 + beta * gap).clamp(min=0),
        "ipo": (1 - wrong) * (gap - 1 / (2 * beta)) ** 2 + wrong * (-gap - 1 / (2 * beta)) ** 2,
        "bco_pair": cross_entropy(beta * good) + cross_entropy(-beta * bad),
        "cpo": cross_entropy(beta * total(chosen) - beta * total(rejected)),
        "simpo": cross_entropy(beta * chosen.mean() - beta * rejected.mean() - options.get("simpo_gamma", 0.5)),
        "orpo": beta * cross_entropy((odds(chosen) / odds(rejected)).log()),
    }
    mix = loss if isinstance(loss, dict) else {loss: 1}
    sft_coef = options.get("sft_coef", mix.get("cpo", 0) + mix.get("orpo", 0))
    return sum(weight * losses[name] for name, weight in mix.items()) - sft_coef * chosen.mean()


@dataclass(kw_only=True)
class PlainOnlineDPO(PlainGRPO):
    pair_options: dict

    def begin_round(self, rows):
        super().begin_round(rows)
        self.pairs = {}
        for group in {row.group for row in rows}:
            scored = [row for row in rows if row.group == group and row.counted]
            if len({row.score for row in scored}) > 1:
                self.pairs[group] = max(scored, key=lambda row: row.score), min(scored, key=lambda row: row.score)
            else:
                self.bites["tied"] += 1

    def loss(self, rows):
        losses = []
        for pair in (self.pairs[group] for group in {row.group for row in rows} & self.pairs.keys()):
            tables = [*self.tables(self.policy, pair), *(row.reference_table for row in pair)]
            logprobs = [picked(table, row)[row.counted] for table, row in zip(tables, pair * 2, strict=True)]
            entropies = [-(t.exp() * t).sum(-1)[row.counted].mean() for t, row in zip(tables, pair, strict=False)]
            losses.append(pair_loss(*logprobs, **self.pair_options) - self.entropy_coef * sum(entropies) / 2)
        return sum(losses) / len(losses)
