"""The rounds that `speed.py` times, the same for lit_rlhf and its peer."""

import itertools
import json
import resource
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.caller import question
from lit_rlhf.tasks import ReviewOpenings, Shapes

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KL_COEF, LR, WARM_UP_TOKENS = 0.04, 1e-6, 4


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    group_size: int
    new_tokens: int
    peer_micro_batches: int = 1  # our side works out its own
    shots: int | None = None  # worked examples before a GSM8K question; None for review openings
    passes: int = 1
    ppo: bool = False
    config: dict | None = None  # of a random model, which takes the place of `model` and keeps its tokenizer
    tool: bool = False
    teacher: str | None = None  # for distillation
    picture: tuple[int, int] | None = None  # the size of each prompt's


# Qwen3.5's layers, three of linear attention to one of full, and Qwen3-MoE's. Each has about 100 million parameters.
_WIDTHS = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
HYBRID = _WIDTHS | {"model_type": "qwen3_5_text", "num_hidden_layers": 16, "intermediate_size": 1792}
HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
EXPERTS = _WIDTHS | {"model_type": "qwen3_moe", "num_hidden_layers": 8, "moe_intermediate_size": 192}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}

WORKLOADS = {
    "short": Workload(GPT2, 4, 8, 24),
    "maths": Workload(SMOL, 2, 8, 192, peer_micro_batches=4, shots=0),
    "long": Workload(SMOL, 2, 8, 64, peer_micro_batches=4, shots=3),
    "ppo": Workload(GPT2, 32, 1, 24, passes=2, ppo=True),
    "hybrid": Workload(SMOL, 2, 8, 128, peer_micro_batches=4, shots=0, config=HYBRID),
    "moe": Workload(SMOL, 2, 8, 128, peer_micro_batches=4, shots=0, config=EXPERTS),
    "tools": Workload(SMOL, 2, 8, 256, peer_micro_batches=4, tool=True),
    "distill": Workload(SMOL, 2, 8, 64, peer_micro_batches=4, shots=0, teacher=LARGER_SMOL),
    "distill1": Workload(SMOL, 16, 1, 64, peer_micro_batches=4, shots=0, teacher=LARGER_SMOL),
    "images": Workload(SMOL_VLM, 2, 8, 32, peer_micro_batches=4, picture=(1024, 256)),
    "photos": Workload(SMOL_VLM, 2, 8, 32, peer_micro_batches=4, picture=(1024, 768)),
}


def build_model(workload: Workload, folder: str) -> None:
    """Saves the seeded model of a workload's `config`, for both sides to load."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.AutoConfig.for_model(
        **workload.config, **tokens, vocab_size=len(tokenizer), tie_word_embeddings=True
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prompts(workload: Workload, rounds: int, gsm8k: str) -> list[dict]:
    """Rows for a light warm-up round, and then for the timed ones."""
    count = workload.prompts * rounds
    if workload.tool:
        return [{"prompt": [question(number)[1]]} for number in range(workload.prompts + count)]
    if workload.picture:
        asked, shapes = [{"role": "user", "content": "Describe this picture in detail."}], Shapes()
        pictures = [[]] * workload.prompts + [[shapes[at]["image"].resize(workload.picture)] for at in range(count)]
        return [{"prompt": asked, "images": each} for each in pictures]
    if workload.shots is None:
        openings = itertools.cycle(row if isinstance(row, str) else row["prompt"] for row in ReviewOpenings("train"))
        return [{"prompt": text} for text in itertools.islice(openings, workload.prompts + count)]
    problems = _gsm8k(gsm8k)
    rows = [[{"role": "user", "content": "Hello"}]] * workload.prompts
    for index in range(count):
        *shots, asked = problems[index * (workload.shots + 1) : (index + 1) * (workload.shots + 1)]
        turns = [(role, shot[key]) for shot in shots for role, key in (("user", "question"), ("assistant", "answer"))]
        rows.append([{"role": role, "content": text} for role, text in [*turns, ("user", asked["question"])]])
    return [{"prompt": messages} for messages in rows]


def _gsm8k(source: str) -> list[dict]:
    if Path(source).is_file():
        return [json.loads(line) for line in Path(source).read_text().splitlines()]
    import datasets

    return datasets.load_dataset(source, "main", split="test").to_list()


def free_reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Costs nothing and never ties."""
    return [float(index) for index in range(len(completion_ids))]


def peer_settings(folder: str, device: str) -> dict:
    """TRL's, where its defaults differ from what our side is given."""
    return {
        "output_dir": folder,
        "learning_rate": LR,
        "max_grad_norm": 1.0,
        "temperature": 1.0,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": device == "cpu",
        "optim": "adamw_torch_fused",
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def peak_bytes(device: str) -> int:
    return (
        torch.cuda.max_memory_allocated()
        if device == "cuda"
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
