"""A round of experience, and a micro-batch of it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.types import Sample


class Experience:
    """N completions that hold T tokens in all, unpadded, one after another. Position t describes token t.

    Not a dataclass or a dict, so that Lightning's precision plugins leave its fp32 tensors alone.

    Attributes:
        prompts: The ids of each group's prompt.
        groups: (N,) each completion's index into `prompts`.
        lengths: (N,) tokens in each completion, its stop token included.
        ids: (T,) the tokens as they were sampled.
        chosen: (T,) True for the tokens that the policy chose, and False for a tool's.
        mask: (T,) True for the tokens that the loss counts.
        scores: (N,) total rewards; NaN where there is none.
        terms: (N, rewards) each reward's own score, unweighted; NaN where there is none.
        truncated: (N,) True for a completion that ran out of tokens.
        token_rewards: (T,) the part of `scores` that per-token rewards gave.
        sampler_logprobs: (T,) as the sampler reported them; None if it did not.
        old_logprobs: (T,) under the learner's weights as the round begins.
        reference_logprobs: (T,) None without a reference.
        kl: (T,) the estimate that goes into the reward; None when KL is not in the reward.
        forwarded: (N,) False for a completion that counts in the loss's denominator but cannot have a gradient.
        images: For each completion, those in its prompt and itself, counted from the prompt's start. Empty for none.
        together: Each run of this many completions, such as a pair, stays in one micro-batch.
        abandoned: Whether the round was stopped early.
        policy_version: The optimizer steps that the weights had taken when they sampled the round.
        is_stale: Whether the learner has taken steps between those weights and the round's beginning.
    """

    sampler_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    kl: Tensor | None = None
    images: Sequence[Placed] = ()
    together: int = 1
    abandoned: bool = False
    policy_version: int = 0
    is_stale: bool = False

    def __init__(self, prompts: list[list[int]], *, groups: Tensor, lengths: Tensor, ids: Tensor, **more: Any) -> None:
        self.prompts, self.groups, self.lengths, self.ids = prompts, groups, lengths, ids
        self.chosen = self.mask = torch.ones_like(ids, dtype=torch.bool)
        vars(self).update(more)

    @classmethod
    def from_ids(
        cls,
        prompts: Sequence[Sequence[int]],
        completions: Sequence[Sequence[Sequence[int]]],
        images: Sequence[Placed] = (),
    ) -> Self:
        """From each group's prompt and its completions."""
        return cls(
            [list(prompt) for prompt in prompts],
            groups=torch.tensor([index for index, group in enumerate(completions) for _ in group]),
            lengths=torch.tensor([len(ids) for group in completions for ids in group]),
            ids=torch.tensor([token for group in completions for ids in group for token in ids]),
            **{"images": list(images)} if any(images) else {},
        )

    @classmethod
    def from_samples(cls, groups: Sequence[Sequence[Sample]]) -> Self:
        shared = [_shared_prompt(group) for group in groups]
        prompts = [ids for ids, _ in shared]
        images = [own if s.fault else s.images for (_, own), group in zip(shared, groups, strict=True) for s in group]
        groups = [[_after(prompt, sample) for sample in group] for prompt, group in zip(prompts, groups, strict=True)]
        samples = [sample for group in groups for sample in group]
        episodes = [sample.episode for sample in samples]
        reported = [episode.logprobs for episode in episodes if episode.logprobs is not None]
        experience = cls.from_ids(prompts, [[sample.episode.ids for sample in group] for group in groups], images)
        chosen = torch.tensor([flag for episode in episodes for flag in episode.chosen or [True] * len(episode.ids)])
        if any(sample.fault for sample in samples):  # what such an episode read is not all here
            chosen &= experience.per_token(torch.tensor([not sample.fault for sample in samples]))
        names = dict.fromkeys(name for sample in samples for name in sample.score.terms)
        terms = [[sample.score.terms.get(name) for name in names] for sample in samples]
        return experience.replace(
            chosen=chosen,
            mask=chosen,
            scores=_floats([[torch.nan if s.score.total is None else s.score.total for s in samples]]),
            terms=torch.from_numpy(np.array(terms, dtype=np.float32)),  # which reads None as NaN
            truncated=torch.tensor([episode.truncated for episode in episodes]),
            token_rewards=_floats([s.score.per_token or [0.0] * len(s.episode.ids) for s in samples]),
            sampler_logprobs=_floats(reported) if len(reported) == len(episodes) else None,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This experience has no `{name}`. `prepare` adds fields with `experience.replace`.")

    def replace(self, **fields: Tensor | None) -> Self:
        """A copy with these fields set or added. Each has a row for every token or for every completion."""
        for name, value in fields.items():
            fits = value is None or (value.ndim and len(value) in (len(self.ids), len(self)))
            require(fits, f"`{name}` needs a row for each of {len(self.ids)} tokens or {len(self)} completions.")
        return self._with({name: None if value is None else value.detach() for name, value in fields.items()})

    def finite_where_masked(self) -> Self:
        """An unscored completion's NaN advantage has weight 0, but would still turn the gradient into NaN."""
        by_token = {
            name: v for name, v in self._tensors().items() if v.is_floating_point() and v.shape == self.mask.shape
        }
        by_token.pop("scores", None)  # has that shape too when every completion is one token
        return self._with({name: v.where(self.mask | v.isfinite(), 0) for name, v in by_token.items()})

    def per_token(self, values: Tensor) -> Tensor:
        """(N,) to (T,): every token gets its completion's value."""
        return values.repeat_interleave(self.lengths, dim=0, output_size=len(self.ids))

    def token_index(self, rows: Tensor) -> Tensor:
        """Where the tokens of these completions stand."""
        lengths = self.lengths[rows]
        shifts = (self.lengths.cumsum(0) - self.lengths)[rows] - (lengths.cumsum(0) - lengths)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def select(self, rows: Tensor, tokens: Tensor | None = None) -> Self:
        """These completions, with all their tokens unless `tokens` says which."""
        tokens = self.token_index(rows) if tokens is None else tokens
        fields = {name: v[tokens if len(v) == len(self.ids) else rows] for name, v in self._tensors().items()}
        return self._with(fields | ({"images": [self.images[row] for row in rows.tolist()]} if self.images else {}))

    def images_of(self, row: int) -> Placed:
        return self.images[row] if self.images else ()

    def filler_row(self) -> Self:
        """Return one real token that the loss ignores, because every rank must make the same number of passes."""
        prompt_lengths = [len(self.prompts[group]) for group in self.groups.tolist()]
        row = prompt_lengths.index(min(prompt_lengths))
        one = self.select(torch.tensor([row]), torch.tensor([int(self.lengths[:row].sum())]))
        return one.replace(
            lengths=torch.ones_like(one.lengths), mask=torch.zeros_like(one.mask), weights=torch.zeros_like(one.weights)
        )

    def to(self, device: torch.device | str, **options: Any) -> Self:
        """A copy with its tensors on that device."""
        return self._with({name: value.to(device, **options) for name, value in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _with(self, fields: dict[str, Any]) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed


class Batch(Experience):
    """One device's micro-batch, with every field of the round cut to its completions.

    `training_step` gets one micro-batch. Lightning's batch hooks get a `Batch` that may hold several, in order.

    Attributes:
        weights: (T,) each token's share of the loss. They are counted over the whole optimizer step, and undo the
            Trainer's averaging over devices and micro-batches.
        filler: True when there was no completion for this slot, and it holds one token of weight 0.
        policy_lag: The optimizer steps that have been taken since the round was sampled.
        is_only_step: Whether this optimizer step is the only one of its round.
        source: The label of the held-out source that it comes from, where there are several.
        micro_batch_sizes: The number of completions in each micro-batch that it holds. A size of 0 is a filler.
        needs_checkpointing: Whether its optimizer step has a sequence that only fits with gradient checkpointing.
    """

    weights: Tensor
    filler: bool
    policy_lag: int = 0
    is_only_step: bool = False
    source: str = ""
    micro_batch_sizes: Sequence[int] = ()
    needs_checkpointing: bool = False

    def micro_batches(self) -> list[Self]:
        """Return the micro-batches that this batch holds. The mean of their losses is the loss of the batch."""
        sizes = self.micro_batch_sizes
        if len(sizes) <= 1:
            return [self]
        whole = self.replace(weights=self.weights * len(sizes))
        token_starts = [0, *accumulate(self.lengths.tolist())]
        parts = []
        for start, stop in pairwise([0, *accumulate(sizes)]):
            if start == stop:
                part = whole.filler_row()
            else:
                part = whole.select(torch.arange(start, stop), torch.arange(token_starts[start], token_starts[stop]))
            part.filler = start == stop
            part.micro_batch_sizes = (stop - start,)
            parts.append(part)
        return parts

    def reduce(self, token_losses: Tensor) -> Tensor:
        """(T,) to the scalar that `training_step` returns."""
        shapes = f"{tuple(self.weights.shape)}, not {tuple(token_losses.shape)}"
        require(token_losses.shape == self.weights.shape, f"`reduce` takes one loss per token, of shape {shapes}.")
        return (token_losses.float().where(self.weights > 0, 0) * self.weights).sum()


def _shared_prompt(group: Sequence[Sample]) -> tuple[list[int], Placed]:
    """An environment may have given each of a group's episodes another prompt. They then share only its start."""
    prompts = [sample.prompt for sample in group if sample.turns and not sample.fault] or [group[0].prompt]
    shared = list(commonprefix([prompt.ids for prompt in prompts]))  # noqa: RUF071 (these are no paths)
    for image in (image for prompt in prompts for image in prompt.images):  # different images have the same ids
        if image.stop > len(shared) or any(image not in prompt.images for prompt in prompts):
            del shared[image.start :]
    require(shared, "The prompts of a group must start with the same token, as in a chat template with headers.")
    return shared, tuple(image for image in prompts[0].images if image.start < len(shared))


def _after(shared: list[int], sample: Sample) -> Sample:
    """The rest of its own prompt opens the episode, like a reply."""
    if not sample.turns or sample.fault or not (rest := sample.prompt.ids[len(shared) :]):
        return sample
    episode, score, zeros = sample.episode, sample.score, [0.0] * len(rest)
    chosen = [False] * len(rest) + (episode.chosen or [True] * len(episode.ids))
    episode = replace(
        episode, ids=rest + episode.ids, logprobs=episode.logprobs and zeros + episode.logprobs, chosen=chosen
    )
    return replace(sample, episode=episode, score=replace(score, per_token=score.per_token and zeros + score.per_token))


def _floats(rows: Sequence[Sequence[float]]) -> Tensor:
    return torch.tensor([value for row in rows for value in row], dtype=torch.float32)
