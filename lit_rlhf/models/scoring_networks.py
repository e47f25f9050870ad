"""Loads a sequence classifier in the policy's place, to train a reward model."""

from dataclasses import replace

import torch
import transformers
from torch import nn

from lit_rlhf.errors import require
from lit_rlhf.experience import Experience
from lit_rlhf.models.networks import PROBE_VOCABULARY, Networks
from lit_rlhf.models.proof import mismatch, probe_batch
from lit_rlhf.models.scoring import ScoringNetwork
from lit_rlhf.strategies.ranks import Ranks

_HEADS = ("score", "classifier", "pre_classifier", "classification_head", "pooler")  # transformers' names for them


class ScoringNetworks(Networks):
    """`labels`, `bin_values` and `template` are the module's options of the same names."""

    labels: list[str] | None
    bin_values: list[float] | None
    template: str

    def make_room_for_a_head(self, classifier_template: str) -> None:
        """With `labels`, a `template` of "auto" means `classifier_template`, unless the model has its own."""
        self._classifier_template = classifier_template
        self.model_kwargs.setdefault("ignore_mismatched_sizes", True)  # a head of another size is replaced
        if self.lora:
            self.lora = replace(self.lora, modules_to_save=sorted({*_HEADS, *(self.lora.modules_to_save or ())}))

    def load_policy(self) -> None:
        names = [str(name) for name in self.labels or self.bin_values or ["reward"]]
        head = {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
        model = self._open("policy", self.source, kind=transformers.AutoModelForSequenceClassification, new_head=head)
        require(
            type(model).__name__.endswith("ForSequenceClassification") and model.config.num_labels == len(names),
            f"As a module, `policy` must be a transformers sequence classifier with {len(names)} output(s).",
        )
        own = getattr(model.config, "reward_template", None) or (self._classifier_template if self.labels else "auto")
        template = own if self.template == "auto" else self.template
        bins = self.bin_values and [float(value) for value in self.bin_values]
        model.config.update({**head, "problem_type": None, "reward_template": template, "bin_values": bins})
        self.policy = ScoringNetwork(model, gradient_checkpointing=self.gradient_checkpointing)

    def new_head(self) -> set[nn.Parameter]:
        """Return the parameters of the score head, unless the model came with a trained one."""
        model = self.policy.model
        was_classifier = any(name.endswith("ForSequenceClassification") for name in model.config.architectures or ())
        if not vars(model).get("lacked_head", not was_classifier):
            return set()
        return set(model.parameters()) - set(model.base_model.parameters())

    @property
    def expects_fast_paths(self) -> bool:
        return self.policy.is_decoder and super().expects_fast_paths

    def probe_batch(self) -> Experience:
        tokens = range(min(len(self.tokenizer), PROBE_VOCABULARY))
        return probe_batch([token for token in tokens if token != self.policy.pad_id])

    def choose_paths(self, ranks: Ranks, *, expects_images: bool = False) -> None:
        self.fast_path = self.fast_path and self.policy.is_decoder
        super().choose_paths(ranks)
        batch = self.probe_batch()
        with torch.no_grad():
            together = self.policy(batch.to(ranks.device))
            alone = [self.policy(batch.select(torch.tensor([row])).to(ranks.device)) for row in range(len(batch))]
        require(
            not mismatch(together, torch.cat(alone), self.policy, spread=float(together.abs().max())),
            f"{type(self.policy.model).__name__} scores a text differently once it is padded; use another `policy`.",
        )
