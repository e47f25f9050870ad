"""The engine: continuous batching over a paged KV cache, in which a group's sequences share their prompt."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.distributed.ranks import send, start_fetching
from lit_rlhf.experience import Experience
from lit_rlhf.generation.cache import States
from lit_rlhf.generation.graphs import GraphBackend, GraphedStep
from lit_rlhf.generation.layouts import Decode, DecodeShape, Extend, Kernel, Prefill, kernel_for
from lit_rlhf.generation.scheduler import MAX_ROWS, MakeScheduler, Scheduler
from lit_rlhf.generation.sequence import Sequence, Sequences, draw_fused, recording_experts
from lit_rlhf.models.attention import run_trunk
from lit_rlhf.models.head import LogitRule
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings
from lit_rlhf.models.routing import RoutedModel
from lit_rlhf.models.splicing import Splice
from lit_rlhf.types import Request

_GPU_STEPS_PER_READ = 4  # The host must read these steps' tokens, and plan further steps, in the time of as many.
_MIN_GRAPH_TOKENS = 64  # A CUDA graph has room for completions of at least this length.
_MIN_GRAPH_GROUP_SIZE = 16


class _Launch(NamedTuple):
    """Decode steps that the device may still be running.

    Attributes:
        last_tokens: (R,) the token that each sequence drew last, on the device.
        fetch: Waits for the steps, and returns their tokens and log-probs on the host, (R, steps) each. With routing
            replay, their experts follow, (R, steps, layers, k).
    """

    batch: list[Sequence]
    last_tokens: Tensor
    fetch: Callable[[], list[Tensor]]


class Engine:
    """Samples many sequences at once, and lets each of them pause for a reply.

    `add` requests, call `step` while the engine is `ready`, and `extend` or `release` each sequence that stops.

    Args:
        model: The model to sample from.
        sequences: Starts the sequences, and decides where they stop.
        cache_tokens: The size of the KV cache.
        steps_per_read: How many tokens are drawn before the host reads them and looks for stops. With more than 1, the
            host launches the next steps before it reads the last ones, so that the device need not wait for it.
        graphs: Captures decode steps as CUDA graphs or traced steps. Without it, each step runs the model's Python.
        triton: Whether to attend and to draw tokens with our Triton kernels.
        max_rows: The most sequences in one step.
        make_scheduler: Agents' calls have a scheduler of their own, which takes them in place of `add`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequences,
        *,
        cache_tokens: int,
        steps_per_read: int | None = None,
        graphs: GraphBackend | None = None,
        triton: bool = False,
        max_rows: int = MAX_ROWS,
        make_scheduler: MakeScheduler = Scheduler,
    ) -> None:
        self.device = next(model.parameters()).device
        self.triton = triton
        self.vocabulary = model.config.get_text_config().vocab_size
        self._routed: RoutedModel | None = None
        self._step_experts: Tensor | None = None  # Each decode step leaves its experts here, also as a CUDA graph.
        if sequences.routers:
            self._routed = RoutedModel(model, sequences.routers)
            self._step_experts = torch.tensor(sequences.routers.empty(MAX_ROWS), device=self.device)
            model = self._routed.model
        self._model = model
        self._head = model.get_output_embeddings()
        self._logit_rule = LogitRule.of(model.config)
        self._sequences = sequences
        self._max_new_tokens = sequences.sampling.token_limit
        self._draw = partial(draw_fused, triton=triton)
        default_steps = 1 if self.device.type == "cpu" else _GPU_STEPS_PER_READ
        self._steps_per_read = steps_per_read or default_steps
        self._unread: _Launch | None = None

        self._eager_step = partial(_decode_forward, model, self._routed, self._step_experts)
        self.graphed_step = GraphedStep(self._eager_step, graphs)
        self._graph_shape = DecodeShape(0, 0, 0, 0, 0)

        self.scheduler = make_scheduler(cache_tokens, self._max_new_tokens, max_rows)
        self.cache = self.scheduler.cache
        self._max_own_pages = self.cache.pages_for(self._max_new_tokens)
        self.states = States()
        # The number of query heads and the settings of each attention layer, as the last prefill found them.
        self.layers: list[tuple[int, LayerSettings]] = []

    @property
    def ready(self) -> bool:
        """Whether `step` has work. If not, queued requests may still be waiting for the pages of paused sequences."""
        return self.scheduler.ready

    def add(self, request: Request) -> list[Sequence]:
        """Queue one sequence for each seed of the request, and return these sequences."""
        require(request.prompt_ids and request.seeds, "A request needs at least one prompt token and one seed.")
        group = self._sequences.start(request)
        self.scheduler.add(group)
        return list(group)

    @torch.no_grad()
    def step(self) -> list[Sequence]:
        """Run one prefill, or else one decode. Return the sequences that were seen to stop, which are now paused."""
        return [sequence for sequence in self._run_next_batch() if sequence.status == "paused"]

    def extend(self, sequence: Sequence, ids: list[int], images: Placed = ()) -> None:
        """Append observation tokens, such as a tool's reply, to a paused sequence, and let it continue."""
        require(sequence.status == "paused", f"Only a paused sequence can be extended; this one is {sequence.status}.")
        room = f"`max_new_tokens` leaves room for {sequence.room}"
        require(len(ids) < sequence.room, f"A reply of {len(ids)} tokens and one more to sample do not fit: {room}.")
        self._sequences.append_reply(sequence, ids, images)

    def release(self, sequence: Sequence) -> None:
        """End a paused sequence, and free its part of the KV cache."""
        require(sequence.status == "paused", f"Only a paused sequence can be released; this one is {sequence.status}.")
        sequence.status = "released"

    def finish(self, requests: Iterable[Request] = ()) -> None:
        """Add the requests, then sample every sequence to the end of its turn and release it."""
        for request in requests:
            self.add(request)
        while self.ready:
            for sequence in self.step():
                self.release(sequence)

    def _run_next_batch(self) -> list[Sequence]:
        """Run the most urgent work: replies, then new prompts, then decoding. Return the sequences that grew."""
        batch = self.scheduler.uncached()
        if batch:
            self._prefill_uncached(batch)
            return batch
        groups = self.scheduler.admit()
        if groups:
            return self._prefill_prompts(groups)
        require(self.ready, "The engine has nothing to run: add a request, or extend or release a paused sequence.")
        return self._decode()

    def _prefill_prompts(self, groups: list[list[Sequence]]) -> list[Sequence]:
        """Run each group's prompt through the model once, and draw the first token of each of its sequences."""
        leaders = [group[0] for group in groups]
        placeholders = [[[0]] for _ in leaders]  # With a completion of one token, only the prompt is packed.
        images = [leader.images for leader in leaders]
        prompts = Experience.from_ids([leader.prompt for leader in leaders], placeholders, images)
        packing = Packing(prompts, self.device).encode_images(self._sequences.encoder_of(leaders))
        layout = Prefill(self.cache, leaders, packing)
        self._sequences.before_forward()
        with recording_experts(self._routed, leaders, [len(leader.prompt) for leader in leaders], self.device):
            hidden = run_trunk(self._model, packing.ids, packing.positions, layout, packing.splice)
        logits = self._logits(hidden[0, packing.predictors])
        self.layers = layout.layers

        batch = []
        group_indices = []
        for index, group in enumerate(groups):
            batch += group
            group_indices += [index] * len(group)
            _share_prompt_experts(group)
        _note_shifts(batch, packing.splice)
        logit_rows = torch.tensor(group_indices, device=self.device)
        for start in range(0, len(batch), MAX_ROWS):
            chunk = slice(start, start + MAX_ROWS)
            self._sequences.draw_next(batch[chunk], logits[logit_rows[chunk]], self._draw)
        return batch

    def _prefill_uncached(self, batch: list[Sequence]) -> None:
        """Run the tokens that are not in the KV cache yet through the model, and draw each sequence's next token."""
        uncached_ids = []
        for sequence in batch:
            uncached_ids += sequence.ids[sequence.cached :]
        ids = torch.tensor([uncached_ids], device=self.device)
        layout = Extend(self.cache, self.states, batch, self._sequences.encoder_of(batch), self.device)
        self._sequences.before_forward()
        with recording_experts(self._routed, batch, layout.lengths, self.device):
            hidden = run_trunk(self._model, ids, layout.positions, layout, layout.splice)[0]
        _note_shifts(batch, layout.splice)
        last_tokens = [end - 1 for end in accumulate(layout.lengths)]
        self._sequences.draw_next(batch, self._logits(hidden[last_tokens]), self._draw)

    def _decode(self) -> list[Sequence]:
        """Launch the next decode steps, and read those that were launched before. Return the sequences that grew."""
        batch = self.scheduler.decodable()
        steps = min([self._steps_per_read, *(sequence.room for sequence in batch)])
        batch = self.scheduler.make_room(batch, steps)

        earlier = self._unread
        earlier_rows = _wanted_rows(earlier)
        self._unread = None
        if batch:  # It is empty if all have drawn their last token, or were preempted for a longer sequence.
            self._unread = self._launch(batch, steps, self._last_tokens(batch, earlier, earlier_rows))
        if self._steps_per_read == 1:
            earlier = self._unread
            earlier_rows = _wanted_rows(earlier)
            self._unread = None
        if earlier is None:
            return []
        return self._read(earlier, earlier_rows)

    def _last_tokens(self, batch: list[Sequence], earlier: _Launch | None, rows: dict[Sequence, int]) -> Tensor:
        """Return each sequence's last token, (R,). Those that the host has not read yet come from `earlier`."""
        tokens = send(np.array([sequence.ids[-1] for sequence in batch], np.int64), self.device)
        if earlier is None:
            return tokens
        places = send(np.array([rows.get(sequence, -1) for sequence in batch], np.int64), self.device)
        return torch.where(places >= 0, earlier.last_tokens[places], tokens)

    def _launch(self, batch: list[Sequence], steps: int, tokens: Tensor) -> _Launch:
        """Have the device draw `steps` tokens for each sequence, and do not wait for them."""
        shape, forward = self._plan_decode(DecodeShape.of(batch))
        layout = Decode(self.cache, self.states, batch, shape, self._kernel, self.device)
        drawn_tokens = []
        drawn_logprobs = []
        chosen_experts = []
        for uniforms in self._sequences.next_uniforms(batch, steps, self.device):
            self._sequences.before_forward()
            tokens, logprobs = self._draw(self._logits(forward(tokens, layout)), uniforms, self._sequences.sampling)
            drawn_tokens.append(tokens)
            drawn_logprobs.append(logprobs)
            if self._step_experts is not None:
                chosen_experts.append(self._step_experts[: len(batch)].clone())
            layout.advance(len(batch))
        for sequence in batch:
            sequence.unread += steps
            sequence.cached += steps
        results = [torch.stack(by_step, 1) for by_step in (drawn_tokens, drawn_logprobs, chosen_experts) if by_step]
        return _Launch(batch, tokens, start_fetching(results))

    def _read(self, launch: _Launch, wanted_rows: dict[Sequence, int]) -> list[Sequence]:
        """Append the tokens of a launch to the sequences that still want them, and return those sequences."""
        batch = list(wanted_rows)
        rows = list(wanted_rows.values())
        tokens, logprobs, *experts = (drawn.numpy()[rows] for drawn in launch.fetch())
        for row, sequence in enumerate(batch):
            sequence.unread -= tokens.shape[1]
            if experts:
                sequence.record_experts(len(sequence.prompt) + len(sequence.ids) - 1, experts[0][row])
        self._sequences.append(batch, tokens, logprobs)
        return batch

    @cached_property
    def _kernel(self) -> Kernel | None:
        """The attention kernel for decode steps. It can only be chosen once a prefill has filled the cache."""
        return kernel_for(self.cache, triton=self.triton)

    def _plan_decode(self, needed: DecodeShape) -> tuple[DecodeShape, Callable[[Tensor, Decode], Tensor]]:
        """Return the padded shape of a decode step, and the function that runs the step.

        Each new shape costs a new CUDA graph, so the sizes are powers of two that never shrink.
        """
        rows = self.graphed_step.padded(needed.rows)
        if not rows:
            return needed, self._eager_step

        if needed.own_pages > self._max_own_pages:  # An agent's context may outgrow `max_new_tokens`.
            self._max_own_pages = _next_power_of_two(needed.own_pages)
        max_pages = self._max_own_pages
        # A kernel reads no page that a row does not have, so with one, room for whole completions costs nothing.
        min_pages = max_pages if self._kernel else self.cache.pages_for(_MIN_GRAPH_TOKENS)
        needed = needed._replace(own_pages=max(needed.own_pages, min_pages))
        if self._kernel and self.scheduler.fills_gradually:  # Nor does room for the groups that are still to come.
            needed = needed._replace(groups=MAX_ROWS, group_size=max(needed.group_size, _MIN_GRAPH_GROUP_SIZE))
        sizes = [max(old, _next_power_of_two(new)) for old, new in zip(self._graph_shape, needed, strict=True)]
        largest = DecodeShape._make(sizes)
        self._graph_shape = largest
        shape = largest._replace(
            rows=rows, groups=min(rows, largest.groups), own_pages=min(largest.own_pages, max_pages)
        )
        return shape, self.graphed_step

    def _logits(self, hidden: Tensor) -> Tensor:
        """Return fp32 logits, with any scale or soft cap that the model applies after its head."""
        return self._logit_rule.apply_(self._head(hidden.to(self._head.weight.dtype)).float())


def _wanted_rows(launch: _Launch | None) -> dict[Sequence, int]:
    """Return the row of each sequence in the latest launch, unless the sequence has since stopped or been preempted."""
    if launch is None:
        return {}
    return {sequence: row for row, sequence in enumerate(launch.batch) if sequence.unread}


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _note_shifts(batch: list[Sequence], splice: Splice | None) -> None:
    """Store in each sequence how far its images shift the positions of later tokens."""
    for sequence in batch:
        sequence.shift = splice.shift(sequence.images) if splice else 0


def _share_prompt_experts(group: list[Sequence]) -> None:
    """Give every sequence of a group the experts that were recorded when its first one's prompt was read."""
    experts = group[0].experts_from(0)
    if experts is not None:
        for sequence in group[1:]:
            sequence.record_experts(0, experts)


def _decode_forward(
    model: nn.Module, routed: RoutedModel | None, experts: Tensor | None, tokens: Tensor, layout: Decode
) -> Tensor:
    """Run one decode step, from tokens (R,) to hidden states (R, H). Write any choices of routers into `experts`."""
    hidden = run_trunk(model, tokens[:, None], layout.begin(), layout)[:, 0]
    if routed is not None and experts is not None:
        experts[: len(tokens)] = routed.take_chosen()
    return hidden
