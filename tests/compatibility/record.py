"""Records what a release offers and stores. Run it in a checkout of that release, once: never write a record again.

python -m tests.compatibility.record tests/compatibility/<commit>
"""

import contextlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

from safetensors.torch import save_file

import lit_rlhf
from lit_rlhf import ExampleDataModule, ExperienceDataModule, LoRA, Sampling
from tests.compatibility import extensions
from tests.runs import make_trainer
from tests.surface import public_paths, surface, without_function_names
from tests.tiny import LETTERS, make_tokenizer, save_model

RUNS = [f"{kind}{lora}" for kind in ("GRPO", "PPO", "SFT", "RewardModeling", "DPO") for lora in ("", "-lora")]
EXTENDED = ["Regret", "GRPOWithTexts"]
SAVED_AT = 3  # The third step is inside a round, and inside an epoch of examples.
LAST_STEP = 6
_PROMPTS = ["ab", "cde", "f", "ghij", "klm", "ba", "dec", "mm"]


def a_and_length(completions):
    return [text.count("a") + len(text) / 10 for text in completions]


def train(run, steps, ckpt_path=None):
    """Train one recorded run. Call this in the folder of the record, so that no checkpoint holds an absolute path."""
    kind, _, lora = run.partition("-")
    options = {"lr": 0.01, "warmup_steps": 2, "seed": 1}
    if lora:
        options["lora"] = LoRA(r=2, lora_alpha=4)
    if kind in ("GRPO", "PPO"):
        options |= {"reward": a_and_length, "group_size": 3, "sampling": Sampling(max_new_tokens=6)}
        if kind == "GRPO":
            options["reference_refresh"] = 2
        else:
            options |= {"kl_target": 1.0, "normalize_rewards": True}
        data = ExperienceDataModule(_PROMPTS, prompts_per_round=3, updates_per_round=2)
    else:
        if kind == "SFT":
            rows = [{"prompt": prompt, "completion": prompt[::-1] + "a"} for prompt in _PROMPTS]
        else:
            rows = [{"prompt": prompt, "chosen": prompt[::-1] + "a", "rejected": "l" + prompt} for prompt in _PROMPTS]
        data = ExampleDataModule(rows, examples_per_step=2)
    module = getattr(lit_rlhf, kind)("base", **options)
    trainer = make_trainer(max_steps=steps)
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
    """Return each parameter's name, kind and default. The `**kwargs` of a class stand for its parents' options."""
    if not inspect.isclass(value):
        described = []
        for parameter in inspect.signature(value).parameters.values():
            default = None if parameter.default is parameter.empty else without_function_names(repr(parameter.default))
            described.append([parameter.name, parameter.kind.name, default])
        return described
    by_name = {}
    for parent in value.__mro__:
        if parent.__module__.startswith("lit_rlhf") and "__init__" in vars(parent):
            declared = parameters(parent.__init__)[1:]
            for name, kind, default in declared:
                if kind != "VAR_KEYWORD":
                    by_name.setdefault(name, [name, kind, default])
            if not any(kind == "VAR_KEYWORD" for _, kind, _ in declared):
                break
    return list(by_name.values())


def public_names():
    """Return the parameters of every public name, by the path that users, configs and checkpoints write."""
    return {path: {"parameters": parameters(pkgutil.resolve_name(path))} for path in public_paths()}


def record():
    lines = (f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in public_names().items())
    Path("names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    settings = [line for line in surface() if not line.startswith("lit_rlhf")]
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
