"""GRPO's and PPO's losses for agents' episodes, in plain PyTorch. It makes one pass for each call."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import torch


@dataclass(eq=False)
class Call:
    prompt: list[int]
    reply: list[int]
    role: str = ""
    rewards: list[float] | None = None  # per-token rewards, which are part of the score


@dataclass
class Played:
    """An episode. `terms` holds each role's rewards, which add up to its score."""

    calls: list[Call]
    terms: dict[str, list[float]]


@dataclass
class Row:
    """One role's part of an episode."""

    prompt: int
    role: str
    calls: list[Call]
    terms: list[float]
    logprobs: dict = field(default_factory=dict)
    reference: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)

    @property
    def score(self):
        return sum(self.terms)

    def joined(self, by_call):
        return torch.cat([by_call[call] for call in self.calls])

    def parent(self, call):
        """Return the latest call that this one's context holds whole, with its reply."""
        earlier = [
            each for each in self.calls if each.prompt + each.reply == call.prompt[: len(each.prompt + each.reply)]
        ]
        return max(earlier, key=lambda each: len(each.prompt), default=None)


def read(groups, model, reference, head=None):
    rows = []
    for number, group in enumerate(groups):
        for episode in group:
            for role in {call.role for call in episode.calls}:
                rows.append(
                    Row(number, role, [call for call in episode.calls if call.role == role], episode.terms[role])
                )
    for row in rows:
        for call in row.calls:
            ids = torch.tensor([call.prompt + call.reply])
            at = slice(len(call.prompt) - 1, -1)
            sampled = (range(len(call.reply)), call.reply)
            output = model(ids, output_hidden_states=True)
            row.logprobs[call] = output.logits[0, at].log_softmax(-1)[sampled]
            with torch.no_grad():
                row.reference[call] = reference(ids).logits[0, at].log_softmax(-1)[sampled]
            if head is not None:
                row.values[call] = head(output.hidden_states[-1][0, at])[:, 0]
    return rows


def gae(row, kl_coef, gamma, lam):
    """Return the advantages of a row's tokens. The score comes at the end of each call that no other continues."""
    advantages = {}
    values = {call: row.values[call].tolist() if row.values else [0.0] * len(call.reply) for call in row.calls}
    for call in sorted(row.calls, key=lambda call: -len(call.prompt)):
        rewards = torch.tensor(call.rewards or [0.0] * len(call.reply))
        rewards = (rewards - kl_coef * (row.logprobs[call] - row.reference[call])).tolist()
        children = [each for each in row.calls if row.parent(each) is call]
        next_value = next_advantage = 0.0
        if children:
            next_value = fmean(values[child][0] for child in children)
            next_advantage = fmean(float(advantages[child][0]) for child in children)
        else:
            rewards[-1] += row.score
            paid = call
            while paid:
                rewards[-1] -= sum(paid.rewards or [])
                paid = row.parent(paid)
        backwards = []
        for reward, value in zip(rewards[::-1], values[call][::-1], strict=True):
            next_advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
            next_value = value
            backwards.append(next_advantage)
        advantages[call] = torch.tensor(backwards[::-1])
    return row.joined(advantages)


def by_key(rows, values, key):
    """Return for each row the values of all the rows with its key."""
    collected = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        collected[key(row)].append(torch.as_tensor(value).flatten())
    return [torch.cat(collected[key(row)]) for row in rows]


def whitened(rows, values):
    of_role = by_key(rows, values, lambda row: row.role)
    centred = [own - others.mean() for own, others in zip(values, of_role, strict=True)]
    spread = torch.cat([each.flatten() for each in centred]).std()
    return [each / spread for each in centred]


def in_group(rows, scores, advantage):
    results = []
    for score, group in zip(scores, by_key(rows, scores, lambda row: (row.prompt, row.role)), strict=True):
        if len(group.unique()) < 2:
            results.append(torch.tensor(0.0))
        elif advantage == "rloo":
            results.append(score - (group.sum() - score) / (len(group) - 1))
        elif advantage == "grpo":
            results.append((score - group.mean()) / (group.std() + 1e-6))
        else:
            results.append(score - group.mean())
    return results


def grpo_advantages(rows, advantage, kl_coef):
    if advantage == "reinforce++":
        return whitened(rows, [gae(row, kl_coef, 1.0, 1.0) for row in rows])
    if advantage == "gdpo":
        each_reward = [in_group(rows, terms, "grpo") for terms in zip(*(row.terms for row in rows), strict=True)]
        totals = torch.tensor(each_reward).sum(0)
        return totals / totals.std()
    kls = [float((row.joined(row.logprobs) - row.joined(row.reference)).detach().sum()) for row in rows]
    scores = torch.tensor([row.score - kl_coef * kl for row, kl in zip(rows, kls, strict=True)])
    advantages = in_group(rows, scores, advantage)
    if advantage == "batch_scaled":
        role_means = torch.stack([each.mean() for each in by_key(rows, scores, lambda row: row.role)])
        return [each / (scores - role_means).std() for each in advantages]
    return advantages


def aggregate(losses, aggregation, max_new_tokens):
    if aggregation == "token":
        return torch.cat(losses).mean()
    if aggregation == "sequence":
        return torch.stack([each.mean() for each in losses]).mean()
    return torch.cat(losses).sum() / (len(losses) * max_new_tokens)


def grpo_loss(rows, *, kl_coef, advantage="grpo", objective="ppo", kl_in="loss", aggregation="token", max_new_tokens=8):
    """Return a loss with the gradient of a round's first step, where every ratio is 1."""
    losses = []
    for row, advantages in zip(rows, grpo_advantages(rows, advantage, kl_coef * (kl_in == "reward")), strict=True):
        logprobs = row.joined(row.logprobs)
        log_ratio = row.joined(row.reference) - logprobs
        if objective == "gspo":
            logprobs = logprobs.mean().expand_as(logprobs)
        losses.append(-advantages * logprobs + kl_coef * (kl_in == "loss") * (log_ratio.exp() - log_ratio - 1))
    return aggregate(losses, aggregation, max_new_tokens)


def ppo_loss(rows, *, kl_coef, gamma, gae_lambda, value_coef=0.1, aggregation="token", max_new_tokens=8):
    advantages = [gae(row, kl_coef, gamma, gae_lambda) for row in rows]
    losses = []
    for row, raw, white in zip(rows, advantages, whitened(rows, advantages), strict=True):
        values = row.joined(row.values)
        returns = raw + values.detach()
        losses.append(-white * row.joined(row.logprobs) + value_coef * (values - returns).square() / 2)
    return aggregate(losses, aggregation, max_new_tokens)


def gradient_of(loss, model, head=None):
    """Return the gradients under the names that a module gives its parameters."""
    parameters = {f"policy.model.{name}": parameter for name, parameter in model.named_parameters()}
    if head is not None:
        parameters |= {f"critic.head.{name}": parameter for name, parameter in head.named_parameters()}
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
