"""Lists what users write their programs and configs against: names, config keys, commands and metrics."""

import functools
import importlib
import inspect
import pkgutil
import re
import tempfile

import lit_rlhf
from lit_rlhf import DPO, GRPO, KTO, PPO, SFT, Distillation, ExampleDataModule, OnlineDPO, RewardModeling
from lit_rlhf.checkpoints.import_paths import PUBLIC_MODULES
from lit_rlhf.cli import CLI
from lit_rlhf.cli.parser import Parser
from tests.families import make_family
from tests.runs import make_data, make_module, make_trainer
from tests.tiny import make_model, make_tokenizer, save_model

# The first is the entry point of the command, and the second has an API page.
OTHER_NAMES = ["lit_rlhf.cli.main", "lit_rlhf.types.Score"]
# The docs tell users to call or override these.
METHODS = {
    "lit_rlhf.OnPolicyModule": "evaluate export generate load_from_checkpoint measure prepare regularizer "
    "load_run_state run_state sampler_weights shaped_rewards track",
    "lit_rlhf.SFT": "export generate load_from_checkpoint",
    "lit_rlhf.DPO": "export generate load_from_checkpoint preference_loss",
    "lit_rlhf.KTO": "export generate load_from_checkpoint",
    "lit_rlhf.RewardModeling": "export load_from_checkpoint",
    "lit_rlhf.Experience": "from_ids per_token replace to",
    "lit_rlhf.Batch": "reduce",
    "lit_rlhf.Sampler": "sample",
    "lit_rlhf.AsyncSampler": "generate require_supported sample update_weights",
    "lit_rlhf.Environment": "close",
    "lit_rlhf.RolloutCallback": "collect refill",
    "lit_rlhf.callbacks.SampleObserver": "on_samples on_sampling_progress",
    "lit_rlhf.data.examples.ExampleReader": "demonstrations labelled pairs rated",
}


def public_paths():
    """Yield the import path of every public name, each followed by those of its documented methods."""
    packages = map(importlib.import_module, PUBLIC_MODULES)
    paths = [f"{package.__name__}.{name}" for package in packages for name in package.__all__]
    for path in [*paths, *OTHER_NAMES]:
        yield path
        for method in METHODS.get(path, "").split():
            yield f"{path}.{method}"


def without_function_names(text):
    """Shorten the repr of each default that is a function. Its name is internal, and its address changes."""
    return re.sub(r"<function .+? at 0x\w+>", "<function>", text)


def signature(function):
    """Return the function's signature without annotations, whose spelling may change."""
    annotated = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in annotated.parameters.values()]
    plain = annotated.replace(parameters=parameters, return_annotation=annotated.empty)
    return without_function_names(str(plain))


def python_names():
    for path in public_paths():
        value = pkgutil.resolve_name(path)
        function = value.__init__ if inspect.isclass(value) else value
        if getattr(function, "__module__", "").startswith("lit_rlhf"):
            yield path + signature(function)
        else:
            yield path


def config_keys():
    modules = ("GRPO", "PPO", "Distillation", "OnlineDPO", "SFT", "RewardModeling", "DPO", "KTO")
    for name in (*modules, "ExperienceDataModule", "ExampleDataModule"):
        parser = Parser()
        keys = parser.add_class_arguments(getattr(lit_rlhf, name))
        defaults = {action.dest: action.default for action in parser._actions}
        yield from (f"config {name} {key}={defaults[key]!r}" for key in sorted(keys))


def commands():
    class Unrun(CLI):
        def parse_arguments(self, parser, args):
            raise StopIteration(parser)

    try:
        Unrun()
    except StopIteration as stop:
        parsers = stop.value._subcommands_action.choices
    for name, parser in parsers.items():
        options = {action.dest for action in parser._actions if "." not in action.dest} - {"help", "==SUPPRESS=="}
        yield f"command {name} {' '.join(sorted(options))}"


@functools.cache
def metric_names():
    def logged(module, data):
        trainer = make_trainer()
        trainer.fit(module, datamodule=data)
        return sorted(trainer.callback_metrics)

    names = {
        kind.__name__: logged(make_module(kind, val_group_size=2), make_data(val_prompts=["ab"]))
        for kind in (GRPO, PPO)
    }
    routed = logged(make_module(GRPO, make_family("olmoe")), make_data())
    names["experts"] = [name for name in routed if name not in names["GRPO"]]
    for kind, options in ((Distillation, {"teacher": make_model(vocab_size=16)}), (OnlineDPO, {})):
        metrics = logged(make_module(kind, **options), make_data(val_prompts=["ab"]))
        names[kind.__name__] = [name for name in metrics if name not in names["GRPO"]]
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, tokenizer=make_tokenizer(chat=False))
        for kind, rows in (
            (SFT, [{"prompt": "a", "completion": "b"}]),
            (RewardModeling, pairs),
            (DPO, pairs),
            (KTO, pairs),
        ):
            names[kind.__name__] = logged(kind(folder), ExampleDataModule(rows, val_examples=rows))
    return {kind: [name.replace("never_ties", "<name>") for name in metrics] for kind, metrics in names.items()}


def surface():
    metrics = [f"metric {kind} {name}" for kind, names in metric_names().items() for name in names]
    return [*python_names(), *config_keys(), *commands(), *metrics]
