"""Training goes on while weights are written and loaded. The tests order events, and none depends on a duration."""

import os
import signal
import threading
from concurrent.futures import wait
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist

from lit_rlhf import UsageError, VLLMSampler
from lit_rlhf.distributed.ranks import Interrupted
from lit_rlhf.distributed.strategy import full_tensor
from lit_rlhf.generation.vllm import folder, transfer
from lit_rlhf.models.writing import StoredTensors
from tests.generation.vllm.common import ADAPTER, largest_gap, make_client, on, roll_out
from tests.generation.vllm.test_runs import saving, settings
from tests.processes.jobs import train
from tests.processes.launch import launch_shared
from tests.rollout.common import assert_goes_on_as

DEADLINE = 20  # Only a test that fails waits for this long.


class Blocking(VLLMSampler):
    def update_weights(self, weights):
        return super().update_weights(weights)


def step_of(path):
    return int(Path(path).name.rpartition("-")[2])


class AroundWrites(L.Callback):
    """Splits the weights into many files, and calls `before_write` for each, in whichever process trains."""

    least_file_bytes = 1

    def setup(self, trainer, module, stage):
        def write(tensors, file):
            self.before_write(trainer, step_of(file.parent))
            folder.write_file(tensors, file)

        self.trained = threading.Condition()
        self.step_of_last_backward = -1
        self.patches = ExitStack()
        self.patches.enter_context(patch.object(folder, "LEAST_FILE_BYTES", self.least_file_bytes))
        self.patches.enter_context(patch.object(transfer, "write_file", write))

    def before_write(self, trainer, step):
        pass

    def wait_for_backward_of(self, step):
        with self.trained:
            has_trained = not step or self.trained.wait_for(lambda: self.step_of_last_backward >= step, DEADLINE)
        assert has_trained, "Training waits."

    def on_after_backward(self, trainer, module):
        with self.trained:
            self.step_of_last_backward = trainer.global_step
            self.trained.notify_all()

    def teardown(self, *_, **__):
        self.patches.close()

    on_exception = teardown


class HoldsWrites(AroundWrites):
    """No file is written until its weights have been through a backward pass. It saves those of every step."""

    def __init__(self, path, dtype="bfloat16"):
        self.path = path
        self.dtype = getattr(torch, dtype)
        if dtype == "float32":  # Of several files, a rank would hold only half.
            self.least_file_bytes = folder.LEAST_FILE_BYTES

    def before_write(self, trainer, step):
        (self.path / f"written-by-{trainer.global_rank}").touch()
        self.wait_for_backward_of(step)

    def on_train_batch_start(self, trainer, module, *_):
        weights = {name: full_tensor(each).to(self.dtype) for name, each in module.policy.model.named_parameters()}
        if trainer.is_global_zero:
            torch.save(weights, self.path / f"{trainer.global_step}.pt")


def assert_got_each_version(server, path):
    expected = [torch.load(path / f"{step}.pt") for step in (0, 2, 4)]
    torch.testing.assert_close(server.loaded, expected, rtol=0, atol=0)
    assert not torch.equal(expected[1]["model.norm.weight"], torch.load(path / "3.pt")["model.norm.weight"])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.lengthy)])
def test_training_goes_on_during_the_write_and_the_run_is_that_of_a_blocking_sync(stand_in, tmp_path, dtype):
    server = stand_in(dtype=dtype)  # In fp32 no cast is made, which would copy the weights in passing.
    found = train(server.name, callbacks=[HoldsWrites(tmp_path, dtype)], **settings(on(server)))
    assert_got_each_version(server, tmp_path)
    expected = train(server.name, **settings(Blocking(server.url)))
    assert_goes_on_as(found, expected)
    assert found["versions"] == [0, 0, 2]
    assert all("time/delivery" in each for each in found["metrics"])
    assert not any("time/delivery" in each for each in expected["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp2"])
def test_two_ranks_each_write_a_part_of_the_right_version_while_they_train(stand_in, tmp_path, strategy):
    server = stand_in(dtype="bfloat16")
    launch_shared(train, server.name, strategy, callbacks=[HoldsWrites(tmp_path)], **settings(on(server)))
    assert_got_each_version(server, tmp_path)
    assert len(list(tmp_path.glob("written-by-*"))) == 2


class HidesTheFolderFromTheSecondRank(HoldsWrites):
    def on_train_start(self, trainer, module):
        is_dir = Path.is_dir
        if trainer.global_rank:
            self.patches.enter_context(patch.object(Path, "is_dir", lambda at: "-step-" not in at.name and is_dir(at)))


@pytest.mark.slow
def test_a_rank_that_cannot_see_the_folder_leaves_its_part_to_the_others(stand_in, tmp_path):
    server = stand_in(dtype="bfloat16")
    hides = HidesTheFolderFromTheSecondRank(tmp_path)
    launch_shared(train, server.name, "fsdp2", callbacks=[hides], **settings(on(server)))
    assert_got_each_version(server, tmp_path)
    assert not (tmp_path / "written-by-1").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize(("lora", "refill_tries"), [(None, 0), (ADAPTER, 0), (None, 1)])
def test_training_goes_on_while_the_server_loads(stand_in, lora, refill_tries):
    server = stand_in()
    options = {"lora": lora, "refill_tries": refill_tries}
    expected = train(server.name, **settings(Blocking(server.url), **options))

    class HoldsLoads(AroundWrites):
        def on_train_start(self, trainer, module):
            def before(path, body):
                weights = body.get("lora_path") or body.get("kwargs", {}).get("weights_path")
                if weights:
                    self.wait_for_backward_of(step_of(weights))
                    held.append(step_of(weights))

            server.before = before

    held = []
    assert_goes_on_as(train(server.name, callbacks=[HoldsLoads()], **settings(on(server), **options)), expected)
    assert held == [0, 2, 4]


def test_a_rank_waits_for_the_disk_before_it_holds_half_of_an_fp32_model(stand_in):
    module = make_client(stand_in())
    sizes = [each.nbytes for each in module.policy.model.parameters()]
    read = []
    read_when_it_waited = []
    has_waited = threading.Event()
    only = StoredTensors.only

    def counted(tensors, names):
        for name, tensor in only(tensors, names):
            read.append(tensor.nbytes)
            yield name, tensor

    def note_the_wait(*arguments, **options):
        read_when_it_waited.append(sum(read[:-1]))  # The last has not been copied yet.
        has_waited.set()
        wait(*arguments, **options)

    def write(tensors, file):
        assert has_waited.wait(DEADLINE)
        folder.write_file(tensors, file)

    with (
        closing(module.collector),
        patch.multiple(folder, LEAST_FILE_BYTES=1, wait=note_the_wait),
        patch.object(transfer, "write_file", write),
        patch.object(StoredTensors, "only", counted),
    ):
        assert largest_gap(module.policy.model, roll_out(module)) < 1e-4
    assert sum(sizes) / 2 - max(sizes) < read_when_it_waited[0] <= sum(sizes) / 2


class FillsTheDisk(AroundWrites):
    def before_write(self, trainer, step):
        if step == 2 and trainer.global_rank == trainer.world_size - 1:
            raise OSError("No space left on device")


def errors_of_all_ranks(*arguments, **options):
    with pytest.raises(UsageError) as raised:
        train(*arguments, **options)
    messages = [str(raised.value)]
    if dist.is_initialized():
        messages *= dist.get_world_size()
        dist.all_gather_object(messages, messages[0])
    return messages


def call(function, *arguments, **options):
    return function(*arguments, **options)


@pytest.mark.parametrize(
    ("strategy", "ahead"),
    [
        pytest.param("single", 1, marks=pytest.mark.lengthy),
        pytest.param("single", 2, marks=pytest.mark.lengthy),
        pytest.param("ddp", 1, marks=pytest.mark.slow),
        pytest.param("zero3", 1, marks=pytest.mark.slow),
    ],
)
def test_a_write_that_fails_on_one_rank_stops_all_and_the_resume_is_exact(stand_in, tmp_path, strategy, ahead):
    server = stand_in()
    run = call if strategy == "single" else launch_shared
    usual = settings(on(server), ahead) | {"max_epochs": 2 + ahead}
    options = saving(tmp_path) | usual
    options["callbacks"].append(FillsTheDisk())
    messages = run(errors_of_all_ranks, server.name, strategy, **options)
    assert all("cannot write weights to its `folder`: No space left on device" in each for each in messages)
    assert 2 not in map(step_of, server.reloads)

    resumed = run(train, server.name, strategy, ckpt_path=tmp_path / "last.ckpt", **usual)
    assert resumed["versions"] == [0] * ahead + [2]
    assert_goes_on_as(resumed, run(train, server.name, strategy, **usual))


class HangsInAWrite(AroundWrites):
    """The writes of the second version hang until `is_free` is set."""

    def __init__(self):
        self.hangs = threading.Event()
        self.is_free = threading.Event()
        self.was_waited_for = False

    def before_write(self, trainer, step):
        if step == 2:
            self.hangs.set()
            if not self.is_free.wait(DEADLINE):
                self.was_waited_for = True
                self.is_free.set()


@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"], ids=["while it trains", "while it waits for the disk"])
def test_a_signal_saves_without_waiting_for_a_write_and_the_resume_is_exact(stand_in, tmp_path, dtype):
    server = stand_in(dtype=dtype)
    expected = train(server.name, **settings(on(server)))

    class Stops(HangsInAWrite):
        def on_train_start(self, *_):
            def signal_and_wait(*arguments, **keywords):
                if self.hangs.is_set():
                    os.kill(os.getpid(), signal.SIGTERM)
                wait(*arguments, **keywords)

            self.patches.enter_context(patch.object(folder, "wait", signal_and_wait))

        def on_after_backward(self, trainer, *_):
            if trainer.global_step == 2:
                assert self.hangs.wait(DEADLINE)
                os.kill(os.getpid(), signal.SIGTERM)

    stops = Stops()
    options = saving(tmp_path) | settings(on(server))
    options["callbacks"].append(stops)
    save = L.Trainer.save_checkpoint

    def save_and_free(*arguments, **keywords):
        save(*arguments, **keywords)
        stops.is_free.set()

    with patch.object(L.Trainer, "save_checkpoint", save_and_free), pytest.raises(Interrupted):
        train(server.name, **options)
    assert not stops.was_waited_for
    assert_goes_on_as(train(server.name, ckpt_path=tmp_path / "last.ckpt", **settings(on(server))), expected)


def test_a_run_that_fails_does_not_wait_for_a_write_and_leaves_no_folder(stand_in, tmp_path):
    server = stand_in(dtype="bfloat16")

    class Fails(HangsInAWrite):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2 and self.hangs.wait(DEADLINE):
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(server.name, callbacks=[fails := Fails()], **settings(on(server)))
    assert not fails.was_waited_for and not list(tmp_path.glob("vllm-weights-*"))
    fails.is_free.set()
    assert len(server.loaded) == 1
