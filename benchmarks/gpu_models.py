"""The runs of `gpu_check`: which one a part takes on a card, and the folder of random weights that it loads."""

import asyncio
import gc
import random
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch
import transformers

from benchmarks.gpu_card import Card
from benchmarks.growth import Numbers
from benchmarks.workloads import KL_COEF, free_reward
from lit_rlhf import GRPO, Environment, ExperienceDataModule, LoRA, Sampling, Step
from lit_rlhf._patches.console import without_trainer_messages
from lit_rlhf._patches.transformers import quietly
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.plan import make_plan
from lit_rlhf.rewards import RewardModel
from lit_rlhf.tasks import Shapes
from tests.environments.common import call, chatml_tokenizer
from tests.images.common import make_processor, question


def _shape(family: str, layers: int, hidden: int, intermediate: int, heads: int, key_heads: int, **more: Any) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 2**17}
    return {"model_type": family, "vocab_size": 151936, "tie_word_embeddings": True, **sizes, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "Qwen2.5-0.5B": _shape("qwen2", 24, 896, 4864, 14, 2),
    "Qwen2.5-1.5B": _shape("qwen2", 28, 1536, 8960, 12, 2),
    "Qwen2.5-7B": _shape("qwen2", 28, 3584, 18944, 28, 4, vocab_size=152064, tie_word_embeddings=False),
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, 16, 8, head_dim=128),
    "Qwen3-4B": _shape("qwen3", 36, 2560, 9728, 32, 8, head_dim=128),
    "Qwen3-30B-A3B, 2 layers": _shape("qwen3_moe", 2, 2048, 6144, 32, 4, head_dim=128, **_EXPERTS),
    "Qwen3-VL-2B, 6 layers": _shape("qwen3_vl_text", 6, 2048, 6144, 16, 8, head_dim=128),
}
_TOWER = {"depth": 6, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 16}
_TOY_MODEL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 1000}
_TOY_MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TOY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
_FULLEST = 0.92  # A run that the plan expects to take more of the card than this has no room for the plan's errors.
_SMALL_MICRO_BATCH = 2048
_CALL_TOKENS = 16  # Each of these tokens spells a whole tool call, so that a random model makes calls.


@dataclass(frozen=True, kw_only=True)
class Run:
    """A GRPO run on a model of a published shape, with random weights.

    Attributes:
        content: "numbers" keeps the model's vocabulary, with ids for text. The others have a character tokenizer.
        mean_tokens: Under "numbers", one token in this many is a stop token, so the lengths are geometric.
        options: Further options of the module.
    """

    model: str
    lora: bool = False
    content: Literal["numbers", "chat", "tools", "environment", "agent", "images"] = "numbers"
    prompts: int = 8
    group_size: int = 8
    prompt_tokens: int = 300
    mean_tokens: int = 100
    new_tokens: int = 256
    rounds: int = 2
    rounds_ahead: int = 0
    has_reward_model: bool = False
    precision: str | None = None
    is_toy: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.model + " with LoRA" * self.lora + ", at toy size" * self.is_toy

    def at_toy_size(self) -> "Run":
        new_tokens = 256 if self.content in ("tools", "environment", "agent") else 24
        sizes = {"prompts": min(self.prompts, 2), "group_size": min(self.group_size, 4), "prompt_tokens": 10}
        return replace(self, is_toy=True, mean_tokens=10, new_tokens=new_tokens, **sizes)


def candidates(part: str, card: Card) -> list[Run]:
    """Return the runs that a part may take, largest first."""
    small = Run(model="Qwen2.5-0.5B")
    # The KV cache of 512 completions of this length would fit on no card.
    overflowing = Run(model="Qwen3-0.6B", prompts=64, prompt_tokens=50, new_tokens=4096, options={"kl_coef": 0})
    experts = Run(model="Qwen3-30B-A3B, 2 layers", prompts=64, prompt_tokens=50, mean_tokens=30, new_tokens=64)
    long_tokens = 32768 if card.is_large else 8192
    long = replace(small, content="environment", prompts=1, group_size=4, new_tokens=long_tokens)
    timed = Run(model="", prompts=16, mean_tokens=300, new_tokens=1024)
    if card.is_large:
        timed = Run(model="", prompts=64, mean_tokens=600, new_tokens=2048)
    scored = replace(small, content="chat", rounds=3, rounds_ahead=1, has_reward_model=True)
    runs = {
        "full_cache": [overflowing, replace(overflowing, model="Qwen2.5-0.5B")],
        "tools": [replace(small, content="tools", new_tokens=2048)],
        "agent": [replace(small, content="agent", new_tokens=4096)],
        "experts": [experts, replace(experts, lora=True)],
        "long": [replace(long, options={"cache_tokens": 5 * long_tokens // 4})],
        "images": [Run(model="Qwen3-VL-2B, 6 layers", content="images", new_tokens=64)],
        "fp16": [replace(small, precision="16-mixed")],
        "reward_model": [scored],
        "round": [replace(timed, model=model) for model in ("Qwen2.5-1.5B", "Qwen2.5-0.5B")],
        "lora_round": [replace(timed, model=model, lora=True) for model in ("Qwen2.5-7B", "Qwen3-4B", "Qwen2.5-1.5B")],
    }
    return runs[part]


def choose(runs: list[Run], card: Card, scratch: Path) -> Run | None:
    """Return the first run that fits the card, its host and its disk, by the memory plan.

    A run whose micro-batches would be too small to keep a GPU busy gives way to the next one, if there is one.
    """
    if not card.is_gpu:
        return runs[0].at_toy_size()
    for run in runs:
        job = weightless_job(run, card, scratch)
        plan = make_plan(job)
        file_bytes = 2 * sum(model.parameters for model in (job.policy, *job.reward_models))
        fits = plan.fits and plan.peak.device <= _FULLEST * card.gpu_bytes and file_bytes < card.disk_bytes
        if fits and (plan.budget.tokens >= _SMALL_MICRO_BATCH or run is runs[-1]):
            return run
    return None


def weightless_job(run: Run, card: Card, scratch: Path) -> Job:
    """Return the run as `lit-rlhf plan` sees it. The command itself needs jsonargparse, which may be missing."""
    module, data = build(run, scratch)
    module.networks.without_weights = True
    with without_trainer_messages():  # fp16 takes the same memory as bf16.
        trainer = L.Trainer(accelerator="cpu", precision="bf16-mixed", logger=False, enable_checkpointing=False)
    module.trainer = trainer
    data.trainer = trainer
    data.attach(module)
    return module.describe_job(card.hardware, data.workload(module))


def build(run: Run, scratch: Path) -> tuple[GRPO, ExperienceDataModule]:
    """Return the run's module and data. This writes its models' folders, all but their weights."""
    policy_folder, reward_folder = _folders(run, scratch)
    options = {"group_size": run.group_size, "sampling": Sampling(max_new_tokens=run.new_tokens), "kl_coef": KL_COEF}
    if run.content == "numbers":
        options["tokenizer"] = Numbers()
    if run.content == "tools":
        options |= {"tools": [_look_up_tool(run.new_tokens // 8)], "max_turns": 4}
    if run.content == "environment":
        options |= {"environment_factory": partial(Talker, run.new_tokens // 7), "max_turns": 7}
    if run.content == "agent":
        options["agent"] = partial(branching_agent, reply_tokens=run.new_tokens // 32)
    if run.lora:
        options["lora"] = LoRA()
    _write_outline(run, policy_folder)
    reward = free_reward
    if run.has_reward_model:
        _write_outline(run, reward_folder, num_labels=1, pad_token_id=0)
        reward = RewardModel(str(reward_folder))
    module = GRPO(str(policy_folder), reward, seed=0, **options | run.options)
    data = ExperienceDataModule(_rows(run), prompts_per_round=run.prompts, rounds_ahead=run.rounds_ahead)
    return module, data


def write_weights(run: Run, card: Card, scratch: Path) -> None:
    """Give the run's folders random bf16 weights, as a download has them. The GPU draws them, which spares the host."""
    policy_folder, reward_folder = _folders(run, scratch)
    classes = {policy_folder: transformers.AutoModelForCausalLM}
    if run.content == "images":
        classes[policy_folder] = transformers.AutoModelForImageTextToText
    if run.has_reward_model:
        classes[reward_folder] = transformers.AutoModelForSequenceClassification
    for folder, model_class in classes.items():
        if any(folder.glob("*.safetensors")):
            continue
        torch.manual_seed(0)
        with torch.device(card.device):
            model = model_class.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
        with quietly():
            model.save_pretrained(folder, max_shard_size="2GB")
        del model
    free_memory(card)


def free_memory(card: Card) -> None:
    if card.is_gpu:
        gc.collect()
        torch.cuda.empty_cache()


def _folders(run: Run, scratch: Path) -> tuple[Path, Path]:
    """Return the folders of the run's policy and of its reward model."""
    name = f"{run.model.partition(',')[0]}-{run.content}"
    return scratch / name, scratch / f"{name}-reward"


def _write_outline(run: Run, folder: Path, **more: int) -> None:
    """Write a model's config, and its tokenizer or processor."""
    settings = MODELS[run.model] | more
    if run.is_toy:
        settings |= _TOY_MODEL
        if "num_experts" in settings:
            settings |= _TOY_EXPERTS
    if run.content == "images":
        _write_multimodal_outline(settings, folder, is_toy=run.is_toy)
        return
    if run.content == "numbers":
        settings["eos_token_id"] = list(range(0, settings["vocab_size"], run.mean_tokens))
    else:
        tokenizer = chatml_tokenizer()
        if run.content == "tools":
            tokenizer.add_tokens([call("look_up", page=page) for page in range(_CALL_TOKENS)])
        tokenizer.save_pretrained(folder)
        settings |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    transformers.AutoConfig.for_model(**settings).save_pretrained(folder)


def _write_multimodal_outline(text_settings: dict, folder: Path, *, is_toy: bool) -> None:
    processor = make_processor("qwen3_vl")
    pixels = {"shortest_edge": 32**2, "longest_edge": 1024**2}
    processor.image_processor = type(processor.image_processor)(patch_size=_TOWER["patch_size"], size=pixels)
    processor.save_pretrained(folder)
    token_id = processor.tokenizer.convert_tokens_to_ids
    tower = _TOWER | {"out_hidden_size": text_settings["hidden_size"], "deepstack_visual_indexes": [0]}
    sections = [24, 20, 20]  # These are the rotary frequencies for an image's time, height and width.
    if is_toy:
        tower |= _TOY_TOWER
        sections = [4, 2, 2]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections}
    text = text_settings | {"vocab_size": len(processor.tokenizer), "rope_parameters": rope}
    config = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=tower,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    config.save_pretrained(folder)


class Talker(Environment):
    """Answers every turn with the same number of characters."""

    def __init__(self, characters: int) -> None:
        self._characters = characters

    def reset(self) -> None:
        pass

    def step(self, message: str) -> Step:
        return Step("x" * self._characters)


async def branching_agent(base_url: str, api_key: str, model: str, prompt: list[dict], reply_tokens: int) -> str:
    """Extend a conversation in two ways at once, and then go on from a summary."""
    import aiohttp

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}, raise_for_status=True) as session:

        async def ask(history: list[dict], text: str) -> list[dict]:
            messages = [*history, {"role": "user", "content": text}]
            request = {"model": model, "messages": messages, "max_tokens": reply_tokens}
            async with session.post(f"{base_url}/chat/completions", json=request) as response:
                return [*messages, (await response.json())["choices"][0]["message"]]

        history = await ask([], prompt[0]["content"])
        branches = await asyncio.gather(ask(history, "go on"), ask(history, "sum up"))
        answered = await ask([], branches[1][-1]["content"][:reply_tokens] + " so")
        return answered[-1]["content"]


def _look_up_tool(longest_reply: int) -> Any:
    def look_up(page: int) -> str:
        """Returns a page of the manual.

        Args:
            page: Its number.
        """
        return "x" * (longest_reply * (page + 1) // _CALL_TOKENS)

    return look_up


def _rows(run: Run) -> list[dict]:
    chance = random.Random(0)
    rows = []
    for number in range(run.rounds * run.prompts):
        if run.content == "numbers":
            prompt: Any = " ".join(str(chance.randrange(1000)) for _ in range(run.prompt_tokens))
        elif run.content == "images":
            longest_side = 96 if run.is_toy else 1024
            size = (chance.randint(64, longest_side), chance.randint(64, longest_side))
            prompt = [question(Shapes()[number]["image"].resize(size), "count the shapes")]
        else:
            prompt = [{"role": "user", "content": "".join(chance.choices("abcdefgh ", k=run.prompt_tokens))}]
        rows.append({"prompt": prompt})
    return rows
