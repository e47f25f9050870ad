"""Records what a release offers and stores. Run it in a checkout of that release, once: never write a record again.

python -m tests.compatibility.record tests/compatibility/<commit>
"""

import contextlib
import importlib
import inspect
import json
import sys
from pathlib import Path

from safetensors.torch import save_file

import lit_rlhf
from lit_rlhf import ExampleDataModule, ExperienceDataModule, LoRA, Sampling
from tests import test_surface
from tests.compatibility import extensions
from tests.runs import make_trainer
from tests.tiny import LETTERS, make_tokenizer, save_model

RUNS = [f"{kind}{lora}" for kind in ("GRPO", "PPO", "SFT", "RewardModeling", "DPO") for lora in ("", "-lora")]
EXTENDED = ["Regret", "GRPOWithTexts"]
SAVED_AT, LAST_STEP = 3, 6  # the third step is inside a round, and inside an epoch of examples
_PROMPTS = ["ab", "cde", "f", "ghij", "klm", "ba", "dec", "mm"]


def a_and_length(completions):
    return [text.count("a") + len(text) / 10 for text in completions]


def train(run, steps, ckpt_path=None):
    """In the folder of the record, so that no checkpoint holds an absolute path."""
    kind, _, lora = run.partition("-")
    options = {"lr": 0.01, "warmup_steps": 2, "seed": 1, "lora": LoRA(r=2, lora_alpha=4) if lora else None}
    if kind in ("GRPO", "PPO"):
        options |= {"reward": a_and_length, "group_size": 3, "sampling": Sampling(max_new_tokens=6)}
        options |= {"reference_refresh": 2} if kind == "GRPO" else {"kl_target": 1.0, "normalize_rewards": True}
        data = ExperienceDataModule(_PROMPTS, prompts_per_round=3, updates_per_round=2)
    else:
        replies = ["completion"] if kind == "SFT" else ["chosen", "rejected"]
        rows = [{"prompt": p} | dict(zip(replies, [p[::-1] + "a", "l" + p], strict=False)) for p in _PROMPTS]
        data = ExampleDataModule(rows, examples_per_step=2)
    module, trainer = getattr(lit_rlhf, kind)("base", **options), make_trainer(max_steps=steps)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return module, trainer


def train_extended(name):
    options = {"lr": 0.01, "seed": 1, "group_size": 3, "sampling": Sampling(max_new_tokens=6), "kl_coef": 0.02}
    if name == "Regret":
        module = extensions.Regret("base", a_and_length, clip=0.1, sampler=extensions.PlainSampler(), **options)
    else:
        module = extensions.GRPOWithTexts("base", a_and_length, texts=["abcd", "mlk"], **options)
    best = extensions.KeepBest()
    trainer = make_trainer(max_steps=LAST_STEP, callbacks=[best, extensions.WithoutWorstGroup()])
    trainer.fit(module, datamodule=ExperienceDataModule(_PROMPTS, prompts_per_round=3, updates_per_round=2))
    assert best.best.keys() == set(_PROMPTS)
    return module


def parameters(value):
    """Name, kind and default of each. `**kwargs` of a class stands for the options of its parents."""
    if not inspect.isclass(value):
        found = inspect.signature(value).parameters.values()
        return [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found
        ]
    by_name = {}
    for parent in value.__mro__:
        if parent.__module__.startswith("lit_rlhf") and "__init__" in vars(parent):
            own = parameters(parent.__init__)[1:]
            by_name |= {each[0]: each for each in own if each[0] not in by_name and each[1] != "VAR_KEYWORD"}
            if not any(kind == "VAR_KEYWORD" for _, kind, _ in own):
                break
    return list(by_name.values())


def public_names():
    """By every path that users, configs and checkpoints name them by."""
    packages = map(importlib.import_module, test_surface.PACKAGES)
    paths = [f"{package.__name__}.{name}" for package in packages for name in package.__all__]
    paths += [f"lit_rlhf.data.examples.{name}" for name in ("ExampleReader", "Demonstration", "Pair", "Labelled")]
    methods = test_surface.METHODS | {"lit_rlhf.data.examples.ExampleReader": "demonstrations pairs labelled"}
    names = {}
    for path in [*paths, "lit_rlhf.cli.main", "lit_rlhf.cli.CLI"]:
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        names[path] = {"parameters": parameters(value)}
        for method in methods.get(path, "").split():
            names[f"{path}.{method}"] = {"parameters": parameters(getattr(value, method))}
    return names


def record():
    lines = (f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in public_names().items())
    Path("names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    settings = [line for line in test_surface.surface() if not line.startswith("lit_rlhf")]
    Path("settings.txt").write_text("\n".join(settings) + "\n")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_model("base", tokenizer=make_tokenizer(LETTERS, chat=False), initializer_range=0.3, **sizes)
    for run in RUNS:
        train(run, SAVED_AT)[1].save_checkpoint(f"{run}.ckpt")
        save_file(train(run, LAST_STEP)[0].state_dict(), f"{run}.safetensors")
    for name in EXTENDED:
        save_file(train_extended(name).state_dict(), f"{name}.safetensors")


if __name__ == "__main__":
    from tests.compatibility.record import record as imported  # so that the reward has an import path

    with contextlib.chdir(sys.argv[1]):
        imported()
