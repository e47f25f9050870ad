"""Stand-in samplers and models, and the comparison of a run with the plain computation."""

import copy
import itertools
from functools import partial

import torch
from torch import nn

from lit_rlhf import GRPO, PPO, Episode, LoRA, Sampling
from lit_rlhf.callbacks import SampleObserver
from lit_rlhf.models.lora import add_adapter
from tests.algorithms.plain import PlainGRPO, PlainPPO, Row
from tests.runs import fit, make_data, make_module, never_ties
from tests.tiny import EOS, LETTERS, make_model


class Scripted:
    """A sampler that hands out these completions in turn. One without EOS at its end is truncated."""

    def __init__(self, *completions):
        episodes = []
        for completion in completions:
            if isinstance(completion, Episode):
                episodes.append(completion)
            else:
                episodes.append(Episode(ids=completion, truncated=completion[-1] != EOS))
        self.episodes = itertools.cycle(episodes)
        self.prompts = []

    def sample(self, policy, requests, sampling):
        self.prompts += [request.prompt_ids for request in requests]
        return [next(self.episodes) for request in requests for _ in request.seeds]


class OwnTokenizer:
    """A tokenizer that is no transformers class. It has a token for "ab" beside those for "a" and "b"."""

    eos_token_id = EOS
    pieces = ("", "ab", "?", *LETTERS)

    def encode(self, text):
        return [self.pieces.index("ab" if char == "+" else char) for char in text.replace("ab", "+")]

    def decode(self, ids):
        return "".join(self.pieces[token] for token in ids)


class OwnModel(nn.Module):
    def __init__(self, shows_hidden=False):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embed = nn.Embedding(16, 12)
            self.drop = nn.Dropout(0.5)
            self.rnn = nn.GRU(12, 12, batch_first=True)
            self.out = nn.Linear(12, 16)
        self.shows_hidden = shows_hidden

    def forward(self, ids):
        hidden = self.rnn(self.drop(self.embed(ids)))[0]
        if self.shows_hidden:
            return {"logits": self.out(hidden), "last_hidden_state": hidden}
        return self.out(hidden)


class Witness(SampleObserver):
    """Keeps the samples of each round, the completions of each optimizer step, and the weights at the start."""

    def __init__(self):
        self.rounds = []
        self.steps = {}

    def on_train_start(self, trainer, module):
        self.start = weights_of(module)

    def on_samples(self, trainer, module, stage, groups):
        if stage == "train":
            self.rounds.append(groups)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        rows = self.steps.setdefault(trainer.global_step, [])
        if not batch.filler:
            rows.extend(zip(batch.groups.tolist(), completions_of(batch), strict=True))


def completions_of(experience):
    return [ids.tolist() for ids in experience.ids.split(experience.lengths.tolist())]


def weights_of(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Compare each tensor within a share of its largest entry. A floor covers tensors that are 0 but for rounding."""
    assert actual.keys() == expected.keys()
    largest = max(float(tensor.abs().max()) for tensor in expected.values())
    assert largest > 0
    for name, tensor in expected.items():
        error = float((actual[name] - tensor).abs().max())
        assert error <= tolerance * (float(tensor.abs().max()) + largest / 100), f"{name} is off by {error:.2g}"


def _rows(groups):
    return [
        Row(
            group=index,
            prompt=sample.prompt.ids,
            ids=sample.episode.ids,
            score=sample.score.total,
            truncated=sample.episode.truncated,
            chosen=sample.episode.chosen or [True] * len(sample.episode.ids),
            token_rewards=sample.score.per_token or [0.0] * len(sample.episode.ids),
            sampled=sample.episode.logprobs,
            terms=list(sample.score.terms.values()),
        )
        for index, group in enumerate(groups)
        for sample in group
    ]


def check_against_plain(
    algorithm=GRPO,
    policy=None,
    *,
    reward=never_ties,
    rounds=1,
    epochs=2,
    updates=1,
    ahead=0,
    lr=0.1,
    temperature=0.8,
    stock=None,
    extra=None,
    compare_frozen=True,
    plain_kind=PlainGRPO,
    **settings,
):
    """Train by SGD, and compare each step's gradient and the last weights with the plain computation's.

    `settings` go to both, and `extra` to the module alone. `stock` replaces the plain side's copy of the policy,
    and `plain_kind` its algorithm.
    """
    if policy is None:
        policy = make_model(vocab_size=16)
    for_plain = {"policy": stock or policy}
    if ahead:
        for_plain |= {"importance_cap": 2.0, "is_ahead": True}
    for_plain = copy.deepcopy(for_plain | settings)
    options = {
        "sampling": Sampling(max_new_tokens=8, temperature=temperature),
        "optimizer": partial(torch.optim.SGD, lr=lr),
    }
    if algorithm is PPO:
        options["value_init"] = "orthogonal"
    module = make_module(algorithm, policy, reward, **options | settings | (extra or {}))
    witness = Witness()
    data = make_data(epochs_per_round=epochs, updates_per_round=updates, rounds_ahead=ahead)
    run = fit(module, data, callbacks=[witness], max_epochs=rounds, accumulate_grad_batches=2)

    if algorithm is PPO:
        head = nn.Linear(witness.start["critic.head.weight"].shape[1], 1)
        head.load_state_dict({name: witness.start[f"critic.head.{name}"] for name in ("weight", "bias")})
        plain = PlainPPO(temperature=temperature, head=head, **for_plain)
    else:
        plain = plain_kind(temperature=temperature, **for_plain)
    assert len(run.gradients) == rounds * epochs * updates
    steps = iter(range(len(run.gradients)))
    for groups in witness.rounds:
        rows = _rows(groups)
        plain.begin_round(rows)
        by_content = {(row.group, tuple(row.ids)): row for row in rows}
        for step in itertools.islice(steps, epochs * updates):
            step_rows = rows
            if updates > 1:
                step_rows = [by_content[group, tuple(ids)] for group, ids in witness.steps[step]]
            assert_same_tensors(run.gradients[step], plain.step(step_rows, lr))
    for name, parameter in plain.parameters().items():
        if compare_frozen or parameter.requires_grad:
            torch.testing.assert_close(module.get_parameter(name), parameter, rtol=0, atol=1e-5)
    return module, run, plain


def logprobs_under(model, batch):
    """Return the log-probs of a batch's completions from the standard forward pass, one sequence at a time."""
    found = []
    for group, ids in zip(batch.groups, completions_of(batch), strict=True):
        logits = model(torch.tensor([batch.prompts[group] + ids])).logits[0, -len(ids) - 1 : -1]
        found.append(logits.log_softmax(-1)[range(len(ids)), ids])
    return torch.cat(found).detach()


def is_checkpointing(model):
    return any(getattr(layer, "gradient_checkpointing", False) for layer in model.modules())


def watch(module):
    """Return a list that gets each micro-batch of `training_step`, and whether gradient checkpointing was on."""
    seen = []
    step = module.training_step

    def training_step(batch, batch_idx):
        seen.append((batch, is_checkpointing(module.policy.model)))
        return step(batch, batch_idx)

    module.training_step = training_step
    return seen


def tokens_in(batch):
    return len(batch.ids) + sum(len(batch.prompts[group]) for group in set(batch.groups.tolist()))


def stock_twin(policy):
    """Return a copy of the policy that uses transformers' eager attention and experts."""
    twin = copy.deepcopy(policy)
    twin.set_attn_implementation("eager")
    twin.set_experts_implementation("eager")
    if hasattr(twin.config, "rescale_every"):
        twin.config.rescale_every = 0
    return twin


def adapted(model):
    """Add a LoRA adapter that changes the model's output, so that both of its matrices have a gradient."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        add_adapter(model, LoRA())
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.02)
    return model
