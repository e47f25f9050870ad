"""The `tools` workload: a tool that takes its time, and a model that calls it three times and then answers."""

import asyncio
import random

import lightning as L

CALLS = 3
CITIES = "Oslo Lima Rome Cairo Delhi Paris Tokyo Quito Accra Perth Dublin Berlin Madrid Vienna Boston Lagos".split()  # noqa: SIM905
_WEATHER, _CHANCE = "12 degrees and cloudy", random.Random(0)


def _seconds() -> float:
    """The same series in each process."""
    return _CHANCE.uniform(0.05, 2.0)


async def weather(city: str) -> str:
    """Looks up the weather.

    Args:
        city: Where.
    """
    await asyncio.sleep(_seconds())  # TRL would run the calls of a plain function one after another
    return _WEATHER


def question(number: int) -> tuple[list[str], dict]:
    cities = random.Random(number).sample(CITIES, CALLS)
    return cities, {"role": "user", "content": f"What is the weather in {', '.join(cities)}?"}


def build_caller(model: str, folder: str) -> None:
    """A short SFT, since the model has never seen a tool."""
    from lit_rlhf import SFT, ExampleDataModule
    from lit_rlhf.environments.tools import schema_of

    rows = []
    for cities, asked in map(question, range(1000, 1040)):
        turns = [asked]
        for city in cities:
            call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
            turns += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": _WEATHER}]
        turns.append({"role": "assistant", "content": f"It is {_WEATHER} in {', '.join(cities)}."})
        rows.append({"messages": turns, "tools": [schema_of(weather)]})
    module = SFT(model, lr=2e-4, lr_decay="linear", seed=0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    data = ExampleDataModule(rows, examples_per_step=1, chat_template="chatml_tools")
    L.Trainer(max_epochs=1, devices=1, gradient_clip_val=1.0, **quiet).fit(module, datamodule=data)
    module.export(folder)
