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

# A pass reads all of a completion's tokens but the last. So each text gets this token appended, and is read in full.
_UNREAD_TOKEN = 0
# The names that transformers gives to the modules of a classifier's head.
_HEAD_NAMES = ("score", "classifier", "pre_classifier", "classification_head", "pooler")


class ScoringNetwork(Network):
    """Maps each text of a batch to its logits (N, labels) in fp32. The model may be a decoder or an encoder."""

    must_be_causal = False

    def forward(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        model = self.noiseless_model()
        token_types = vars(batch).get("token_types")
        if token_types is None:
            packing = packing or self.pack(batch)
            if packing is not None:
                return model.score(packed_hidden(model, packing)[last_tokens(batch.lengths)]).float()

        rows = pad(batch, batch.ids.device)
        inputs = {"attention_mask": rows.attention_mask}
        if token_types is not None:
            inputs["token_type_ids"] = torch.zeros_like(rows.ids).masked_scatter(rows.predicts, token_types)
        last_ids = rows.ids.gather(1, rows.attention_mask.sum(1, keepdim=True) - 1)
        model, pad_id = with_pad_id(model, last_ids.flatten().tolist())
        return model(input_ids=rows.ids.where(rows.attention_mask.bool(), pad_id), **inputs).logits.float()

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        return self(batch, packing).flatten()

    @property
    def pad_id(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "pad_token_id", None)

    @property
    def is_decoder(self) -> bool:
        """Whether the model is a decoder. Those have a head named `score`, on the last token that is not padding."""
        return hasattr(self.model, "score")

    def arrange(
        self, texts: Sequence[Mapping[str, list[int]]]
    ) -> tuple[list[list[int]], list[list[list[int]]], dict[str, list[int]]]:
        """Return tokenised texts as the prompts, completions and per-token fields of a batch.

        For a decoder, a prefix that all the texts share becomes their one prompt, so it is computed once.
        """
        rows = [list(text["input_ids"]) for text in texts]
        token_types: list[int] = []
        for text in texts:
            token_types.extend(text.get("token_type_ids", ()))

        if self.is_decoder and not token_types:
            for row in rows:
                while len(row) > 1 and row[-1] == self.pad_id:
                    row.pop()
            shared = _shared_prefix_length(rows)
            if shared:
                completions = [[*row[shared:], _UNREAD_TOKEN] for row in rows]
                return [rows[0][:shared]], [completions], {}

        # Each text's first token is its prompt. Position t of the completion is then where the model reads token t.
        prompts = [row[:1] for row in rows]
        groups = [[[*row[1:], _UNREAD_TOKEN]] for row in rows]
        if not token_types:
            return prompts, groups, {}
        return prompts, groups, {"token_types": token_types}


def _shared_prefix_length(rows: list[list[int]]) -> int:
    for index, tokens in enumerate(zip(*rows, strict=False)):
        if len(set(tokens)) > 1:
            return index
    return min(map(len, rows))


class ScoringNetworks(Networks):
    """The networks of a run that trains a reward model, whose `policy` is a `ScoringNetwork`.

    The module sets `labels`, `bin_values` and `template` to its options of the same names.
    """

    labels: list[str] | None
    bin_values: list[float] | None
    template: str

    def make_room_for_a_head(self, classifier_template: str) -> None:
        """Change the settings so that the source's head can be replaced, and so that the new head trains under LoRA.

        With `labels`, a `template` of "auto" will mean `classifier_template`, unless the model has its own.
        """
        self._classifier_template = classifier_template
        self.model_kwargs.setdefault("ignore_mismatched_sizes", True)  # a head of another size is replaced
        if self.lora:
            self.lora = replace(self.lora, modules_to_save=sorted({*_HEAD_NAMES, *(self.lora.modules_to_save or ())}))

    def load_policy(self) -> None:
        names = [str(name) for name in self.labels or self.bin_values or ["reward"]]
        head = {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
        model_class = transformers.AutoModelForSequenceClassification
        model = self._open("policy", self.source, model_class=model_class, new_head=head)
        require(
            type(model).__name__.endswith("ForSequenceClassification") and model.config.num_labels == len(names),
            f"As a module, `policy` must be a transformers sequence classifier with {len(names)} output(s).",
        )
        bin_values = self.bin_values
        if bin_values:
            bin_values = [float(value) for value in bin_values]
        template = self._template_for(model.config)
        model.config.update({**head, "problem_type": None, "reward_template": template, "bin_values": bin_values})
        self.policy = ScoringNetwork(model, gradient_checkpointing=self.gradient_checkpointing)
        self._read_policy_tokens()

    def _template_for(self, config: transformers.PreTrainedConfig) -> str:
        """Return the template to store in the model's config: the user's, or else the one that it has already."""
        if self.template != "auto":
            return self.template
        stored = getattr(config, "reward_template", None)
        if stored:
            return stored
        if self.labels:
            return self._classifier_template
        return "auto"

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
        """Run the start-up checks, and also refuse a model whose score for a text depends on the padding."""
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
