"""The documented `torchrun` command across two hosts, of which one is lost.

By default one case runs, with short time limits. `ALL_HOST_FAULTS=1` runs the others, with the real limits.
"""

import contextlib
import json
import os
import re
import shlex
import sys
import time
from pathlib import Path

import pytest

from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.cli import main
from tests.distributed import scripted_run
from tests.processes.hosts import NAMES, ROOT, cut_link, restore_link, two_hosts, why_not_allowed
from tests.runs import PROMPTS

pytestmark = pytest.mark.slow
on_request = pytest.mark.skipif(not os.environ.get("ALL_HOST_FAULTS"), reason="it takes minutes: set ALL_HOST_FAULTS=1")

DEADLINE = 240  # seconds
STATED_SECONDS = 90
CUT = "cut"
# Each strategy meets each phase, and over the three strategies each phase meets each fault. A name is a host to kill.
FAULTS = {
    "ddp": [(CUT, "sampling"), (NAMES[0], "reward"), (NAMES[1], "training"), (CUT, "save")],
    "zero3": [(NAMES[1], "sampling"), (CUT, "reward"), (NAMES[0], "training"), (NAMES[1], "save")],
    "fsdp2": [(NAMES[0], "sampling"), (NAMES[1], "reward"), (CUT, "training"), (NAMES[0], "save")],
}


@pytest.fixture
def hosts(base, tmp_path, monkeypatch):
    reason = why_not_allowed()
    if reason:
        pytest.skip(reason)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    shared = tmp_path / "shared"
    shared.mkdir()
    monkeypatch.chdir(shared)
    with two_hosts(tmp_path, [shared, base]) as both:
        yield both


def new_run(name, policy, rounds):
    """Return a folder with a config. Its optimizer has a state to resume, and shows a gradient's scale."""
    model = {
        "policy": policy,
        "reward": f"{scripted_run.__name__}.recording_reward",
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.5}},
        "group_size": 4,
        "sampling": {"max_new_tokens": 8},
    }
    data = {"prompts": PROMPTS, "prompts_per_round": 4, "updates_per_round": 2}
    callbacks = [{"class_path": f"{scripted_run.__name__}.Pauses"}]
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
        "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": data},
        "trainer": {"max_epochs": rounds, "accelerator": "cpu", "callbacks": callbacks},
    }
    folder = Path(name).absolute()
    folder.mkdir()
    (folder / "my.yaml").write_text(json.dumps(config))
    return folder


def start(hosts, folder, strategy, *more, devices=1, **environment):
    """Start the manual's command on both hosts, with this strategy and this many processes on each."""
    page = (ROOT / "docs" / "scaling.md").read_text("utf-8")
    command = re.search(r"(?ms)^torchrun .*?(?=\n```)", page)[0].replace("\\\n", "")
    command = command.replace("zero2", strategy).replace(" 8 ", f" {devices} ").replace("$FIRST_NODE", NAMES[0])
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    for index, host in enumerate(hosts):
        host.start([*shlex.split(command.replace("$NODE", str(index))), *more], folder, environment)


def logs(hosts):
    return "".join(f"\n--- {host.name}\n{host.log.read_text()}" for host in hosts)


def wait_until(condition, hosts, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, f"Still waiting after {seconds} s.{logs(hosts)}"
        time.sleep(0.05)


def are_running(hosts):
    return all(host.process.poll() is None for host in hosts)


def exit_codes(hosts, seconds=DEADLINE):
    wait_until(lambda: all(host.process.poll() is not None for host in hosts), hosts, seconds)
    return [host.process.returncode for host in hosts]


def finish(hosts, folder, strategy, **options):
    start(hosts, folder, strategy, **options)
    assert exit_codes(hosts) == [0, 0], logs(hosts)


def start_until_paused(hosts, folder, strategy, phase, round_index, **options):
    start(hosts, folder, strategy, PAUSE=f"{phase} {round_index}", **options)
    paused = folder / scripted_run.PAUSED
    wait_until(lambda: paused.exists() or not are_running(hosts), hosts)
    assert are_running(hosts), logs(hosts)


def break_run(hosts, folder, fault):
    """Bring about a fault in a paused run, check how each host that is left stops, and repair the fault."""
    began = time.monotonic()
    if fault == CUT:
        cut_link(hosts)
    else:
        hosts[NAMES.index(fault)].kill()
    (folder / scripted_run.GO_ON).touch()

    assert 0 not in exit_codes(hosts, STATED_SECONDS), logs(hosts)
    print(f"{fault}: stopped after {time.monotonic() - began:.1f} s")
    for host, other in zip(hosts, reversed(hosts), strict=True):
        if host.name != fault:
            assert re.search(rf"error: Rank \d on {other.name} .*ckpt_path=last", host.log.read_text()), logs(hosts)
    restore_link(hosts)
    (folder / scripted_run.PAUSED).unlink()
    (folder / scripted_run.GO_ON).unlink()


def outcome(folder):
    """Return a run's final weights, and the samples of each round. A round that was sampled twice must agree."""
    samples = {line for file in folder.glob("samples-*") for line in file.read_text().splitlines()}
    checkpoint = read_checkpoint(locate(folder))
    return checkpoint["global_step"], samples, checkpoint["state_dict"]


def assert_same(found, expected, tolerance):
    assert found[:2] == expected[:2]
    assert found[2].keys() == expected[2].keys()
    difference = max(float((found[2][name] - weight).abs().max()) for name, weight in expected[2].items())
    print(f"{len(found[1])} equal samples, and weights that differ by at most {difference:.1e}")
    assert difference <= tolerance


def on_one_process(policy, rounds):
    folder = new_run("one-process", policy, rounds)
    with contextlib.chdir(folder):
        main(["fit", "--config=my.yaml"])
    return outcome(folder)


def test_a_frozen_host_is_waited_for_a_cut_link_stops_both_and_the_same_command_resumes(hosts, base):
    folder = new_run("two-hosts", base, 2)
    start_until_paused(hosts, folder, "fsdp2", "training", 1, SHORT_LIMITS="1")
    with hosts[1].frozen():
        time.sleep(2 * scripted_run.SHORT_SILENCE)
    assert are_running(hosts), logs(hosts)
    break_run(hosts, folder, CUT)
    finish(hosts, folder, "fsdp2")
    assert "version_0/checkpoints/last.ckpt" in hosts[0].log.read_text()
    assert_same(outcome(folder), on_one_process(base, 2), 1e-5)


@on_request
@pytest.mark.parametrize(("strategy", "fault"), [("ddp", NAMES[0]), ("zero3", CUT), ("fsdp2", NAMES[1])])
def test_two_processes_on_each_host_stop_and_resume_too(hosts, base, strategy, fault):
    folder = new_run("two-hosts", base, 2)
    start_until_paused(hosts, folder, strategy, "training", 1, devices=2, SHORT_LIMITS="1")
    break_run(hosts, folder, fault)
    finish(hosts, folder, strategy, devices=2)
    assert_same(outcome(folder), on_one_process(base, 2), 1e-5)
    assert len(list(folder.glob("lightning_logs/version_*"))) == 2
    assert "round 2/2" in hosts[0].log.read_text()
    assert "round 2/2" not in hosts[1].log.read_text()


@on_request
@pytest.mark.parametrize("index", [0, 1])
def test_sigterm_to_one_hosts_torchrun_saves_the_run_on_both(hosts, base, index):
    folder = new_run("two-hosts", base, 2)
    start_until_paused(hosts, folder, "fsdp2", "sampling", 1)
    hosts[index].terminate()
    time.sleep(1)  # torchrun passes the signal on.
    (folder / scripted_run.GO_ON).touch()
    assert exit_codes(hosts, STATED_SECONDS)[0] != 0
    assert "Stopped by SIGTERM at optimizer step 2" in hosts[0].log.read_text()
    assert "was killed" not in logs(hosts)


@on_request
@pytest.mark.parametrize("strategy", FAULTS)
def test_a_run_with_a_fault_in_each_phase_ends_exactly_as_an_unbroken_one(hosts, base, strategy):
    rounds = len(FAULTS[strategy]) + 1
    unbroken = new_run("unbroken", base, rounds)
    finish(hosts, unbroken, strategy)
    assert_same(outcome(unbroken), on_one_process(base, rounds), 1e-5)
    broken = new_run("broken", base, rounds)
    for round_index, (fault, phase) in enumerate(FAULTS[strategy], start=1):
        print(f"{strategy}, during {phase}", end=", ")
        start_until_paused(hosts, broken, strategy, phase, round_index)
        break_run(hosts, broken, fault)
    finish(hosts, broken, strategy)
    assert "Restoring states" in hosts[0].log.read_text()
    assert_same(outcome(broken), outcome(unbroken), 0)


@on_request
def test_shards_are_not_saved_to_a_disk_that_each_host_has_for_itself(hosts, base):
    start(hosts, new_run("two-hosts", base, 1), "fsdp2", "--trainer.default_root_dir=/dev/shm/run")
    assert 0 not in exit_codes(hosts)
    for host in hosts:
        assert "error: Rank 1 does not see the files that rank 0 writes in /dev/shm/run" in host.log.read_text()
