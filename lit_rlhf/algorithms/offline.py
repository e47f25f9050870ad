"""The bases of the algorithms that learn from fixed examples: SFT, reward modelling, DPO and KTO."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.options import TextOptions
from lit_rlhf.algorithms.preferences import pair_metrics, reduce_examples, split_pairs
from lit_rlhf.algorithms.regularization import require_routers, router_loss, track_routing
from lit_rlhf.callbacks.progress import RunProgress
from lit_rlhf.callbacks.runtime import Runtime
from lit_rlhf.core.errors import require, require_number
from lit_rlhf.core.options import options_of, with_options
from lit_rlhf.data.base import Example
from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.datamodules.examples import ExampleDataModule
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import finish_prefetch
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.metrics import Values
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.reading.examples import ExampleReader
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.types import Message, Sampling, changed_sampling

_HELD_OUT_STAGES = ("sanity_check", "validate", "test")


class OfflineModule(PolicyModule):
    """A subclass writes `make_examples` and `training_step`. Validation and test run `training_step` too."""

    logs_each_step = True
    _held_out_source = ""  # the label of the source that the current held-out batch comes from

    def default_callbacks(self) -> list[type[Callback]]:
        return [Runtime, RunProgress]

    def attach(self) -> None:
        require(
            isinstance(getattr(self.trainer, "datamodule", None), ExampleDataModule),
            f"{type(self).__name__} learns from examples: pass `datamodule=ExampleDataModule(examples, ...)`.",
        )
        super().attach()

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        """Return the tokenised examples of a data source. `settings` are the data module's options for reading it."""
        raise NotImplementedError

    def read_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        """Return what `make_examples` does, after checking that the policy's vocabulary has every token."""
        examples = self.make_examples(data, stage, settings)
        highest_id = 0
        for example in examples:
            for sequences in (example.prompts, *example.completions):
                for ids in sequences:
                    highest_id = max(highest_id, max(ids))
        self.networks.require_known(highest_id)
        return examples

    def reader(self, settings: Mapping[str, Any]) -> ExampleReader:
        """Return a reader whose examples fit every network's context."""
        max_tokens = lowest_limit(settings["max_tokens"], self.networks.context_length)
        options = {**settings, "max_tokens": max_tokens, "processor": self.networks.processor}
        return ExampleReader(self.tokenizer, report=rank_zero_info, **options)

    def loss_weights(self, step: Experience) -> Tensor:
        """Return each token's (T,) share of one optimizer step's loss. By default, all examples have equal shares."""
        return F.loss_weights(step.mask, step.lengths, "sequence")

    def reduce_examples(self, batch: Batch, losses: Tensor, metrics: Mapping[str, Tensor]) -> Tensor:
        """Reduce one loss per example to the scalar that `training_step` returns, and log it with the `metrics`."""
        return reduce_examples(self, batch, losses, metrics)

    def preference_loss(self, batch: Batch, rewards: Tensor) -> Tensor:
        """Return the Bradley-Terry loss of (N,) rewards: minus the log-probability that each chosen reply wins."""
        chosen, rejected = split_pairs(batch, rewards)
        return self.reduce_examples(batch, F.sigmoid_loss(chosen - rejected), pair_metrics(batch, rewards))

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """Log the mean of these values over the optimizer step, or over a whole validation or test."""
        trainer = self.attached_trainer
        if trainer is None or trainer.state.stage not in _HELD_OUT_STAGES:
            super().track(name, values, mask)
            return
        stage = "test" if trainer.testing else "val"
        super().track(f"{stage}/{name}", values, mask)
        if self._held_out_source:
            super().track(f"{stage}/{self._held_out_source}/{name}", values, mask)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx)

    def _evaluate(self, batch: Batch, batch_idx: int) -> None:
        self._held_out_source = batch.source
        for micro_batch in batch.micro_batches():
            with self.saving_memory(micro_batch):
                self.training_step(micro_batch, batch_idx)


@with_options
class TextModule(OfflineModule):
    """An offline algorithm whose policy is a language model, and so can generate."""

    def __init__(self, policy: str | nn.Module, **given: Unpack[TextOptions]) -> None:
        options = TextOptions(**given)
        super().__init__(policy, **options_of(PolicyModule, options))
        require_number("router_aux_loss_coef", options["router_aux_loss_coef"])
        self.router_aux_loss_coef = options["router_aux_loss_coef"]

    def build_networks(self) -> None:
        super().build_networks()
        require_routers(self.policy, self.router_aux_loss_coef)

    def _policy_pass(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the policy's (T,) log-probs, and this micro-batch's share of any router loss."""
        output = self.policy.routed(batch)
        track_routing(self, batch, output)
        auxiliary_loss = (batch.weights * router_loss(output, self.router_aux_loss_coef)).sum()
        return output.logprobs, auxiliary_loss

    def generate(self, prompts: Sequence[object], *, sampling: Sampling | None = None, seed: int = 0) -> list[str]:
        """Return one completion for each prompt. Prompts are formatted as the training examples were.

        Args:
            prompts: Strings, lists of messages, or rows.
            sampling: How to draw. By default, `Sampling()`.
            seed: Another seed gives other samples.
        """
        self.build()
        collector = Collector(
            self.networks,
            None,
            sampling=changed_sampling("sampling", Sampling(), sampling),
            group_size=1,
            heartbeat=self.heartbeat,
            context=self.autocast,
            defaults=self._defaults,
        )
        room = self.networks.prompt_room(collector.sampling.token_limit)
        data = PromptDataModule(**self.prompt_format)
        rendered = data.render(prompts, self.tokenizer, room=room, processor=self.networks.processor)
        if not rendered:
            return []
        with self.heartbeat.no_sync():  # Users call this on one rank.
            if not self._is_running:
                self.to(self.device)  # The networks may have loaded after the module was moved.
            self.verify_fast_paths()
            finish_prefetch(self.attached_trainer)
            collector.backends.verify_fast_paths(Ranks(device=self.device))
            sampled = collector.roll_out(rendered, key=(self.seed, "generate", seed), scored=False)
        return [sample.text for (sample,) in sampled.groups]


def lowest_limit(*limits: int | None) -> int | None:
    """Return the lowest of the limits that are set, or None if none is."""
    return min(filter(None, limits), default=None)


def split_key(prompt: str | list[Message]) -> str:
    """Return the user's first message, so that all branches of a dialogue fall on one side of a validation split."""
    if isinstance(prompt, str):
        return prompt
    for message in prompt:
        if message["role"] == "user":
            return str(message["content"])
    return ""
