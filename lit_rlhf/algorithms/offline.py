"""What the stages that learn from fixed examples share."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy

from lit_rlhf import functional as F
from lit_rlhf.algorithms.preferences import pair_metrics, reduce_examples, sides
from lit_rlhf.algorithms.regularization import require_routers, router_loss, track_routing
from lit_rlhf.core.errors import require
from lit_rlhf.data.offline import Example, ExampleDataModule
from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import finish_prefetch
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.metrics import Values
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.reading.examples import ExampleReader
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.types import Message, Sampling, changed_sampling


class OfflineModule(PolicyModule):
    """A stage subclasses this with `make_examples` and `training_step`, which validation runs too."""

    logs_each_step = True
    _source = ""  # of the held-out batch at hand

    def attach(self) -> None:
        require(
            isinstance(getattr(self.trainer, "datamodule", None), ExampleDataModule),
            f"{type(self).__name__} learns from examples: pass `datamodule=ExampleDataModule(examples, ...)`.",
        )
        super().attach()

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        """From a source of data and the data module's settings for reading it."""
        raise NotImplementedError

    def read_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        examples = self.make_examples(data, stage, settings)
        sequences = (ids for each in examples for group in (each.prompts, *each.completions) for ids in group)
        self.networks.require_known(max(map(max, sequences), default=0))
        return examples

    def reader(self, settings: Mapping[str, Any]) -> ExampleReader:
        """One whose examples fit every network's context."""
        limit = min(filter(None, (settings["max_tokens"], self.networks.context_length)), default=None)
        options = {**settings, "max_tokens": limit, "processor": self.networks.processor}
        return ExampleReader(self.tokenizer, report=rank_zero_info, **options)

    def prepare_step(self, step: Experience) -> Experience:
        """Add what takes the whole optimizer step to compute. Every rank gets all of it, on the host."""
        return step

    def loss_weights(self, step: Experience) -> Tensor:
        """(T,): each token's share of one optimizer step's loss. Here every example has the same share."""
        return F.loss_weights(step.mask, step.lengths, "sequence")

    def reduce_examples(self, batch: Batch, losses: Tensor, metrics: Mapping[str, Tensor]) -> Tensor:
        """From one loss per example to the scalar that `training_step` returns. Logs it, and the `metrics` too."""
        return reduce_examples(self, batch, losses, metrics)

    def preference_loss(self, batch: Batch, rewards: Tensor) -> Tensor:
        """The Bradley-Terry loss of (N,) rewards: minus the log-probability that each chosen reply wins."""
        chosen, rejected = sides(batch, rewards)
        return self.reduce_examples(batch, F.sigmoid_loss(chosen - rejected), pair_metrics(batch, rewards))

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """Log the mean of these values over the optimizer step, or over a whole validation or test."""
        held_out = self.attached_trainer is not None and self.trainer.state.stage in (
            "sanity_check",
            "validate",
            "test",
        )
        stage = "test" if held_out and self.trainer.testing else "val"
        super().track(f"{stage}/{name}" if held_out else name, values, mask)
        if held_out and self._source:
            super().track(f"{stage}/{self._source}/{name}", values, mask)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx)

    def _evaluate(self, batch: Batch, batch_idx: int) -> None:
        self._source = batch.source
        for micro_batch in batch.micro_batches():
            self.training_step(micro_batch, batch_idx)


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """(N, classes) and (N,), to each example's."""
    options: dict[str, Any] = {"average": "micro", "multidim_average": "samplewise", "validate_args": False}
    return multiclass_accuracy(logits.detach()[..., None], labels[:, None], logits.shape[1], **options)


def split_key(prompt: str | list[Message]) -> str:
    """The user's first message, which every branch of a dialogue shares."""
    return prompt if isinstance(prompt, str) else next((str(t["content"]) for t in prompt if t["role"] == "user"), "")


class TextModule(OfflineModule):
    router_aux_loss_coef = 0.0

    def build_networks(self) -> None:
        super().build_networks()
        require_routers(self.policy, self.router_aux_loss_coef)

    def _policy_pass(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The (T,) log-probs, and this micro-batch's share of any router loss."""
        output = self.policy.routed(batch)
        track_routing(self, batch, output)
        return output.logprobs, (batch.weights * router_loss(output, self.router_aux_loss_coef)).sum()

    def generate(self, prompts: Sequence[object], *, sampling: Sampling | None = None, seed: int = 0) -> list[str]:
        """One completion for each prompt, formatted as the training examples were.

        Args:
            prompts: Strings, lists of messages, or rows.
            sampling: How to draw. By default, `Sampling()`.
            seed: Another one gives other samples.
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
        with self.heartbeat.no_sync():  # users call this on one rank
            if not self._is_running:
                self.to(self.device)  # the networks may have loaded after the module was moved
            self.verify_fast_paths()
            finish_prefetch(self.attached_trainer)
            collector.verify_fast_paths(Ranks(device=self.device))
            groups = collector.roll_out(rendered, key=(self.seed, "generate", seed), scored=False)
        return [group[0].text for group in groups]
