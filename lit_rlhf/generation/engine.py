"""The engine: continuous batching over a paged KV cache, in which a group's sequences share their prompt."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.experience import Experience
from lit_rlhf.generation.cache import States
from lit_rlhf.generation.graphs import Recorder, Replayed
from lit_rlhf.generation.layouts import Decode, DecodeShape, Extend, Kernel, Prefill, kernel_for
from lit_rlhf.generation.scheduler import MAX_ROWS, Scheduler
from lit_rlhf.generation.sequence import Sequence, Sequences, draw, draw_fused
from lit_rlhf.models.attention import LayerSettings, run_trunk
from lit_rlhf.models.head import LogitRule
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.splicing import Splice
from lit_rlhf.types import Request

_GPU_STEPS_PER_READ = 8  # reading the tokens makes the host wait for the GPU
_MIN_RECORDED_TOKENS = 64  # of a completion


class Engine:
    """`add` requests, `step` while the engine is `ready`, and `extend` or `release` each sequence that stops."""

    def __init__(
        self,
        model: PreTrainedModel,
        sequences: Sequences,
        *,
        cache_tokens: int,
        steps_per_read: int | None = None,
        recorder: Recorder | None = None,
        triton: bool = False,
        max_rows: int = MAX_ROWS,
    ) -> None:
        self._model, self._sequences, self._max_new_tokens = model, sequences, sequences.sampling.token_limit
        self._head, self._rule = model.get_output_embeddings(), LogitRule.of(model.config)
        self.device, self.triton = next(model.parameters()).device, triton
        self._draw = partial(draw_fused, triton=triton)
        self._steps_per_read = steps_per_read or (1 if self.device.type == "cpu" else _GPU_STEPS_PER_READ)
        self._forward, self._recorded_shape = partial(_decode_forward, model), DecodeShape(0, 0, 0, 0, 0)
        self.replayed = Replayed(self._forward, recorder)
        self.scheduler = Scheduler(cache_tokens, self._max_new_tokens, max_rows)
        self.states = States()
        self.cache, self.vocabulary = self.scheduler.cache, model.config.get_text_config().vocab_size
        self.layers: list[tuple[int, LayerSettings]] = []  # each one's query heads too, as the last prefill found them

    @property
    def ready(self) -> bool:
        """Whether `step` has work. Queued requests may also be waiting for the pages of paused sequences."""
        return self.scheduler.ready

    def add(self, request: Request) -> list[Sequence]:
        """Queues one sequence per seed."""
        require(request.prompt_ids and request.seeds, "A request needs at least one prompt token and one seed.")
        self.scheduler.add(group := self._sequences.start(request))
        return list(group)

    @torch.no_grad()
    def step(self) -> list[Sequence]:
        """One prefill, or else one decode. Returns the sequences that stopped in it, which are now paused."""
        if batch := self.scheduler.unread():
            self._prefill_unread(batch)
        elif groups := self.scheduler.admit():
            batch = self._prefill(groups)
        else:
            require(self.ready, "The engine has nothing to run: add a request, or extend or release a paused sequence.")
            batch = self._decode(self.scheduler.decodable())
        return [sequence for sequence in batch if sequence.status == "paused"]

    def extend(self, sequence: Sequence, ids: list[int], images: Placed = ()) -> None:
        """Appends tokens that the policy did not choose, such as a tool's reply, and lets the sequence sample on."""
        require(sequence.status == "paused", f"Only a paused sequence can be extended; this one is {sequence.status}.")
        left = f"`max_new_tokens` leaves room for {sequence.room}"
        require(len(ids) < sequence.room, f"A reply of {len(ids)} tokens and one more to sample do not fit: {left}.")
        self._sequences.append_reply(sequence, ids, images)

    def release(self, sequence: Sequence) -> None:
        """Ends a paused sequence, and frees its part of the KV cache."""
        require(sequence.status == "paused", f"Only a paused sequence can be released; this one is {sequence.status}.")
        sequence.status = "released"

    def finish(self, requests: Iterable[Request] = ()) -> None:
        """Samples one turn for each of these, and for all that is under way."""
        for request in requests:
            self.add(request)
        while self.ready:
            for sequence in self.step():
                self.release(sequence)

    def _prefill(self, groups: list[list[Sequence]]) -> list[Sequence]:
        firsts = [group[0] for group in groups]
        prompts = Experience.from_ids([s.prompt for s in firsts], [[[0]]] * len(firsts), [s.images for s in firsts])
        packing = Packing(prompts, self.device).encode_images(self._sequences.encoder_of(firsts))
        layout = Prefill(self.cache, firsts, packing)
        self._sequences.before_forward()
        hidden = run_trunk(self._model, packing.ids, packing.positions, layout, packing.splice)
        logits = self._logits(hidden[0, packing.predictors])
        batch, self.layers = [sequence for group in groups for sequence in group], layout.layers
        _note_shifts(batch, packing.splice)
        rows = torch.tensor([index for index, group in enumerate(groups) for _ in group], device=self.device)
        first_draw = self._draw if self.triton else draw  # the CPU kernel's rounding would change a seed's samples
        for start in range(0, len(batch), MAX_ROWS):
            part = slice(start, start + MAX_ROWS)
            self._sequences.draw_next(batch[part], logits[rows[part]], first_draw)
        return batch

    def _prefill_unread(self, batch: list[Sequence]) -> None:
        ids = torch.tensor([[token for s in batch for token in s.ids[s.cached :]]], device=self.device)
        layout = Extend(self.cache, self.states, batch, self._sequences.encoder_of(batch), self.device)
        self._sequences.before_forward()
        hidden = run_trunk(self._model, ids, layout.positions, layout, layout.splice)[0]
        _note_shifts(batch, layout.splice)
        last = hidden[[end - 1 for end in accumulate(layout.lengths)]]
        self._sequences.draw_next(batch, self._logits(last), self._draw)

    def _decode(self, batch: list[Sequence]) -> list[Sequence]:
        steps = min([self._steps_per_read, *(sequence.room for sequence in batch)])
        if not (batch := self.scheduler.make_room(batch, steps)):  # a longer sequence, which is next, needs the pages
            return batch
        shape, forward = self._plan_decode(DecodeShape.of(batch))
        layout = Decode(self.cache, self.states, batch, shape, self._kernel, self.device)
        tokens = torch.tensor([sequence.ids[-1] for sequence in batch], device=self.device)
        drawn = []
        for uniforms in self._sequences.next_uniforms(batch, steps, self.device):
            self._sequences.before_forward()
            tokens, logprobs = self._draw(self._logits(forward(tokens, layout)), uniforms, self._sequences.sampling)
            drawn.append((tokens, logprobs))
            layout.advance(len(batch))
        self._sequences.append(batch, *(torch.stack(steps, 1) for steps in zip(*drawn, strict=True)))
        return batch

    @cached_property
    def _kernel(self) -> Kernel | None:
        return kernel_for(self.cache, triton=self.triton)

    def _plan_decode(self, needed: DecodeShape) -> tuple[DecodeShape, Callable[[Tensor, Decode], Tensor]]:
        """A new shape costs a recording, so its sizes only double. A kernel reads no page that a row does not have."""
        if not (rows := self.replayed.padded(needed.rows)):
            return needed, self._forward
        most = self.cache.pages_for(self._max_new_tokens)
        least = most if self._kernel else self.cache.pages_for(_MIN_RECORDED_TOKENS)
        needed = needed._replace(own_pages=max(needed.own_pages, least))
        sizes = (max(old, 1 << (new - 1).bit_length()) for old, new in zip(self._recorded_shape, needed, strict=True))
        shape = self._recorded_shape = DecodeShape._make(sizes)
        return shape._replace(
            rows=rows, groups=min(rows, shape.groups), own_pages=min(shape.own_pages, most)
        ), self.replayed

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._rule.apply_(self._head(hidden.to(self._head.weight.dtype)).float())


def _note_shifts(batch: list[Sequence], splice: Splice | None) -> None:
    for sequence in batch:
        sequence.shift = splice.shift(sequence.images) if splice else 0


def _decode_forward(model: nn.Module, tokens: Tensor, layout: Decode) -> Tensor:
    return run_trunk(model, tokens[:, None], layout.begin(), layout)[:, 0]
