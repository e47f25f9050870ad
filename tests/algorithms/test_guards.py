"""Wrong settings, non-finite numbers, runaway steps and lack of memory."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_rlhf import GRPO, PPO, Episode, Sampling, UsageError
from lit_rlhf.callbacks import ExportCallback
from tests.algorithms.common import Scripted, Witness, weights_of
from tests.runs import fit, make_data, make_module, sgd
from tests.tiny import make_model


class Moves(L.Callback):
    """Notes, for each optimizer step, whether any weight changed."""

    def on_train_start(self, trainer, module):
        self.moved = []
        self.last = weights_of(module)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            before = self.last
            self.last = weights_of(module)
            self.moved.append(any(not torch.equal(before[name], now) for name, now in self.last.items()))


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"group_size": 1}, {}, "`group_size` must be at least 2"),
        ({"sampling": Sampling(temperature=0)}, {}, "`sampling.temperature` must be above 0"),
        ({"sampling": {"max_tokens": 8}}, {}, "`sampling`.*max_tokens"),
        ({"sampling": Sampling(max_new_tokens=256)}, {}, "`max_new_tokens` is 256.*context of 256"),
        ({"val_sampling": Sampling(max_new_tokens=300)}, {}, "`max_new_tokens` is 300"),
        ({}, {"prompts": ["a" * 249]}, "249 tokens.*context less `max_new_tokens` allows 248"),
        ({}, {"updates_per_round": 13}, "`updates_per_round` is 13.*12 completions"),
        ({"advantage": "gae"}, {}, "`advantage` is 'gae'"),
        ({"kl_coef": -0.1}, {}, "`kl_coef`"),
        ({"kl_to": "sampler", "kl_in": "reward"}, {}, "`kl_to: sampler`"),
        ({"dual_clip": 0.5}, {}, "`dual_clip`"),
        ({"lr_multipliers": {"nowhere": 2.0}}, {}, "`lr_multipliers`.*nowhere"),
        ({"importance_cap": 2.0, "sampler": Scripted([3])}, {}, "`importance_cap` needs"),
        ({"sampler": Scripted(Episode(ids=[]))}, {}, "`sampler`.*empty episode"),
        ({}, {"prompts": ["ab"], "prompts_per_round": 0}, "`prompts_per_round`"),
    ],
)
def test_a_wrong_setting_stops_before_training_and_is_named(settings, data, message):
    witness = Witness()
    with pytest.raises(UsageError, match=message):
        fit(make_module(**settings), make_data(**data), callbacks=[witness])
    assert not witness.steps


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_misspelt_key_is_named(algorithm):
    with pytest.raises((TypeError, UsageError), match="kl_coeff"):
        make_module(algorithm, kl_coeff=0.1)


@pytest.mark.parametrize("setting", ["policy", "reference", "critic", "tokenizer"])
def test_a_misspelt_model_name_is_named_with_its_setting(tmp_path, setting):
    with pytest.raises(UsageError, match=f"`{setting}`: cannot load .*modle"):
        fit(make_module(PPO, **{setting: str(tmp_path / "modle")}))


def test_a_prompt_and_completion_may_fill_the_context_exactly():
    policy = make_model("gpt2", vocab_size=16, max_position_embeddings=12)
    experience = fit(make_module(PPO, policy), make_data(["abcd"])).rounds[0]
    assert experience.lengths.max() == 8


class Poisoned(GRPO):
    """Its bad steps have a non-finite loss or gradient in their first micro-batch."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        bad = self.global_step in self.bad_steps and batch_idx % self.trainer.accumulate_grad_batches == 0
        return self.poison(loss) if bad else loss


POISONS = {
    "nan loss": lambda loss: loss * torch.nan,
    "infinite loss with a finite gradient": lambda loss: loss + torch.inf,
    "finite loss with an infinite gradient": lambda loss: loss + (loss - loss.detach()).sqrt(),
}


@pytest.mark.parametrize("poison", POISONS)
def test_a_non_finite_step_never_reaches_the_weights(poison):
    trainer = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    module = make_module(Poisoned, weight_decay=0.1)
    moves = Moves()
    module.bad_steps = {1}
    module.poison = POISONS[poison]
    with pytest.warns(UserWarning, match="non-finite loss or gradient was skipped"):
        run = fit(module, make_data(epochs_per_round=3), callbacks=[moves], **trainer)
    assert moves.moved == [True, False, True]
    assert all(weight.isfinite().all() for weight in moves.last.values())
    assert run.metrics[0]["optimizer/skipped"] == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("ignore:A step with a non-finite")
def test_a_run_that_is_never_finite_stops():
    module = make_module(Poisoned, kl_coef=0.0)
    module.bad_steps = range(30)
    module.poison = POISONS["nan loss"]
    with pytest.raises(FloatingPointError, match="25 steps in a row.*`lr`"):
        fit(module, make_data(prompts_per_round=1, epochs_per_round=30))


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_early_stop_skips_the_rest_of_the_round_only(algorithm):
    def moved(limit):
        module = make_module(algorithm, optimizer=sgd, early_stop_kl=limit)
        moves = Moves()
        fit(module, make_data(epochs_per_round=3), callbacks=[moves], max_epochs=2, accumulate_grad_batches=2)
        return moves.moved

    assert moved(1e-5) == [True, False, False] * 2
    assert moved(10.0) == [True] * 6


def test_the_ratio_guard_skips_one_step_and_the_round_goes_on():
    class Stale(GRPO):
        def training_step(self, batch, batch_idx):
            shift = {1: 1.0, 2: 0.5}.get(self.global_step, 0.0)  # ratios of 2.7 and 1.6
            return super().training_step(batch.replace(old_logprobs=batch.old_logprobs - shift), batch_idx)

    moves = Moves()
    fit(make_module(Stale, lr=1e-5, max_ratio=2.0), make_data(epochs_per_round=4), callbacks=[moves])
    assert moves.moved == [True, False, True, True]


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("phase", "setting"),
    [
        ("sampling", "cache_tokens"),
        ("scoring", "batch_size"),
        ("preparing", "micro_batch_tokens"),
        ("training", "micro_batch_tokens"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_change(monkeypatch, phase, setting):
    def reward(completions):
        if phase == "scoring":
            run_out_of_memory()
        return [0.0] * 12

    module = make_module(reward=reward)
    if phase == "sampling":
        module.verify_fast_paths()
        monkeypatch.setattr(module, "verify_fast_paths", lambda: None)
        monkeypatch.setattr(module.sampler, "on_forward", run_out_of_memory)
    elif phase == "preparing":
        monkeypatch.setattr(module, "prepare", run_out_of_memory)
    elif phase == "training":
        monkeypatch.setattr(module, "evaluate", run_out_of_memory)
    with pytest.raises(Exception, match=f"(?s)out of memory.*while {phase}.*`{setting}`") as caught:
        fit(module)
    assert str(caught.value).count("Memory ran out") == 1


@pytest.mark.parametrize(
    ("phase", "where"),
    [
        ("loading", "lit_rlhf.models.opening.open_model"),
        ("saving", "torch.save"),
        ("exporting", "transformers.PreTrainedModel.save_pretrained"),
    ],
)
def test_running_out_of_memory_outside_a_round_names_the_phase(monkeypatch, tmp_path, phase, where):
    monkeypatch.setattr(where, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError, match=f"Memory ran out while {phase}.*`(lora|adapter)`"):
        fit(make_module(), callbacks=[ExportCallback()], default_root_dir=tmp_path, enable_checkpointing=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"limit_train_batches": 1, "accumulate_grad_batches": 2}, "limit_train_batches"),
        ({"limit_train_batches": 0.5, "accumulate_grad_batches": 2}, "limit_train_batches"),
        ({"callbacks": [GradientAccumulationScheduler({1: 2})]}, "GradientAccumulationScheduler"),
    ],
)
def test_trainer_settings_that_would_cut_a_step_are_refused(options, named):
    with pytest.raises(UsageError, match=named):
        fit(make_module(), **options)
