"""Tiny training runs, for tests."""

import lightning as L
import torch
from torch.distributed.tensor import DTensor

from lit_rlhf import GRPO, Distillation, ExperienceDataModule, Sampling
from tests.tiny import LETTERS, make_model, make_tokenizer

PROMPTS = ["ab", "cdefg", "h", "ijk", "lmabcde", "ba", "fed"]


def letter_share(completions):
    """The toy task: write `a`."""
    return [text.count("a") / 6 for text in completions]


def never_ties(completion_ids):
    return [
        sum((token * 7 + place) % 5 for place, token in enumerate(ids)) / 10 + ids[0] / 100 for ids in completion_ids
    ]


def sgd(parameters):
    """Unlike Adam, it shows a gradient's scale."""
    return torch.optim.SGD(parameters, lr=0.1)


def make_module(algorithm=GRPO, policy=None, reward=never_ties, **options):
    """Over 16 tokens, so that a random model stops often and lengths are uneven."""
    policy = make_model(vocab_size=16) if policy is None else policy
    defaults = {"group_size": 4, "sampling": Sampling(max_new_tokens=8), "seed": 0}
    if "optimizer" not in options:
        defaults["lr"] = 1e-2
    if not isinstance(policy, str):
        defaults["tokenizer"] = make_tokenizer(LETTERS)
    teacher = [options.pop("teacher")] if algorithm is Distillation else []
    return algorithm(policy, *teacher, reward, **{**defaults, **options})


def make_data(prompts=PROMPTS, **options):
    return ExperienceDataModule(prompts, **{"prompts_per_round": 3, **options})


def make_trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    limit = {} if "max_steps" in options else {"max_epochs": 1}
    return L.Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **limit, **options})


class Recorder(L.Callback):
    """Keeps each round's experience and metrics, and each step's raw gradient (not under DeepSpeed)."""

    def __init__(self):
        self.rounds, self.metrics, self.gradients = [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 0:
            self.rounds.append(getattr(trainer.datamodule, "experience", None))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append({name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None})

    def on_train_epoch_end(self, trainer, module):
        self.metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def fit(module, data=None, *, callbacks=(), ckpt_path=None, **options):
    recorder = Recorder()
    trainer = make_trainer(callbacks=[recorder, *callbacks], **options)
    trainer.fit(module, datamodule=data or make_data(), ckpt_path=ckpt_path)
    return recorder


def loaded_module(policy, **options):
    """Return a module that has loaded this policy, and no reference."""
    module = GRPO(policy, never_ties, kl_coef=0, **options)
    module.configure_model()
    return module


def full_tensor(parameter):
    """Return a parameter's whole value, detached. Under FSDP2 and ZeRO-3, every rank must call this."""
    if isinstance(parameter, DTensor):
        return parameter.detach().full_tensor()
    if hasattr(parameter, "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([parameter]):
            return parameter.detach().clone()
    return parameter.detach()
