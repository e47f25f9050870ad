"""The grouped engine: a prompt is read once for its group, and waiting groups take the place of finished ones."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.experience import Experience
from lit_rlhf.generation.cache import Decode, Prefill, Seat, Shape, Store
from lit_rlhf.generation.drafts import Draft, Drafts
from lit_rlhf.generation.drawing import draw_fused
from lit_rlhf.generation.replay import Recorder, Replayed
from lit_rlhf.models.attention import run_trunk
from lit_rlhf.models.head import LogitRule
from lit_rlhf.models.packing import Packing

MAX_ROWS = 512  # bounds the (rows, vocabulary) logits of one step
_PREFILL_TOKENS = 4096
_GPU_STEPS_BETWEEN_LOOKS = 8  # reading the tokens makes the host wait for the GPU
_NARROWEST_RECORDING = 64  # own tokens


class Engine:
    def __init__(
        self,
        model: Any,
        drafts: Drafts,
        *,
        cache_tokens: int,
        steps_between_looks: int | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self._model, self._drafts, self._recorder = model, drafts, recorder
        self._step = partial(_step, model)
        self._replayed, self._recorded_width = recorder and Replayed(self._step, recorder), _NARROWEST_RECORDING
        self._device = next(model.parameters()).device
        self._stride = steps_between_looks or (_GPU_STEPS_BETWEEN_LOOKS if self._device.type == "cuda" else 1)

        groups = sorted(drafts.groups, key=lambda group: -len(group[0].prompt))  # like lengths run together
        longest, size, new = len(groups[0][0].prompt), max(map(len, groups)), drafts.sampling.max_new_tokens
        total = sum(map(len, groups))
        fits = len(groups) * longest + total * new <= cache_tokens
        # Stragglers keep their prompts, so there is room for twice the prompts that full groups would need.
        rows = min(total if fits else max(1, int(cache_tokens / (new + 2 * longest / size))), total, MAX_ROWS)
        self._waiting = deque(group[start : start + rows] for group in groups for start in range(0, len(group), rows))
        self._prompts = Store(min(len(self._waiting), max(1, 2 * rows // size)), longest)
        self._own, self._group_size = Store(rows, new), min(size, rows)
        self._groups: list[list[Draft]] = []  # by slot of `_prompts`
        self._running: list[Draft] = []  # by slot of `_own`

    def run(self) -> None:
        while self._waiting or self._running:
            admitted = self._admit()
            if admitted:
                self._prefill(admitted)
            else:
                self._decode()
            self._running = [self._running[slot] for slot in self._own.keep([d.room > 0 for d in self._running])]
            alive = [any(draft.room for draft in group) for group in self._groups]
            self._groups = [self._groups[slot] for slot in self._prompts.keep(alive)]

    def _admit(self) -> list[list[Draft]]:
        admitted: list[list[Draft]] = []
        rows, tokens = len(self._running), 0
        while self._waiting and tokens < _PREFILL_TOKENS and len(self._groups) + len(admitted) < self._prompts.slots:
            rows += len(self._waiting[0])
            if rows > self._own.slots:
                break
            admitted.append(self._waiting.popleft())
            tokens += len(admitted[-1][0].prompt)
        return admitted

    def _prefill(self, groups: list[list[Draft]]) -> None:
        prompts = [group[0].prompt for group in groups]
        packing = Packing(Experience.from_ids(prompts, [[[0]]] * len(prompts)), self._device)  # the prompts alone
        layout = Prefill(packing, self._prompts, first_slot=len(self._groups), width=max(map(len, prompts)))
        self._drafts.before_forward()
        logits = self._logits(run_trunk(self._model, packing.ids, packing.positions, layout)[0, packing.predictors])
        drafts = [draft for group in groups for draft in group]
        self._drafts.draw_next(drafts, logits[[index for index, group in enumerate(groups) for _ in group]])
        self._groups += groups
        self._running += drafts

    def _decode(self) -> None:
        running = self._running
        slots = {draft: slot for slot, group in enumerate(self._groups) for draft in group}
        seats = [Seat(slots[draft], len(draft.prompt), len(draft.ids) - 1) for draft in running]
        steps = min(self._stride, *(draft.room for draft in running))
        shape, step = self._plan(seats, steps)
        self._own.reserve_like(self._prompts, shape.own_width)  # so that no recording holds an allocation
        layout = Decode(self._prompts, self._own, seats, shape, self._device)
        tokens = torch.tensor([draft.ids[-1] for draft in running], device=self._device)
        drawn = []
        for uniforms in self._drafts.next_uniforms(running, steps, self._device):
            self._drafts.before_forward()
            tokens, logprobs = draw_fused(self._logits(step(tokens, layout)), uniforms, self._drafts.sampling)
            drawn.append((tokens, logprobs))
            layout.advance()
        self._drafts.extend(running, *(torch.stack(steps, 1) for steps in zip(*drawn, strict=True)))

    def _plan(self, seats: list[Seat], steps: int) -> tuple[Shape, Callable[[Tensor, Decode], Tensor]]:
        groups, prompt_lengths, places = zip(*seats, strict=True)
        width = max(places) + steps
        # A new shape costs a recording, so the rows only fall and the width only doubles.
        rows = self._recorder and self._recorder.padded(self._own.slots if self._waiting else len(seats))
        if not (rows and self._replayed):
            size = max(Counter(groups).values())
            return Shape(len(seats), len(self._groups), size, max(prompt_lengths), width), self._step
        while self._recorded_width < width:
            self._recorded_width *= 2
        rows, width = min(rows, self._own.slots), min(self._recorded_width, self._own.max_tokens)
        shape = Shape(rows, min(rows, self._prompts.slots), self._group_size, self._prompts.max_tokens, width)
        return shape, self._replayed

    def _logits(self, hidden: Tensor) -> Tensor:
        return LogitRule.of(self._model.config).apply_(self._model.get_output_embeddings()(hidden).float())


def _step(model: Any, tokens: Tensor, layout: Decode) -> Tensor:
    return run_trunk(model, tokens[:, None], layout.begin(), layout)[:, 0]
