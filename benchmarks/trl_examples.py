"""TRL's examples, each set up once for TRL and once for us by docs/from-trl.md. `trl_ports.py` compares the two.

A port keeps its example's trainer, settings, columns, and kinds of reward, tool and environment. The models are tiny
and random, and the rows, rewards and environments are small stand-ins that were written for this file.
"""

import json
import signal
import sqlite3
import string
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from tokenizers import ByteLevelBPETokenizer
from trl.rewards import accuracy_reward, think_format_reward

import lit_rlhf
from lit_rlhf import Episode, ExampleDataModule, ExperienceDataModule, Sampling, Vision
from lit_rlhf.rewards import RewardModel
from tests.chat.common import SPECIAL, TEMPLATES, assistant, user
from tests.environments.common import call
from tests.families import make_family
from tests.images.common import load_processor, load_stock, make_processor, picture, save_vlm
from tests.tiny import make_model

LR = 0.05
GROUP_SIZE = 4
MAX_NEW_TOKENS = 512
LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NO_THINKING = {"enable_thinking": False}


@dataclass(kw_only=True)
class Port:
    """One run, as each library is given it. `trl_trainer` is the start of the names of TRL's trainer and config."""

    module: Any
    data: Any
    trl_trainer: str
    trl_config: dict[str, Any]
    trl_arguments: dict[str, Any]
    steps: int = 1

    @property
    def is_on_policy(self) -> bool:
        return isinstance(self.data, ExperienceDataModule)


def without_last_newline(template: str) -> str:
    """Return a template whose dialogues end at their stop token. TRL trains what follows that, and we do not."""
    return "{% set whole %}" + template + "{% endset %}{{ whole if add_generation_prompt else whole.rstrip() }}"


class StandIns:
    """Saves tiny models, whose tokenizers have their families' real chat templates."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, name: str, text: str, stop_token: str, build: Callable[..., Any]) -> str:
        core = ByteLevelBPETokenizer()
        core.train_from_iterator([text], vocab_size=600, show_progress=False)  # Its merges cross the ends of fields.
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core._tokenizer, eos_token=stop_token, pad_token="<pad>", chat_template=text
        )
        tokenizer.add_tokens(sorted(set(SPECIAL.findall(text))), special_tokens=True)
        tokenizer.add_tokens(
            ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
        )
        model = build(
            vocab_size=len(tokenizer),
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            max_position_embeddings=4096,
        )
        model.save_pretrained(self.folder / name)
        tokenizer.save_pretrained(self.folder / name)
        return str(self.folder / name)

    def qwen(self, name: str, template: str, **options: Any) -> str:
        return self.save(name, template, "<|im_end|>", lambda **sizes: make_model("qwen3", **sizes, **options))

    @cached_property
    def qwen3(self) -> str:
        return self.qwen("qwen3", TEMPLATES["qwen3"])

    @cached_property
    def qwen2(self) -> str:
        return self.qwen("qwen2", without_last_newline(TEMPLATES["qwen2_5"]))

    @cached_property
    def vlm(self) -> str:
        return save_vlm(self.folder / "vlm", "idefics3", processor=make_processor("idefics3", string.printable))


def sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters)


class ScriptedPolicy:
    """A sampler that gives a group's episodes these turns, since a random model calls no tool and is never right."""

    def __init__(self, model: str, episodes: list[list[str]]) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._episodes = episodes
        self._started: Counter[tuple[int, ...]] = Counter()
        self._turns_left: dict[tuple[int, ...], list[str]] = {}  # by the tokens of an episode so far

    def sample(self, policy: Any, requests: Any, sampling: Sampling) -> list[Episode]:
        return [self._next_turn(tuple(request.prompt_ids)) for request in requests for _ in request.seeds]

    def _next_turn(self, context: tuple[int, ...]) -> Episode:
        earlier = [tokens for tokens in self._turns_left if context[: len(tokens)] == tokens]
        if earlier:
            text, *rest = self._turns_left[max(earlier, key=len)]
        else:
            text, *rest = self._episodes[self._started[context]]
            self._started[context] += 1
        ids = [*self._tokenizer.encode(text), self._tokenizer.eos_token_id]
        self._turns_left[(*context, *ids)] = rest
        return Episode(ids=ids)


def on_policy(
    model: str,
    rows: list[dict],
    rewards: list[Any],
    *,
    episodes: list[list[str]] | None = None,
    trl_trainer: str = "GRPO",
    trl_config: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
    shared: dict[str, Any] | None = None,
    lora: dict[str, Any] | None = None,
    template_kwargs: dict[str, Any] | None = None,
    passes: int = 1,
) -> Port:
    """Return a port of one round. Both libraries take the arguments in `shared` by the same names."""
    dataset = Dataset.from_list(rows)
    peft_config = None if lora is None else LoraConfig(**lora)
    our_rewards = [RewardModel(reward) if isinstance(reward, str) else reward for reward in rewards]
    settings = {"kl_coef": 0.0, "lr": LR, "seed": 0, "sampling": Sampling(max_new_tokens=MAX_NEW_TOKENS)}
    settings |= options or {}
    if episodes:
        settings["sampler"] = ScriptedPolicy(model, episodes)
    module = lit_rlhf.GRPO(
        model,
        our_rewards,
        group_size=GROUP_SIZE,
        lora=peft_config,
        optimizer=sgd,
        **settings,
        **shared or {},
    )
    data = ExperienceDataModule(
        dataset,
        prompts_per_round=len(rows),
        epochs_per_round=passes,
        shuffle=False,
        chat_template_kwargs=template_kwargs,
    )
    config = {
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": GROUP_SIZE,
        "gradient_accumulation_steps": len(rows),
        "num_iterations": passes,
        "max_completion_length": module.sampling.max_new_tokens,
        "shuffle_dataset": False,
        "chat_template_kwargs": template_kwargs,
    }
    arguments = {
        "model": model,
        "reward_funcs": rewards,
        "train_dataset": dataset,
        "peft_config": peft_config,
    }
    return Port(
        module=module,
        data=data,
        trl_trainer=trl_trainer,
        trl_config=config | (trl_config or {}),
        trl_arguments=arguments | (shared or {}),
        steps=passes,
    )


def offline(
    trl_trainer: str,
    model: str,
    rows: list[dict],
    *,
    trl_config: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
    data_options: dict[str, Any] | None = None,
    lora: dict[str, Any] | None = None,
    steps: int = 2,
) -> Port:
    """Return a port whose steps each have all the rows. In the second, DPO's policy has left its reference."""
    algorithm = getattr(lit_rlhf, "RewardModeling" if trl_trainer == "Reward" else trl_trainer)
    dataset = Dataset.from_list(rows)
    peft_config = None if lora is None else LoraConfig(**lora)
    module = algorithm(model, lora=peft_config, lr=LR, optimizer=sgd, seed=0, **options or {})
    return Port(
        module=module,
        data=ExampleDataModule(dataset, examples_per_step=len(rows), **data_options or {}),
        trl_trainer=trl_trainer,
        trl_config={"per_device_train_batch_size": len(rows)} | (trl_config or {}),
        trl_arguments={
            "model": model,
            "train_dataset": dataset,
            "peft_config": peft_config,
        },
        steps=steps,
    )


def with_processor(port: Port, model: str) -> Port:
    port.trl_arguments |= {"model": load_stock(model), "processing_class": load_processor(model)}
    return port


# GRPO and its relatives

THINK_FIRST = {"role": "system", "content": "Think inside <think></think> tags, and then answer."}
PROBLEMS = [
    {"prompt": [THINK_FIRST, user("What is 6 * 7?")], "solution": r"Six sevens make $\boxed{42}$."},
    {"prompt": [THINK_FIRST, user("What is 1/4 + 1/4?")], "solution": r"$\frac{1}{2}$"},
]
ATTEMPTS = [
    ["<think>\nSix times seven.\n</think>\n\nIt is \\boxed{42}."],
    ["<think>\nTwo quarters.\n</think>\n\n\\boxed{0.5}"],
    ["I guess \\boxed{42}"],
    ["No idea."],
]
MATHS_REWARDS = [think_format_reward, accuracy_reward]
QUERY_AND_VALUE = {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}
TRL_GSPO = {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4}
OUR_GSPO = {"objective": "gspo", "aggregation": "sequence", "clip": 3e-4, "clip_high": 4e-4}


def grpo_script(stand_ins: StandIns) -> Port:
    kind = transformers.AutoModelForSequenceClassification
    reward_model = stand_ins.qwen("reward", TEMPLATES["qwen2_5"], kind=kind, num_labels=1, seed=1)
    return on_policy(stand_ins.qwen2, PROBLEMS, [reward_model, accuracy_reward], episodes=ATTEMPTS)


def gspo_math(stand_ins: StandIns) -> Port:
    settings = {"trl_config": TRL_GSPO, "options": OUR_GSPO, "lora": QUERY_AND_VALUE, "passes": 2}
    return on_policy(stand_ins.qwen3, PROBLEMS, MATHS_REWARDS, episodes=ATTEMPTS, **settings)


def rloo_math(stand_ins: StandIns) -> Port:
    options = {"advantage": "rloo", "aggregation": "constant", "kl_in": "reward", "kl_estimator": "k1", "kl_coef": 0.05}
    options["lr"] = LR * MAX_NEW_TOKENS  # Our loss is divided by that constant. Adam would cancel it, and SGD does not.
    settings = {"trl_trainer": "RLOO", "options": options, "lora": {}}
    return on_policy(stand_ins.qwen3, PROBLEMS, MATHS_REWARDS, episodes=ATTEMPTS, **settings)


def vowels(completions: list[list[dict]], **_: Any) -> list[float]:
    """Stand in for a verifier, since a port with images samples from its random model."""
    return [sum(character in "aeiouAEIOU" for character in turns[0]["content"]) for turns in completions]


def visual_math(stand_ins: StandIns, **settings: Any) -> Port:
    rows = [
        {"prompt": [THINK_FIRST, user(problem)], "problem": problem, "image": picture(seed), "solution": "3"}
        for seed, problem in enumerate(["How many sides?", "What is the angle at the top?"])
    ]
    options = settings.pop("options", {}) | {"sampling": Sampling(max_new_tokens=5), "vision": Vision(train=True)}
    options["seed"] = 1  # With this one no completion has the image token, on which TRL's forward pass would fail.
    return with_processor(
        on_policy(stand_ins.vlm, rows, [vowels], options=options, lora=QUERY_AND_VALUE, **settings), stand_ins.vlm
    )


def gspo_visual_math(stand_ins: StandIns) -> Port:
    return visual_math(stand_ins, trl_config=TRL_GSPO, options=OUR_GSPO, passes=2)


def distillation_script(stand_ins: StandIns) -> Port:
    teacher = stand_ins.qwen("teacher", without_last_newline(TEMPLATES["qwen2_5"]), seed=2)
    dataset = Dataset.from_list([{"prompt": row["prompt"]} for row in PROBLEMS])
    module = lit_rlhf.Distillation(
        stand_ins.qwen2, teacher, group_size=1, sampling=Sampling(max_new_tokens=8), lr=LR, optimizer=sgd, seed=0
    )
    return Port(
        module=module,
        data=ExperienceDataModule(dataset, prompts_per_round=2, shuffle=False),
        trl_trainer="Distillation",
        trl_config={"per_device_train_batch_size": 2, "max_completion_length": 8, "shuffle_dataset": False},
        trl_arguments={"model": stand_ins.qwen2, "teacher_model": teacher, "train_dataset": dataset},
    )


# Agents


def run_sql(statement: str) -> list[tuple]:
    """Run a statement on the table `moons(planet, moon)`.

    Args:
        statement: The SQL to run.
    """
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # The example limits its time by an alarm.
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE moons AS SELECT 'Mars' AS planet, 'Phobos' AS moon")
        return database.execute(statement).fetchall()


def says_the_answer(completions: list[list[dict]], answer: list[str], **_: Any) -> list[float]:
    return [float(right in turns[-1]["content"]) for turns, right in zip(completions, answer, strict=True)]


def has_evidence(completions: list[list[dict]], **_: Any) -> list[float]:
    """Read the calls' arguments, and the results as the lists that the tool returned."""
    scores = []
    for turns in completions:
        calls = [each["function"] for turn in turns for each in turn.get("tool_calls", [])]
        results = [turn["content"] for turn in turns if turn["role"] == "tool"]
        filters = sum("WHERE" in each["arguments"]["statement"] for each in calls)
        rows = sum(len(result) for result in results if isinstance(result, list))
        errors = sum("no such table" in result for result in results)
        scores.append(0.5 * filters + rows - 2 * errors)
    return scores


def grpo_sql_agent(stand_ins: StandIns) -> Port:
    rows = [
        {"prompt": [user(f"Has {planet} a moon?")], "answer": has} for planet, has in [("Mars", "Yes"), ("Venus", "No")]
    ]
    episodes = [
        [call("run_sql", statement="SELECT moon FROM moons WHERE planet = 'Mars'"), "Yes"],
        [call("run_sql", statement="SELECT * FROM moons WHERE 0"), call("run_sql", statement="SELECT 1"), "No"],
        [call("run_sql", statement="SELECT * FROM stars"), "No"],
        ["Yes"],
    ]
    return on_policy(
        stand_ins.qwen("sql", TEMPLATES["qwen2_5"]),  # Under Qwen3's template, TRL shows the policy a list as nothing.
        rows,
        [says_the_answer, has_evidence],
        episodes=episodes,
        shared={"tools": [run_sql]},
        options={"tool_workers": 1},
    )


class Corridor:
    """A game whose `reset` shows the board, and whose move raises once the game is over."""

    def reset(self, **row: Any) -> str | None:
        self.game = row.get("env", "")
        self.place = 0
        return "You are at 0."

    def walk(self, squares: int) -> str:
        """Walk towards the door at 5.

        Args:
            squares: How far to walk.
        """
        if self.place >= 5:
            raise ValueError("You have left already.")
        self.place += squares
        return f"You are at {self.place}."


class DarkCorridor(Corridor):
    def reset(self, **row: Any) -> None:
        super().reset(**row)


def place_reached(environments: list[Corridor], **_: Any) -> list[float]:
    return [float(each.place) for each in environments]


def has_left(environments: list[Corridor], **_: Any) -> list[float | None]:
    return [float(each.place >= 5) if each.game == "leave" else None for each in environments]


def has_stayed(environments: list[Corridor], **_: Any) -> list[float | None]:
    return [float(each.place < 5) if each.game == "stay" else None for each in environments]


def game(stand_ins: StandIns, rows: list[dict], environment: type, rewards: list[Any], **settings: Any) -> Port:
    episodes = [
        [call("walk", squares=5), "I am out."],
        [call("walk", squares=6), call("walk", squares=1), "That was all."],
        [call("walk", squares=1) + "\n" + call("walk", squares=2), "Halfway."],
        ["I stay."],
    ]
    shared = {"environment_factory": environment}
    return on_policy(
        stand_ins.qwen3, rows, rewards, episodes=episodes, shared=shared, template_kwargs=NO_THINKING, **settings
    )


def grpo_2048(stand_ins: StandIns) -> Port:
    return game(stand_ins, [{"prompt": [user("Find the door.")]}], Corridor, [place_reached], lora={})


def grpo_echo(stand_ins: StandIns) -> Port:
    rows = [{"prompt": [user("Find the door.")]}, {"prompt": [user("Go far.")]}]
    return game(stand_ins, rows, DarkCorridor, [place_reached])


def grpo_multi_env(stand_ins: StandIns) -> Port:
    rows = [{"prompt": [user(f"Try to {name}.")], "env": name} for name in ("leave", "stay")]
    return game(stand_ins, rows, Corridor, [has_left, has_stayed])


# Learning from examples

EXCHANGES = [
    ("Name a colour.", "Blue.", "Seven, I believe."),
    ("Count to three.", "One, two, three.", "No."),
    ("Say hello.", "Hello there!", "Goodbye."),
    ("What is ice?", "Frozen water.", "A kind of warm sand."),
]
PAIRS = [
    {"chosen": [user(question), assistant(good)], "rejected": [user(question), assistant(bad)]}
    for question, good, bad in EXCHANGES
]


def sft_script(stand_ins: StandIns) -> Port:
    return offline("SFT", stand_ins.qwen2, [{"text": f"{question} {good}"} for question, good, _ in EXCHANGES])


def sft_gemma3(stand_ins: StandIns) -> Port:
    def build(**sizes: Any) -> Any:
        return make_model("gemma3_text", num_key_value_heads=2, head_dim=8, intermediate_size=48, **sizes)

    template = without_last_newline(TEMPLATES["gemma3"])
    rows = [{"prompt": [user(question)], "completion": [assistant(good)]} for question, good, _ in EXCHANGES]
    return offline("SFT", stand_ins.save("gemma3", template, "<end_of_turn>", build), rows)


def sft_gpt_oss(stand_ins: StandIns) -> Port:
    model = stand_ins.save(
        "gpt-oss", TEMPLATES["gptoss"], "<|return|>", lambda **sizes: make_family("gpt_oss", **sizes)
    )
    rows = [{"messages": [user(question), assistant(good, thinking=bad)]} for question, good, bad in EXCHANGES]
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    trl_config = {"assistant_only_loss": True, "warmup_steps": 0.03, "router_aux_loss_coef": 0.0, **schedule}
    options = {"warmup_steps": 0.03, "lr_decay": "cosine", "min_lr_ratio": 0.1}
    return offline("SFT", model, rows, trl_config=trl_config, options=options, steps=4)


def sft_tool_calling(stand_ins: StandIns) -> Port:
    model = stand_ins.qwen("without-tools", TEMPLATES["qwen2"])
    template = str(stand_ins.folder / "with-tools.jinja")
    Path(template).write_text(without_last_newline(TEMPLATES["qwen2_5"]), "utf-8")
    rows = []
    for question, *_ in EXCHANGES:
        function = {"name": "run_sql", "arguments": {"statement": question}}
        reply = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
        tools = json.dumps([transformers.utils.get_json_schema(run_sql)])
        rows.append({"prompt": [user(question)], "completion": [reply], "tools": tools})
    settings = {"trl_config": {"chat_template_path": template}, "data_options": {"chat_template": template}}
    return offline("SFT", model, rows, lora={"r": 32, "lora_alpha": 32, "target_modules": LINEAR_LAYERS}, **settings)


def dpo_script(stand_ins: StandIns) -> Port:
    return offline("DPO", stand_ins.qwen2, PAIRS)


def kto_script(stand_ins: StandIns) -> Port:
    rows = [
        {"prompt": [user(question)], "completion": [assistant(replies[index % 2])], "label": index % 2 == 0}
        for index, (question, *replies) in enumerate(EXCHANGES)
    ]
    return offline("KTO", stand_ins.qwen2, rows, steps=1)  # Later steps depend on which replies a shuffle mismatches.


def reward_script(stand_ins: StandIns) -> Port:
    return offline("Reward", stand_ins.qwen2, PAIRS)


def in_parts(role: str, text: str, *, with_image: bool = False) -> list[dict]:
    parts = [{"type": "text", "text": text}]
    if with_image:
        parts.insert(0, {"type": "image", "text": None})
    return [{"role": role, "content": parts}]


def visual_pairs() -> list[dict]:
    return [
        {
            "images": [picture(seed)],
            "prompt": in_parts("user", question, with_image=True),
            "chosen": in_parts("assistant", good[:5]),  # With equal lengths, a mean over pairs is one over tokens.
            "rejected": in_parts("assistant", bad),
        }
        for seed, (question, good, bad) in enumerate(EXCHANGES)
    ]


def visual_port(trl_trainer: str, stand_ins: StandIns, rows: list[dict], **settings: Any) -> Port:
    options = settings.pop("options", {}) | {"vision": Vision(train=True)}
    return with_processor(offline(trl_trainer, stand_ins.vlm, rows, options=options, **settings), stand_ins.vlm)


def sft_visual_chat(stand_ins: StandIns) -> Port:
    rows = [{"images": row["images"], "prompt": row["prompt"], "completion": row["rejected"]} for row in visual_pairs()]
    return visual_port("SFT", stand_ins, rows)


def dpo_reduce_hallucinations(stand_ins: StandIns) -> Port:
    return visual_port("DPO", stand_ins, visual_pairs(), lora={"target_modules": "all-linear"})


def mpo_visual_preferences(stand_ins: StandIns) -> Port:
    trl_config = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}
    options = {"loss": {"sigmoid": 0.8, "bco_pair": 0.2}, "sft_coef": 1.0}
    lora = {"target_modules": LINEAR_LAYERS}
    return visual_port("DPO", stand_ins, visual_pairs(), trl_config=trl_config, options=options, lora=lora)


PORTS: dict[str, Callable[[StandIns], Port]] = {
    "scripts/grpo": grpo_script,
    "gspo_math": gspo_math,
    "rloo_math": rloo_math,
    "grpo_visual_math": visual_math,
    "gspo_visual_math": gspo_visual_math,
    "scripts/distillation": distillation_script,
    "grpo_sql_agent": grpo_sql_agent,
    "grpo_2048": grpo_2048,
    "grpo_echo": grpo_echo,
    "grpo_multi_env": grpo_multi_env,
    "scripts/sft": sft_script,
    "sft_gemma3": sft_gemma3,
    "sft_gpt_oss": sft_gpt_oss,
    "sft_tool_calling": sft_tool_calling,
    "sft_visual_chat": sft_visual_chat,
    "scripts/dpo": dpo_script,
    "dpo_reduce_hallucinations": dpo_reduce_hallucinations,
    "mpo_visual_preferences": mpo_visual_preferences,
    "scripts/kto": kto_script,
    "scripts/reward": reward_script,
}
