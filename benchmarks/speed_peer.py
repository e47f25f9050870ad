"""Times TRL's rounds. `speed.py` runs it with the right TRL on the path."""

import tempfile
import time
from typing import Any

import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.caller import CALLS, weather
from benchmarks.workloads import KL_COEF, WARM_UP_TOKENS, Workload, free_reward, peer_settings


class Clock(transformers.TrainerCallback):
    """One record per round. It also times the calls to `generate`, and keeps the first round short."""

    def __init__(self, model: Any, stop_id: int | None) -> None:
        self.rounds: list[dict] = []
        self._rows: list[int] = []  # of each call to `generate`: all but the first are of episodes that called a tool
        self._tokens, self._sampling, self._started = 0, 0.0, time.perf_counter()
        self._generate, self._stop_id, model.generate = model.generate, stop_id, self.generate

    def generate(self, **options: Any) -> Any:
        started, config = time.perf_counter(), options["generation_config"]
        wanted, config.max_new_tokens = config.max_new_tokens, config.max_new_tokens if self.rounds else WARM_UP_TOKENS
        output = self._generate(**options)
        config.max_new_tokens = wanted
        new = getattr(output, "sequences", output)[:, options["input_ids"].shape[1] :].tolist()
        self._tokens += sum(row.index(self._stop_id) + 1 if self._stop_id in row else len(row) for row in new)
        self._rows.append(len(new))
        self._sampling += time.perf_counter() - started
        return output

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        counts = {"tokens": self._tokens, "calls": sum(self._rows[1:])}
        self.rounds.append({"seconds": now - self._started, **counts, "sample": self._sampling})
        self._tokens, self._sampling, self._started, self._rows = 0, 0.0, now, []


def time_rounds(workload: Workload, rows: list[dict], device: str) -> list[dict]:
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind = transformers.AutoModelForImageTextToText if workload.picture else AutoModelForCausalLM
    model = kind.from_pretrained(workload.model, dtype=torch.float32)
    clock = Clock(model, None if workload.ppo else tokenizer.eos_token_id)  # its PPO samples on to the last token
    if workload.picture:
        tokenizer = transformers.AutoProcessor.from_pretrained(workload.model, padding_side="left")
        for tower in (model.model.vision_model, model.model.connector):  # as ours are
            tower.requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        shared = peer_settings(folder, device) | {
            "per_device_train_batch_size": workload.prompts * workload.group_size // workload.peer_micro_batches,
            "gradient_accumulation_steps": workload.peer_micro_batches,
        }
        make_trainer = _ppo if workload.ppo else _distillation if workload.teacher else _grpo
        make_trainer(workload, rows, model, tokenizer, clock, shared).train()
    return clock.rounds[1:]


def _grpo(workload: Workload, rows: list[dict], model: Any, tokenizer: Any, clock: Clock, shared: dict) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        num_generations=workload.group_size,
        max_completion_length=workload.new_tokens,
        max_steps=len(rows) // workload.prompts,
        beta=KL_COEF,
        router_aux_loss_coef=0.0,  # ours has none by default
        disable_dropout=True,
        shuffle_dataset=False,
        pad_to_multiple_of=None,
        max_tool_calling_iterations=CALLS,
        model_init_kwargs={"dtype": "float32"},
        **shared,
    )
    tools = [weather] if workload.tool else None
    if tools:
        from trl.chat_template_utils import qwen3_template

        tokenizer.response_template = qwen3_template  # the calls are in that format
    return GRPOTrainer(
        model, free_reward, config, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[clock], tools=tools
    )


def _distillation(workload: Workload, rows: list[dict], model: Any, tokenizer: Any, clock: Clock, shared: dict) -> Any:
    from trl import DistillationConfig, DistillationTrainer

    config = DistillationConfig(
        max_completion_length=workload.new_tokens,
        max_steps=len(rows) // workload.prompts,
        beta=1.0,  # reverse KL
        disable_dropout=True,
        shuffle_dataset=False,
        pad_to_multiple_of=None,
        **shared,
    )
    teacher = AutoModelForCausalLM.from_pretrained(workload.teacher, dtype=torch.float32)
    data = Dataset.from_list([row for row in rows for _ in range(workload.group_size)])  # it has no groups
    return DistillationTrainer(model, teacher, config, data, processing_class=tokenizer, callbacks=[clock])


def _ppo(workload: Workload, rows: list[dict], model: Any, tokenizer: Any, clock: Clock, shared: dict) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    config = PPOConfig(
        total_episodes=len(rows),
        response_length=workload.new_tokens,
        num_ppo_epochs=workload.passes,
        kl_coef=KL_COEF,
        num_sample_generations=0,
        **shared,
    )
    reward, critic = (
        AutoModelForSequenceClassification.from_pretrained(workload.model, num_labels=1) for _ in range(2)
    )
    reference = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    data = Dataset.from_list([{"input_ids": tokenizer.encode(row["prompt"])} for row in rows])
    return PPOTrainer(config, tokenizer, model, reference, reward, data, critic, eval_dataset=data, callbacks=[clock])
