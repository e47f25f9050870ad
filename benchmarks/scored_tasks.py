"""The tasks of `time_to_score`: for each, a model, training prompts, a reward, and a held-out score.

The reward functions take TRL's keywords, so every trainer gets the same one.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from statistics import fmean
from typing import Any, ClassVar

import torch
import transformers

from benchmarks.workloads import GPT2, SENTIMENT
from lit_rlhf import GRPO, Experience, ExperienceDataModule, Sampling
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.tasks import ReviewOpenings
from lit_rlhf.tasks.rows import split_of

Row = dict[str, Any]
_ENDS_OF_AN_ANSWER = ".,\n"


class Task:
    """The attributes are the settings that every trainer gets, unless the command line changes them.

    Attributes:
        lr: Each side's best learning rate on the validation prompts.
        seconds: How long lit_rlhf trains.
        goal: The score to reach. Without one, it is the final score of uniform selection.
    """

    model_name: str
    uses_lora: bool
    new_tokens: int
    completions_per_round: int
    kl_coef: float
    lr: ClassVar[dict[str, float]]
    seconds: float
    goal: float | None = None

    def __init__(self, split: str) -> None:
        self.split = split
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_name)

    def load_model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.model_name, dtype=torch.float32)

    def rows(self, split: str) -> list[Row]:
        raise NotImplementedError

    def reward(self, prompts: list[str], completions: list[str], **columns: Any) -> list[Any]:
        raise NotImplementedError

    def evaluate(self, model: Any) -> dict[str, float]:
        """Return the `score` of a model on the held-out prompts, and perhaps further figures."""
        raise NotImplementedError


class ShortAnswers(Task):
    """A problem whose answer is a number. The held-out score is the chance of sampling that number and then stopping.

    That chance is computed from the model's probabilities, so the score has no sampling noise.
    """

    model_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    uses_lora = True
    completions_per_round = 128
    kl_coef = 0.0
    training_prompts: int

    def problems(self, split: str) -> Iterator[Row]:
        """Yield random problems without end. Some may repeat, or belong to another split."""
        raise NotImplementedError

    def rows(self, split: str) -> list[Row]:
        size = self.training_prompts if split == "train" else 160
        return list(islice(self._distinct_problems(split), size))

    def _distinct_problems(self, split: str) -> Iterator[Row]:
        seen = set()
        for row in self.problems(split):
            sorted_words = " ".join(sorted(row["prompt"].split()))  # a + b and b + a are in the same split.
            if row["prompt"] not in seen and split_of(derive_seed(sorted_words), 6) == split:
                seen.add(row["prompt"])
                yield row

    @cached_property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.eos_token_id, *(self.tokenizer.encode(end)[0] for end in _ENDS_OF_AN_ANSWER)]

    def load_model(self) -> Any:
        model = super().load_model()
        model.generation_config.eos_token_id = self.stop_ids
        return model

    @torch.no_grad()
    def evaluate(self, model: Any) -> dict[str, float]:
        by_lengths = defaultdict(list)  # Sequences of equal lengths need no padding.
        for row in self.rows(self.split):
            prompt = self.tokenizer.encode(row["prompt"])
            answer = self.tokenizer.encode(" " + row["answer"])
            by_lengths[len(prompt), len(answer)].append(prompt + answer)
        chances = []
        for (_, answer_length), sequences in by_lengths.items():
            ids = torch.tensor(sequences)
            logprobs = model(ids, logits_to_keep=answer_length + 1, use_cache=False).logits.log_softmax(-1)
            of_answer = logprobs[:, :-1].gather(2, ids[:, -answer_length:, None]).sum((1, 2))
            of_stop = logprobs[:, -1, self.stop_ids].logsumexp(1)
            chances += (of_answer + of_stop).exp().tolist()
        return {"score": fmean(chances)}


class MixedSums(ShortAnswers):
    """Sums of two numbers of 1 to 10 digits. At first the model solves nearly all of the shortest, and none above 5."""

    new_tokens = 14
    training_prompts = 800
    lr: ClassVar = {"uniform": 1.5e-4, "adaptive": 3e-4, "trl": 3e-4}
    seconds = 270

    def problems(self, split: str) -> Iterator[Row]:
        generator = random.Random(split)
        while True:
            digits = generator.randint(1, 10)
            first = generator.randrange(10 ** (digits - 1), 10**digits)
            second = generator.randrange(10 ** (digits - 1), 10**digits)
            yield {"prompt": f"Sum: {first} + {second} =", "answer": str(first + second)}

    def reward(self, prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        pairs = zip(completions, columns["answer"], strict=True)
        return [float(_without_end(text) == answer) for text, answer in pairs]


class ChainSums(ShortAnswers):
    """reasoning-gym's `chain_sum`, with two or three terms of one or two digits, rewarded by its own scorer."""

    new_tokens = 6
    training_prompts = 1024
    lr: ClassVar = {"uniform": 1e-4, "adaptive": 1e-4, "trl": 1e-4}
    seconds = 32

    @cached_property
    def dataset(self) -> Any:
        import reasoning_gym

        return reasoning_gym.create_dataset("chain_sum", seed=0, min_terms=2, max_terms=3, min_digits=1, max_digits=2)

    def problems(self, split: str) -> Iterator[Row]:
        for index in count():
            entry = self.dataset[index]
            yield {"prompt": entry["question"], "answer": entry["answer"]}

    def reward(self, prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        pairs = zip(completions, columns["answer"], strict=True)
        return [self.dataset.score_answer(_without_end(text), {"answer": answer}) for text, answer in pairs]


class Sentiment(Task):
    """The quickstart's task. The score is a classifier's positive probability, on 64 openings with 2 samples each."""

    model_name = GPT2
    uses_lora = False
    new_tokens = 16
    completions_per_round = 32
    kl_coef = 0.1
    lr: ClassVar = {"uniform": 2e-4, "adaptive": 2e-4, "trl": 2e-4}
    seconds = 16
    goal = 0.9

    def __init__(self, split: str) -> None:
        super().__init__(split)
        self._classifier = ClassifierReward(SENTIMENT, label="POSITIVE")
        sampling = Sampling(max_new_tokens=self.new_tokens)
        self._judged = GRPO(GPT2, self._classifier, sampling=sampling, val_group_size=2, kl_coef=0.1, seed=0)

    def rows(self, split: str) -> list[Row]:
        return [{"prompt": text} for text in ReviewOpenings(split)]

    def reward(self, prompts: list[str], completions: list[str], **columns: Any) -> list[Any]:
        return self._classifier(prompts=prompts, completions=completions)

    @torch.no_grad()
    def evaluate(self, model: Any) -> dict[str, float]:
        """Sample from a copy of the weights, always with the same random numbers, and take the exact KL too."""
        judged = self._judged
        judged.build()
        judged.policy.model.load_state_dict(model.state_dict())
        prompts = ExperienceDataModule().render(self.rows(self.split), judged.tokenizer, room=None)
        samples = Experience.from_samples(judged.roll_out(prompts, key=("val",), held_out=True).groups)
        kl = judged.policy(samples, kl_to=judged.reference.distribution(samples)).kl
        return {"score": float(samples.scores.mean()), "kl": float(kl.sum()) / len(samples)}


def _without_end(completion: str) -> str:
    return completion.rstrip(_ENDS_OF_AN_ANSWER).strip()


TASKS: dict[str, type[Task]] = {"mixed": MixedSums, "chain_sum": ChainSums, "sentiment": Sentiment}
