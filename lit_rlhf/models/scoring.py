"""A stock sequence classifier in the policy's place, to train a reward model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Experience
from lit_rlhf.functional import last_tokens
from lit_rlhf.models.checks import mismatch, probe_batch
from lit_rlhf.models.network import Network, packed_hidden
from lit_rlhf.models.networks import PROBE_VOCABULARY, Networks
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import pad, with_pad_id

_NEVER_READ = 0  # closes every completion, because a pass reads all its tokens but the last


class ScoringNetwork(Network):
    """Maps each text of a batch to its logits (N, labels) in fp32. The model may be a decoder or an encoder."""

    must_be_causal = False

    @property
    def pad_id(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "pad_token_id", None)

    @property
    def is_decoder(self) -> bool:
        """transformers' decoders have a head named `score`, on the last token that is not padding."""
        return hasattr(self.model, "score")

    def arrange(
        self, texts: Sequence[Mapping[str, list[int]]]
    ) -> tuple[list[list[int]], list[list[list[int]]], dict[str, list[int]]]:
        """Tokenised texts as prompts, completions and per-token fields. A prefix that they share is their prompt."""
        rows = [list(text["input_ids"]) for text in texts]
        types = [kind for text in texts for kind in text.get("token_type_ids", ())]
        if self.is_decoder and not types:
            for row in rows:
                while len(row) > 1 and row[-1] == self.pad_id:
                    row.pop()
            columns = enumerate(zip(*rows, strict=False))
            shared = next((index for index, tokens in columns if len(set(tokens)) > 1), min(map(len, rows)))
            if shared:
                return [rows[0][:shared]], [[[*row[shared:], _NEVER_READ] for row in rows]], {}
        # After a prompt of one token, position t of a completion is the one at which the model reads token t.
        fields = {"token_types": types} if types else {}
        return [row[:1] for row in rows], [[[*row[1:], _NEVER_READ]] for row in rows], fields

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        return self(batch, packing).flatten()

    def forward(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        model, types = self.noiseless_model(), vars(batch).get("token_types")
        if types is None and (packing := packing or self.pack(batch)):
            return model.score(packed_hidden(model, packing)[last_tokens(batch.lengths)]).float()
        ids, attention_mask, read, _ = pad(batch, batch.ids.device)
        inputs = {"attention_mask": attention_mask}
        if types is not None:
            inputs["token_type_ids"] = torch.zeros_like(ids).masked_scatter(read, types)
        ends = ids.gather(1, attention_mask.sum(1, keepdim=True) - 1)
        model, pad_id = with_pad_id(model, ends.flatten().tolist())
        return model(input_ids=ids.where(attention_mask.bool(), pad_id), **inputs).logits.float()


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

    def verify_fast_paths(self, ranks: Ranks, *, expects_images: bool = False) -> None:
        self.fast_path = self.fast_path and self.policy.is_decoder
        super().verify_fast_paths(ranks)
        batch = self.probe_batch()
        with torch.no_grad():
            together = self.policy(batch.to(ranks.device))
            alone = [self.policy(batch.select(torch.tensor([row])).to(ranks.device)) for row in range(len(batch))]
        require(
            not mismatch(together, torch.cat(alone), self.policy, spread=float(together.abs().max())),
            f"{type(self.policy.model).__name__} scores a text differently once it is padded; use another `policy`.",
        )
