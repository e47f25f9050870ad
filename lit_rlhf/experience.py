"""A round of experience as unpadded tensors, and a micro-batch of it."""

import copy
import struct
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.prefix_tree import Branch, PrefixTree
from lit_rlhf.types import Episode, Sample, TokenSequence, Trajectory, unknown_experts


class Context(NamedTuple):
    """One token sequence of an agent's episode.

    Attributes:
        prompt: The ids of all that precedes the sequence's own tokens.
        length: The number of its own tokens.
        images: Those of the whole sequence.
        follows: The last sampled token in `prompt`, as an index among its completion's tokens. It is -1 without one.
        prompt_experts: For routing replay, the experts of the prompt's tokens.
    """

    prompt: Tensor
    length: int
    images: Placed = ()
    follows: int = -1
    prompt_experts: Tensor | None = None


class Experience:
    """N completions that hold T tokens in all, unpadded, one after another. Position t describes token t.

    A completion is a whole episode, or one role's part of it. If that has several token sequences, their tokens stand
    one after another in its one row, so whatever is computed for each completion is computed for each episode. A group
    holds the completions that share a baseline: those of one prompt and one role.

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
        contexts: For each completion, its token sequences. They replace `prompts`, `prompt_experts` and `images` as
            what a network reads. It is empty unless the round has an episode with several sequences or with roles.
        origins: (N,) with `contexts`, the number of the prompt from which each completion's episode began.
        episodes: (N,) the number of each completion's episode, among all those of the round's groups.
        roles: (N,) a number for each completion's role, or None if there is only one.
        is_divisible: Whether the loss allows a completion's sequences to go to different micro-batches.
        actions_per_completion: With `is_divisible`, the round's mean number of sampled tokens in a completion.
        together: The pair size: each run of this many completions stays in one micro-batch.
        context_parallel_size: The number of ranks that all hold these completions, and split each pass over them.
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
    origins: Tensor | None = None
    episodes: Tensor | None = None
    roles: Tensor | None = None
    is_divisible: bool = False
    actions_per_completion: float = 0.0
    together: int = 1
    context_parallel_size: int = 1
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
        """Return the experience of these groups, with one row for each role of each trajectory."""
        if any(map(_needs_contexts, groups)):
            return cls._with_contexts(groups)
        prompts, images = zip(*map(_shared_prompt, groups), strict=True)
        if not all(prompts):
            return cls._with_contexts(groups)
        rows_by_group = []
        for group, prompt, prompt_images in zip(groups, prompts, images, strict=True):
            rows_by_group.append([_as_row(trajectory, prompt, prompt_images) for trajectory in group])
        experience = cls._from_rows(prompts, rows_by_group)
        experience.episodes = torch.arange(len(experience))
        _add_experts(experience, groups)
        return experience

    @classmethod
    def _with_contexts(cls, groups: Sequence[Sequence[Trajectory]]) -> Self:
        """Return the experience of episodes whose token sequences each have a prompt of their own."""
        like = _some_experts(groups)
        prompts = []
        rows_by_group = []
        origins = []
        roles = []
        episode_numbers = []
        first_numbers = [0, *accumulate(map(len, groups))]
        for origin, group in enumerate(groups):
            episodes = [_without_failed_tokens(trajectory).by_role() for trajectory in group]
            for role in sorted(set(chain.from_iterable(episodes))):
                parts = [episode[role] for episode in episodes if role in episode]
                prompts.append(parts[0].sequences[0].prompt_ids)
                rows_by_group.append([_row_with_contexts(part, like) for part in parts])
                origins += [origin] * len(parts)
                roles += [role] * len(parts)
                numbered = enumerate(episodes, first_numbers[origin])
                episode_numbers += [number for number, episode in numbered if role in episode]

        experience = cls._from_rows(prompts, rows_by_group)
        rows = list(chain.from_iterable(rows_by_group))
        experience.contexts = [row.contexts for row in rows]
        experience.origins = torch.tensor(origins)
        experience.episodes = torch.tensor(episode_numbers)
        if len(set(roles)) > 1:
            experience.roles = torch.from_numpy(np.unique(roles, return_inverse=True)[1])
        if like is not None:
            experience.experts = _as_one_tensor([experts for row in rows for experts in row.experts])
        return experience

    @classmethod
    def _from_rows(cls, prompts: Sequence[Sequence[int]], rows_by_group: list[list["_Row"]]) -> Self:
        rows = list(chain.from_iterable(rows_by_group))
        completions = [[row.ids for row in group] for group in rows_by_group]
        scores = [row.trajectory.score for row in rows]
        names = dict.fromkeys(chain.from_iterable(score.terms for score in scores))
        logprobs = [row.logprobs for row in rows if row.logprobs is not None]
        action_mask = _as_one_tensor([row.action_mask for row in rows])
        return cls.from_ids(prompts, completions, [row.images for row in rows]).replace(
            chosen=action_mask,
            mask=action_mask,
            scores=with_nan_for_none([score.total for score in scores]),
            terms=with_nan_for_none([[score.terms.get(name) for name in names] for score in scores]),
            truncated=torch.tensor([row.trajectory.truncated for row in rows]),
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

    @property
    def has_images(self) -> bool:
        return any(self.images) or any(context.images for context in chain.from_iterable(self.contexts))

    def token_roles(self) -> Tensor | None:
        """Return (T,) the number of each token's role, or None if there is only one."""
        if self.roles is None:
            return None
        return self.per_token(self.roles)

    def previous_tokens(self) -> Tensor | None:
        """Return (T,) the index of the token before each on its own branch, with -1 at a branch's start.

        It is None if every completion is one sequence.
        """
        if all(len(contexts) == 1 for contexts in self.contexts):
            return None
        previous = np.arange(len(self.ids)) - 1
        start = 0
        for contexts in self.contexts:
            row_start = start
            for context in contexts:
                previous[start] = row_start + context.follows if context.follows >= 0 else -1
                start += context.length
        return torch.from_numpy(previous).to(self.ids.device)

    def branches(self) -> list[list[Branch]]:
        """Return what a network reads for each of `contexts`: all but the last token, which predicts nothing."""
        ids = self.ids.cpu().numpy()
        experts = None if self.experts is None else self.experts.cpu().numpy()
        branches: list[list[Branch]] = []
        start = 0
        for contexts in self.contexts:
            branches.append([])
            for context in contexts:
                own = slice(start, start + context.length - 1)
                branch = Branch(np.concatenate([context.prompt.numpy(), ids[own]]), context.images)
                if experts is not None and context.prompt_experts is not None:
                    branch = branch._replace(experts=np.concatenate([context.prompt_experts.numpy(), experts[own]]))
                branches[-1].append(branch)
                start += context.length
        return branches

    def by_sequence(self) -> "Experience":
        """Return the same tokens in the same order, with a row and a prompt for each token sequence."""
        contexts = list(chain.from_iterable(self.contexts))
        if not contexts:
            return self
        return Experience(
            [context.prompt.tolist() for context in contexts],
            groups=self.lengths.new_tensor(range(len(contexts))),
            lengths=self.lengths.new_tensor([context.length for context in contexts]),
            ids=self.ids,
            images=[context.images for context in contexts],
            experts=self.experts,
            prompt_experts=[context.prompt_experts for context in contexts],
        )

    def divided(self, parts: Sequence[Sequence[Sequence[Context]]]) -> Self:
        """Return the same tokens in the same order, with a row for each part of each completion's `contexts`."""
        rows = torch.repeat_interleave(torch.tensor([len(row) for row in parts]))
        divided = self.select(rows, range(len(self.ids)))
        divided.contexts = [[context._replace(follows=-1) for context in part] for part in chain.from_iterable(parts)]
        divided.lengths = torch.tensor([sum(context.length for context in part) for part in divided.contexts])
        return divided

    def filler_row(self) -> Self:
        """Return one real token that the loss ignores, because every rank must make the same number of passes."""
        prompt_lengths = [len(self.prompts[group]) for group in self.groups.tolist()]
        row = prompt_lengths.index(min(prompt_lengths))
        first_token = int(self.lengths[:row].sum())
        filler = self.select(torch.tensor([row]), torch.tensor([first_token]))
        if self.contexts:
            experts = None if filler.experts is None else filler.experts.cpu()
            filler.contexts = [[Context(self.contexts[row][0].prompt[:1], length=1, prompt_experts=experts)]]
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
    """A trajectory's values for each of its tokens that are not in a prompt."""

    trajectory: Trajectory
    ids: list[int]
    action_mask: np.ndarray
    logprobs: np.ndarray | None
    rewards: np.ndarray
    images: Placed = ()
    contexts: Sequence[Context] = ()
    experts: Sequence[np.ndarray] = ()  # Those of the own tokens of each of `contexts`.


def _row_of(trajectory: Trajectory, episodes: list[Episode], images: Placed = ()) -> _Row:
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
    return _Row(trajectory, ids, action_mask, logprobs, rewards, images)


# Episodes of one token sequence, which share their group's prompt


def _as_row(trajectory: Trajectory, group_prompt: list[int], group_images: Placed) -> _Row:
    sequence = trajectory.sequences[-1]
    if trajectory.has_failed:  # What such an episode read is not all here, and none of it is trained.
        return _row_of(trajectory, [sequence.episode], group_images)
    return _row_of(trajectory, [_after_prompt(sequence, len(group_prompt))], sequence.images)


def _sequences_on_shared_prompt(group: Sequence[Trajectory]) -> Sequence[TokenSequence]:
    """Return the token sequences that decide a group's prompt."""
    return [each.sequences[0] for each in group if not each.has_failed] or group[0].sequences[:1]


def _shared_prompt(group: Sequence[Trajectory]) -> tuple[list[int], Placed]:
    """Return the start that a group's prompts share, with its images. An environment may have changed the rest."""
    sequences = _sequences_on_shared_prompt(group)
    shared = list(commonprefix([sequence.prompt_ids for sequence in sequences]))  # noqa: RUF071 (these are no paths)
    for image in chain.from_iterable(sequence.prompt_images for sequence in sequences):
        is_in_all = all(image in sequence.prompt_images for sequence in sequences)  # Other images have the same ids.
        if image.stop > len(shared) or not is_in_all:
            del shared[image.start :]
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
    like = _some_experts(groups)
    if like is None:
        return
    experience.prompt_experts = [
        torch.tensor(_experts_of(_sequences_on_shared_prompt(group)[0], like)[: len(prompt)])
        for group, prompt in zip(groups, experience.prompts, strict=True)
    ]
    experts = unknown_experts(len(experience.ids), like=like)
    bounds = pairwise([0, *accumulate(experience.lengths.tolist())])
    for trajectory, (start, stop) in zip(chain.from_iterable(groups), bounds, strict=True):
        if not trajectory.has_failed:
            experts[start:stop] = _experts_of(trajectory.sequences[0], like)[start - stop :]
    experience.experts = torch.from_numpy(experts)


def _some_experts(groups: Sequence[Sequence[Trajectory]]) -> np.ndarray | None:
    """Return the recorded experts of any one sequence, or None if the sampler recorded none."""
    sequences = chain.from_iterable(trajectory.sequences for trajectory in chain.from_iterable(groups))
    return next((each.episode.experts for each in sequences if each.episode.experts is not None), None)


def _experts_of(sequence: TokenSequence, like: np.ndarray) -> np.ndarray:
    """Return a row for each token of the prompt and the episode. The last token never went through the model."""
    length = len(sequence.prompt_ids) + len(sequence.episode.ids)
    if sequence.episode.experts is None:
        return unknown_experts(length, like=like)
    return np.concatenate([sequence.episode.last_experts(length - 1), unknown_experts(1, like=like)])


# Episodes with several token sequences, or with roles


def _needs_contexts(group: Sequence[Trajectory]) -> bool:
    return any(len(each.sequences) > 1 or each.sequences[0].role for each in group)


def _without_failed_tokens(trajectory: Trajectory) -> Trajectory:
    """Cut an episode that an environment error ended down to one token, since none of it is trained."""
    if not trajectory.has_failed:
        return trajectory
    last = trajectory.sequences[-1]
    episode = Episode(ids=last.episode.ids[:1], logprobs=[0.0])
    sequence = TokenSequence(prompt_ids=episode.ids, episode=episode, role=last.role)
    return replace(trajectory, sequences=(sequence,), score=replace(trajectory.score, per_token=None))


def _row_with_contexts(trajectory: Trajectory, some_experts: np.ndarray | None) -> _Row:
    sequences = trajectory.sequences
    row = _row_of(trajectory, [sequence.episode for sequence in sequences])
    contexts = []
    own_experts = []
    for sequence in sequences:
        prompt = torch.from_numpy(joined_lists([sequence.prompt_ids], np.int32))
        context = Context(prompt, len(sequence.episode.ids), sequence.images)
        if some_experts is not None:
            experts = _experts_of(sequence, some_experts)
            context = context._replace(prompt_experts=torch.tensor(experts[: len(prompt)]))
            own_experts.append(experts[len(prompt) :])
        contexts.append(context)
    if len(contexts) > 1:
        contexts = _linked(contexts, joined_lists([row.ids], np.int32), row.action_mask)
    return row._replace(contexts=contexts, experts=own_experts)


def _linked(contexts: list[Context], ids: np.ndarray, action_mask: np.ndarray) -> list[Context]:
    """Set `follows` in the contexts of a completion with these tokens.

    A sequence follows the last whole turn that its prompt repeats, or the sampled token with which its prompt ends. A
    turn that the agent has cut or edited is not followed, since the policy did not write what comes after the cut.
    """
    tree = PrefixTree()
    starts = [0, *accumulate(context.length for context in contexts)]
    places = []
    for context, (start, stop) in zip(contexts, pairwise(starts), strict=True):
        branch = Branch(np.concatenate([context.prompt.numpy(), ids[start:stop]]), context.images)
        places.append(joined_ranges(tree.add(branch)))

    # For each place in the tree, these hold the index of a token that was sampled there, and of one that ended a turn.
    sampled = np.full(tree.stop, -1)
    turn_ends = np.full(tree.stop, -1)
    for index in sorted(range(len(contexts)), key=lambda index: len(places[index])):  # Of equal turns, the last wins.
        tokens = np.arange(starts[index], starts[index + 1])
        own_places = places[index][-len(tokens) :]
        is_action = action_mask[tokens]
        ends_turn = is_action & ~np.append(is_action[1:], False)
        sampled[own_places[is_action]] = tokens[is_action]
        turn_ends[own_places[ends_turn]] = tokens[ends_turn]

    linked = []
    for context, all_places in zip(contexts, places, strict=True):
        prompt_places = all_places[: len(context.prompt)]
        candidates = np.append(turn_ends[prompt_places], sampled[prompt_places[-1]])
        followed = candidates[candidates >= 0]
        linked.append(context._replace(follows=int(followed[-1]) if len(followed) else -1))
    return linked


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
