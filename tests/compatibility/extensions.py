"""Extensions as users wrote them after the docs of a71feed. They must run unchanged."""

from dataclasses import replace

import torch

from lit_rlhf import GRPO, Batch, Episode, Experience, OnPolicyModule, RolloutCallback
from lit_rlhf import functional as F
from lit_rlhf.callbacks import SampleObserver


class Regret(OnPolicyModule):
    def __init__(self, *args, clip: float = 0.2, **kwargs):
        super().__init__(*args, **kwargs)
        self.clip = clip

    def prepare(self, experience: Experience) -> Experience:  # the whole round, without gradients
        scores, groups = experience.scores.nan_to_num(-torch.inf), experience.groups
        best = torch.full_like(scores, -torch.inf).scatter_reduce(0, groups, scores, "amax")[groups]
        self.track("reward/regret", best - experience.scores)
        advantages = experience.per_token(experience.scores - best)
        return experience.replace(advantages=F.whiten(advantages, experience.mask))

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        output, old_logprobs = self.evaluate(batch)
        losses, clipped = F.clipped_policy_loss(output.logprobs - old_logprobs, batch.advantages, clip=self.clip)
        losses = losses * self.sampler_weights(batch, old_logprobs)
        self.track("policy/clip_fraction", clipped, batch.mask)
        return batch.reduce(losses + self.regularizer(batch, output, old_logprobs))


class GRPOWithTexts(GRPO):
    def __init__(self, *args, texts: list[str], text_weight: float = 0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.texts, self.text_weight = texts, text_weight

    def training_step(self, batch, batch_idx):
        ids = self.tokenizer.encode(self.texts[self.global_step % len(self.texts)])
        text = Experience.from_ids([ids[:1]], [[ids[1:]]]).to(self.device)  # a prompt, and its group of one
        text_loss = -self.policy(text).logprobs.mean()
        self.track("loss/text", text_loss)
        return super().training_step(batch, batch_idx) + self.text_weight * text_loss


class KeepBest(SampleObserver):
    def __init__(self):
        self.best = {}

    def on_samples(self, trainer, module, stage, groups):  # on every device, with all devices' samples
        for sample in (sample for group in groups for sample in group if sample.score.total is not None):
            known = self.best.get(sample.prompt.text)
            if known is None or sample.score.total > known.score.total:
                self.best[sample.prompt.text] = sample


class PlainSampler:
    def sample(self, policy, requests, sampling):
        return [self.complete(policy, each.prompt_ids, seed, sampling) for each in requests for seed in each.seeds]

    def complete(self, policy, prompt_ids, seed, sampling):
        generator, ids, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(ids) < sampling.max_new_tokens:
            logits = policy.model(torch.tensor([prompt_ids + ids], device=policy.model.device)).logits[0, -1]
            distribution = (logits.float().cpu() / sampling.temperature).log_softmax(-1)
            ids.append(int(torch.multinomial(distribution.exp(), 1, generator=generator)))
            logprobs.append(float(distribution[ids[-1]]))
            if ids[-1] in policy.stop_ids:
                return Episode(ids=ids, logprobs=logprobs)
        return Episode(ids=ids, logprobs=logprobs, truncated=True)


class WithoutWorstGroup(RolloutCallback):
    def collect(self, trainer, module, data):
        collected = super().collect(trainer, module, data)
        groups = sorted(collected.groups, key=lambda group: sum(sample.score.total for sample in group))
        return replace(collected, groups=groups[1:])
