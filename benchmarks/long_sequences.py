"""Compares the memory plan with the peak of a real round of GRPO on the CPU, for a short and a long sequence.

    python -m benchmarks.long_sequences [--tokens 20000 --memory 2]

Each round runs in a new process, whose largest resident size is the measured peak. The run is told that its host has
`--memory` gigabytes, as a container's limit would tell it, and chooses by itself how to save memory.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import lightning as L
import transformers

from benchmarks.growth import Numbers
from benchmarks.workloads import peak_bytes
from lit_rlhf import GRPO, ExperienceDataModule, Sampling
from lit_rlhf.distributed import hardware

CASES = [(2000, 2.0), (20_000, 8.0), (20_000, 2.0)]  # Each has the tokens of a sequence, and the host's gigabytes.
SAMPLED_SHARE = 0.1  # The rest of a sequence is its prompt, because a CPU samples slowly.


def by_position(completions: list[str]) -> list[float]:
    return [float(index) for index in range(len(completions))]


def compare(tokens: int, gigabytes: float) -> str:
    """Run one round of two completions, and return a line of the table."""
    L.seed_everything(0, verbose=False)
    config = transformers.Qwen3Config(
        vocab_size=1000,
        eos_token_id=None,  # Every completion then has the full length.
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        max_position_embeddings=tokens,
    )
    new_tokens = int(SAMPLED_SHARE * tokens)
    sampling = Sampling(max_new_tokens=new_tokens)
    policy = transformers.AutoModelForCausalLM.from_config(config)
    module = GRPO(policy, by_position, tokenizer=Numbers(), sampling=sampling, group_size=2, kl_coef=0.1)
    data = ExperienceDataModule(["7 " * (tokens - new_tokens)], prompts_per_round=1, updates_per_round=1)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, **quiet)  # type: ignore[arg-type]
    started = time.process_time()
    with patch.object(hardware, "total_host_bytes", lambda: gigabytes * 1e9):
        trainer.fit(module, datamodule=data)

    plan = module.memory_plan
    assert plan is not None and trainer.callback_metrics["completion/length"] == new_tokens
    planned = plan.peak.host
    measured = peak_bytes("cpu")
    saving = "checkpointing and tiles" if plan.expects_tiles else "nothing"
    cells = [
        f"{tokens:,}",
        f"{gigabytes:g} GB",
        saving,
        f"{planned / 1e9:.2f} GB",
        f"{measured / 1e9:.2f} GB",
        f"{planned / measured - 1:+.0%}",
        f"{time.process_time() - started:.0f} s",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, help="run only this length")
    parser.add_argument("--memory", type=float, default=2.0, help="the host's gigabytes for that run")
    options = parser.parse_args()
    cases = [(options.tokens, options.memory)] if options.tokens else CASES
    print("| Tokens | Host | Saves memory by | Plan | Measured peak | Plan against it | CPU time |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in cases:
            print(pool.submit(compare, *case).result(timeout=1800), flush=True)


if __name__ == "__main__":
    main()
