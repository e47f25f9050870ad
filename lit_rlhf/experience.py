"""A round of experience as unpadded tensors, and a micro-batch of it."""

import copy
import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.types import Episode, Sample, TokenSequence, Trajectory, unknown_experts


class Context(NamedTuple):
    """One token sequence of an episode that has several."""

    prompt: list[int]
    length: int  # The number of the episode's tokens that follow this prompt.
    images: Placed
    prompt_experts: Tensor | None = None


class Experience:
    """N completions that hold T tokens in all, unpadded, one after another. Position t describes token t.

    A completion is a whole episode. If that has several token sequences, their tokens stand in order in its one row, so
    whatever is computed for each completion is computed for each episode.

    It is not a dataclass or a dict, so that Lightning's precision plugins leave its fp32 tensors alone.

    Attributes:
        prompts: The ids of each group's prompt.
        groups: (N,) each completion's index into `prompts`.
        lengths: (N,) the tokens in each completion, its stop token included.
        ids: (T,) the tokens as they were sampled.
        chosen: (T,) the action mask: True for the tokens that the policy sampled, and False for a tool's.
        mask: (T,) True for the tokens that the loss counts.
        scores: (N,) the total rewards, with NaN where there is none.
        terms: (N, rewards) each reward's own score, unweighted, with NaN where there is none.
        truncated: (N,) True for a completion that ran out of tokens.
        token_rewards: (T,) the part of `scores` that per-token rewards gave.
        sampler_logprobs: (T,) the log-probs that the sampler reported, or None if it did not.
        experts: (T, layers, k) the experts that the sampler sent each token to, or None without routing replay.
        prompt_experts: The same for the tokens of each group's prompt. They stay on the host.
        old_logprobs: (T,) the log-probs under the learner's weights as the round begins.
        reference_logprobs: (T,) the reference's log-probs, or None without a reference.
        kl: (T,) the estimate that goes into the reward, or None when KL is not in the reward.
        forwarded: (N,) whether a completion needs a forward pass. One that cannot have a gradient does not, though it
            counts in the loss's denominator.
        images: For each completion, the images in its prompt and itself, counted from the prompt's start. It is empty
            if no completion has any.
        contexts: For each completion, the prompts of its token sequences if it has several. It is empty if none has.
        together: The pair size: each run of this many completions stays in one micro-batch.
        abandoned: Whether the round was stopped early.
        policy_version: The optimizer steps that the weights had taken when they sampled the round.
        is_stale: Whether the learner has taken steps between those weights and the round's beginning.
    """

    sampler_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    kl: Tensor | None = None
    experts: Tensor | None = None
    prompt_experts: Sequence[Tensor] = ()
    images: Sequence[Placed] = ()
    contexts: Sequence[Sequence[Context]] = ()
    together: int = 1
    abandoned: bool = False
    policy_version: int = 0
    is_stale: bool = False

    def __init__(self, prompts: list[list[int]], *, groups: Tensor, lengths: Tensor, ids: Tensor, **more: Any) -> None:
        self.prompts = prompts
        self.groups = groups
        self.lengths = lengths
        self.ids = ids
        self.chosen = torch.ones_like(ids, dtype=torch.bool)
        self.mask = self.chosen
        vars(self).update(more)

    @classmethod
    def from_ids(
        cls,
        prompts: Sequence[Sequence[int]],
        completions: Sequence[Sequence[Sequence[int]]],
        images: Sequence[Placed] = (),
    ) -> Self:
        """Return the experience of these prompts, each with its group of completions."""
        groups: list[int] = []
        rows: list[Sequence[int]] = []
        for index, group in enumerate(completions):
            groups += [index] * len(group)
            rows += group
        experience = cls(
            [list(prompt) for prompt in prompts],
            groups=torch.tensor(groups),
            lengths=torch.tensor([len(row) for row in rows]),
            ids=torch.from_numpy(joined_lists(rows, np.int64)),
        )
        if any(images):
            experience.images = list(images)
        return experience

    @classmethod
    def from_samples(cls, groups: Sequence[Sequence[Sample]]) -> Self:
        """Return the experience of these scored groups."""
        return cls.from_trajectories([[sample.trajectory for sample in group] for group in groups])

    @classmethod
    def from_trajectories(cls, groups: Sequence[Sequence[Trajectory]]) -> Self:
        """Return the experience of these groups, with one row for each trajectory."""
        prompts = []
        rows_by_group = []
        for group in groups:
            prompt, images = _shared_prompt(group)
            prompts.append(prompt)
            rows_by_group.append([_as_row(trajectory, prompt, images) for trajectory in group])
        rows = list(chain.from_iterable(rows_by_group))
        completions = [[row.ids for row in group] for group in rows_by_group]
        experience = cls.from_ids(prompts, completions, [row.images for row in rows])
        if any(row.contexts for row in rows):
            experience.contexts = [row.contexts for row in rows]
        _add_experts(experience, groups)

        trajectories = list(chain.from_iterable(groups))
        scores = [trajectory.score for trajectory in trajectories]
        names = dict.fromkeys(chain.from_iterable(score.terms for score in scores))
        logprobs = [row.logprobs for row in rows if row.logprobs is not None]
        action_mask = _as_one_tensor([row.action_mask for row in rows])
        return experience.replace(
            chosen=action_mask,
            mask=action_mask,
            scores=with_nan_for_none([score.total for score in scores]),
            terms=with_nan_for_none([[score.terms.get(name) for name in names] for score in scores]),
            truncated=torch.tensor([trajectory.sequences[-1].episode.truncated for trajectory in trajectories]),
            token_rewards=_as_one_tensor([row.rewards for row in rows]),
            sampler_logprobs=_as_one_tensor(logprobs) if len(logprobs) == len(rows) else None,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This experience has no `{name}`. `prepare` adds fields with `experience.replace`.")

    def replace(self, **fields: Tensor | None) -> Self:
        """Return a copy with these fields set or added. Each has a row for every token or for every completion."""
        detached: dict[str, Tensor | None] = dict(fields)
        for name, value in fields.items():
            if value is not None:
                fits = value.ndim and len(value) in (len(self.ids), len(self))
                require(fits, f"`{name}` needs a row for each of {len(self.ids)} tokens or {len(self)} completions.")
                detached[name] = value.detach()
        return self._with(detached)

    def per_token(self, values: Tensor) -> Tensor:
        """Spread (N,) values to (T,), so that every token gets its completion's value."""
        return values.repeat_interleave(self.lengths, dim=0, output_size=len(self.ids))

    def finite_where_masked(self) -> Self:
        """Return a copy with 0 for each NaN outside the mask. Even at weight 0, it would spoil the gradient."""
        cleaned = {}
        for name, values in self._tensors().items():
            # `scores` has the shape of the mask too when every completion is one token.
            if values.is_floating_point() and values.shape == self.mask.shape and name != "scores":
                cleaned[name] = values.where(self.mask | values.isfinite(), 0)
        return self._with(cleaned)

    def token_index(self, rows: Tensor) -> Tensor:
        """Return the positions of these completions' tokens."""
        lengths = self.lengths[rows]
        old_starts = (self.lengths.cumsum(0) - self.lengths)[rows]
        new_starts = lengths.cumsum(0) - lengths
        return torch.arange(int(lengths.sum())) + (old_starts - new_starts).repeat_interleave(lengths)

    def select(self, rows: Tensor, tokens: Tensor | range | None = None) -> Self:
        """Return these completions, with all their tokens unless `tokens` says which."""
        if tokens is None:
            tokens = self.token_index(rows)
        fields: dict[str, Any] = {}
        for name, values in self._tensors().items():
            if len(values) == len(self.ids):
                fields[name] = _take(values, tokens)
            else:
                fields[name] = values[rows]
        if self.images:
            fields["images"] = [self.images[row] for row in rows.tolist()]
        if self.contexts:
            fields["contexts"] = [self.contexts[row] for row in rows.tolist()]
        return self._with(fields)

    def images_of(self, row: int) -> Placed:
        if not self.images:
            return ()
        return self.images[row]

    def by_sequence(self) -> "Experience":
        """Return the same tokens in the same order, with one row for each token sequence. A network reads these."""
        if not any(self.contexts):
            return self
        prompts = list(self.prompts)
        prompt_experts = list(self.prompt_experts)
        groups: list[int] = []
        lengths: list[int] = []
        images: list[Placed] = []
        for row, (group, length) in enumerate(zip(self.groups.tolist(), self.lengths.tolist(), strict=True)):
            if not self.contexts[row]:
                groups.append(group)
                lengths.append(length)
                images.append(self.images_of(row))
            for context in self.contexts[row]:
                groups.append(len(prompts))
                prompts.append(context.prompt)
                lengths.append(context.length)
                images.append(context.images)
                if context.prompt_experts is not None:
                    prompt_experts.append(context.prompt_experts)
        new_tensor = self.lengths.new_tensor
        return Experience(
            prompts,
            groups=new_tensor(groups),
            lengths=new_tensor(lengths),
            ids=self.ids,
            images=images,
            experts=self.experts,
            prompt_experts=prompt_experts,
        )

    def filler_row(self) -> Self:
        """Return one real token that the loss ignores, because every rank must make the same number of passes."""
        prompt_lengths = [len(self.prompts[group]) for group in self.groups.tolist()]
        row = prompt_lengths.index(min(prompt_lengths))
        first_token = int(self.lengths[:row].sum())
        filler = self.select(torch.tensor([row]), torch.tensor([first_token]))
        filler.contexts = ()
        return filler.replace(
            lengths=torch.ones_like(filler.lengths),
            mask=torch.zeros_like(filler.mask),
            weights=torch.zeros_like(filler.weights),
        )

    def to(self, device: torch.device | str, **options: Any) -> Self:
        """Return a copy with its tensors on that device."""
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
                part = whole.select(torch.arange(start, stop), range(token_starts[start], token_starts[stop]))
            part.filler = start == stop
            part.micro_batch_sizes = (stop - start,)
            parts.append(part)
        return parts

    def reduce(self, token_losses: Tensor) -> Tensor:
        """Reduce (T,) losses to the scalar that `training_step` returns."""
        shapes = f"{tuple(self.weights.shape)}, not {tuple(token_losses.shape)}"
        require(token_losses.shape == self.weights.shape, f"`reduce` takes one loss per token, of shape {shapes}.")
        return (token_losses.float().where(self.weights > 0, 0) * self.weights).sum()


def _take(values: Tensor, index: Tensor | range) -> Tensor:
    """Return a copy of `values[index]`, in the fastest way for this kind of index."""
    if isinstance(index, range):
        return values[index.start : index.stop].clone()
    if index.dtype == torch.long and index.device == values.device:
        return values.index_select(0, index)
    return values[index]


class _Row(NamedTuple):
    """A trajectory's values for each of its tokens, after its group's prompt."""

    ids: list[int]
    action_mask: np.ndarray
    logprobs: np.ndarray | None
    rewards: np.ndarray
    images: Placed
    contexts: list[Context]


def _as_row(trajectory: Trajectory, group_prompt: list[int], group_images: Placed) -> _Row:
    sequences = trajectory.sequences
    contexts = []
    images = group_images
    if trajectory.has_failed:  # What such an episode read is not all here, and none of it is trained.
        episodes = [sequences[-1].episode]
    elif len(sequences) == 1:
        episodes = [_after_prompt(sequences[0], len(group_prompt))]
        images = sequences[0].images
    else:
        episodes = [sequence.episode for sequence in sequences]
        contexts = [Context(each.prompt_ids, len(each.episode.ids), each.images) for each in sequences]

    ids = episodes[0].ids
    if len(episodes) > 1:
        ids = list(chain.from_iterable(episode.ids for episode in episodes))
    if trajectory.has_failed:
        action_mask = np.zeros(len(ids), bool)
    elif any(episode.chosen for episode in episodes):
        action_mask = joined_lists([episode.action_mask for episode in episodes], bool)
    else:
        action_mask = np.ones(len(ids), bool)
    logprobs = None
    if all(episode.logprobs is not None for episode in episodes):
        logprobs = joined_lists([episode.logprobs or () for episode in episodes], np.float32)
    rewards = np.zeros(len(ids), np.float32)
    if trajectory.score.per_token:
        rewards[-len(trajectory.score.per_token) :] = joined_lists([trajectory.score.per_token], np.float32)
    return _Row(ids, action_mask, logprobs, rewards, images, contexts)


def _sequences_on_shared_prompt(group: Sequence[Trajectory]) -> Sequence[TokenSequence]:
    """Return the token sequences that decide a group's prompt."""
    single = [each.sequences[0] for each in group if len(each.sequences) == 1 and not each.has_failed]
    return single or group[0].sequences[:1]


def _shared_prompt(group: Sequence[Trajectory]) -> tuple[list[int], Placed]:
    """Return the start that a group's prompts share, with its images. An environment may have changed the rest."""
    sequences = _sequences_on_shared_prompt(group)
    shared = list(commonprefix([sequence.prompt_ids for sequence in sequences]))  # noqa: RUF071 (these are no paths)
    for image in chain.from_iterable(sequence.prompt_images for sequence in sequences):
        is_in_all = all(image in sequence.prompt_images for sequence in sequences)  # Other images have the same ids.
        if image.stop > len(shared) or not is_in_all:
            del shared[image.start :]
    require(shared, "The prompts of a group must start with the same token, as in a chat template with headers.")
    return shared, tuple(image for image in sequences[0].prompt_images if image.start < len(shared))


def _after_prompt(sequence: TokenSequence, shared_length: int) -> Episode:
    """Return the sequence's tokens after its group's prompt. The rest of its own prompt is masked, like a reply."""
    episode = sequence.episode
    rest = sequence.prompt_ids[shared_length:]
    if not rest:
        return episode
    logprobs = episode.logprobs and [0.0] * len(rest) + episode.logprobs
    return replace(episode, ids=rest + episode.ids, logprobs=logprobs, chosen=[False] * len(rest) + episode.action_mask)


def _add_experts(experience: Experience, groups: Sequence[Sequence[Trajectory]]) -> None:
    """Give the experience of these groups the experts that their sampler recorded, if it recorded any."""
    trajectories = list(chain.from_iterable(groups))
    sequences = chain.from_iterable(trajectory.sequences for trajectory in trajectories)
    like = next((each.episode.experts for each in sequences if each.episode.experts is not None), None)
    if like is None:
        return

    def experts_of(sequence: TokenSequence) -> np.ndarray:
        """Return a row for each token of the prompt and the episode. The last token never went through the model."""
        length = len(sequence.prompt_ids) + len(sequence.episode.ids)
        if sequence.episode.experts is None:
            return unknown_experts(length, like=like)
        return np.concatenate([sequence.episode.last_experts(length - 1), unknown_experts(1, like=like)])

    def prompt_part(sequence: TokenSequence, length: int) -> Tensor:
        return torch.tensor(experts_of(sequence)[:length])

    experience.prompt_experts = [
        prompt_part(_sequences_on_shared_prompt(group)[0], len(prompt))
        for group, prompt in zip(groups, experience.prompts, strict=True)
    ]
    experts = unknown_experts(len(experience.ids), like=like)
    bounds = pairwise([0, *accumulate(experience.lengths.tolist())])
    for row, (trajectory, (start, stop)) in enumerate(zip(trajectories, bounds, strict=True)):
        if trajectory.has_failed:
            continue
        if len(trajectory.sequences) == 1:
            experts[start:stop] = experts_of(trajectory.sequences[0])[start - stop :]
            continue
        contexts = cast(list[Context], experience.contexts[row])
        for index, (sequence, context) in enumerate(zip(trajectory.sequences, contexts, strict=True)):
            contexts[index] = context._replace(prompt_experts=prompt_part(sequence, len(context.prompt)))
            experts[start : start + context.length] = experts_of(sequence)[len(context.prompt) :]
            start += context.length
    experience.experts = torch.from_numpy(experts)


def _as_one_tensor(rows: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(rows))


def joined_lists(lists: Sequence[Sequence[float]], dtype: type) -> np.ndarray:
    """Return the numbers of these lists in one array. `struct` reads a list faster than numpy or torch does."""
    code = np.dtype(dtype).char
    return np.frombuffer(bytearray().join(struct.pack(f"{len(each)}{code}", *each) for each in lists), dtype)


def joined_ranges(ranges: Sequence[range]) -> np.ndarray:
    """Return the numbers of these ranges in one array, without a Python loop over the numbers."""
    lengths = np.array([len(each) for each in ranges], np.int64)
    starts = np.array([each.start for each in ranges], np.int64)
    joined_starts = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) + (starts - joined_starts).repeat(lengths)


def with_nan_for_none(values: Sequence[Any]) -> Tensor:
    """Return scores as an fp32 tensor, in which NaN stands for "no score"."""
    return torch.from_numpy(np.array(values, dtype=np.float32))
