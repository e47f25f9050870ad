"""Prompt selection: first on scores alone, against counts and exact means, and then in whole runs."""

import io
import itertools
import json
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import datasets
import pytest
import torch

from lit_rlhf import GRPO, PPO, Episode, Sample, Sampling, Source, UsageError
from lit_rlhf.data.selection import MIN_PROBABILITY, PromptSelector
from lit_rlhf.environments import Environment, Step
from lit_rlhf.formats import streams
from lit_rlhf.modules.sampling import SampleObserver
from lit_rlhf.types import Score
from tests.checkpoints.common import messages
from tests.cli.common import run
from tests.environments.common import Dice, make_agent, says
from tests.processes.jobs import SaveEachStep, train
from tests.processes.launch import launch_shared
from tests.reading.common import json_lines, opened
from tests.rollout.common import Remote, assert_goes_on_as
from tests.rollout.test_stops import stop, terminate
from tests.runs import fit, make_data, make_module, make_trainer, never_ties, sgd

# On scores alone


def is_solved(score):
    return score.reaches(None, 1)


def sample_of(prompt, total):
    """A total of None stands for a reward that has failed."""
    score = Score(total=total, terms={"right": total}, failures={"right": "down"} if total is None else {})
    return Sample(prompt=prompt, episode=Episode(ids=[0]), text="", score=score)


class Simulation:
    """Draws rounds, and scores each completion 1 with the chance that `pass_rate` gives its prompt."""

    def __init__(self, prompts, pass_rate, seed=0, **options):
        self.data = opened(prompts, **options)
        self.selector = PromptSelector(["right"])
        self.pass_rate = pass_rate
        self.seed = seed
        self.random = random.Random(seed)
        self.logged = []
        self.selected = []

    def group_of(self, prompt):
        rate = self.pass_rate(prompt.text)
        totals = [rate and float(self.random.random() < rate) for _ in range(4)]
        return [sample_of(prompt, total) for total in totals]

    def rounds(self, count, size=16, adaptive=True):
        drawn = []
        for _ in range(count):
            prompts = self.selector.take(self.data, self.selector.cursor, size, seed=self.seed, adaptive=adaptive)
            groups = [self.group_of(prompt) for prompt in prompts]
            self.selected.append(fmean(sample.score.total or 0 for group in groups for sample in group))
            self.logged.append(self.selector.estimate_uniform_rewards(groups).get("reward/mean", self.selected[-1]))
            self.selector.record(groups, None, is_solved)
            drawn += [prompt.text for prompt in prompts]
        return drawn


RATES = {"never": 0.0, "half": 0.5, "rarely": 0.1, "always": 1.0, "failing": None}


def named(**counts):
    """Return prompts of equal length, which only their own groups can tell apart."""
    return [f"{kind:8}{number:04}" for kind, count in counts.items() for number in range(count)]


def named_by_length(**counts):
    """Return prompts that are the longer, the later their kind is named."""
    prompts = []
    for place, (kind, count) in enumerate(counts.items()):
        prompts += [prompt + "." * (20 * place + number % 20) for number, prompt in enumerate(named(**{kind: count}))]
    return prompts


def rate_by_name(text):
    return RATES[text.split()[0]]


def kinds(texts):
    return Counter(text.split()[0] for text in texts)


@pytest.mark.parametrize("totals", [[0, 1], [0, 0], [None, None]], ids=["variance", "none", "errors"])
def test_no_prompt_is_skipped_while_all_groups_are_alike(totals):
    prompts = named_by_length(never=20, half=12)
    uniform = [prompt.text for prompt in opened(prompts).training_prompts(0, 160, seed=0)]
    assert Simulation(prompts, rate_by_name).rounds(10, adaptive=False) == uniform
    simulation = Simulation(prompts, None)
    simulation.group_of = lambda prompt: [sample_of(prompt, total) for total in totals]
    assert simulation.rounds(10) == uniform


def test_the_probability_is_that_of_the_documented_formula():
    prompts = named(never=2, rarely=2, half=8) + [prompt + "." for prompt in named(always=8, failing=2)]
    simulation = Simulation(prompts, rate_by_name, shuffle=False)
    outcomes = []
    group_of = simulation.group_of

    def noted(prompt):
        group = group_of(prompt)
        if "failing" not in prompt.text:
            outcomes.append((prompt.text, len({sample.score.total for sample in group}) > 1))
        return group

    def ratio(latest, share):
        return (sum(latest) + 0.5) / (len(latest) * share + 0.5)

    simulation.group_of = noted
    probabilities = set()
    for _ in range(40):
        simulation.rounds(1, size=8)
        share = fmean(differed for _, differed in outcomes[-64:])
        for place, prompt in enumerate(prompts):
            of_stratum = ratio([differed for text, differed in outcomes if len(text) == len(prompt)][-16:], share)
            own = [differed for text, differed in outcomes if text == prompt][-7:]
            expected = min(1, max(1 / 16, of_stratum * ratio(own, min(1, of_stratum * share))))
            candidate = simulation.data.candidate_at(0, place, seed=0)
            assert simulation.selector.history.probability(candidate) == pytest.approx(expected)
            probabilities.add(expected)
    assert {MIN_PROBABILITY, 1} < probabilities


def test_prompts_without_a_signal_are_mostly_skipped_but_all_come_back():
    simulation = Simulation(named(never=30, always=30, half=20), rate_by_name)
    simulation.rounds(60)
    drawn = simulation.rounds(300)
    assert kinds(drawn)["half"] > 0.65 * len(drawn)  # A uniform run has 0.25.
    assert len(set(drawn)) == 80


def as_stream(prompts):
    return datasets.Dataset.from_dict({"prompt": prompts}).shuffle(seed=0).to_iterable_dataset()


@pytest.mark.parametrize(
    "prompts",
    [
        lambda: named_by_length(always=1000, half=1000, never=3000),
        lambda: as_stream(named_by_length(always=1000, half=1000, never=3000)),
        lambda: [Source(named(always=1000, never=3000)), Source(named(half=1000))],
    ],
    ids=["by length", "by length in a stream", "by source"],
)
def test_prompts_are_skipped_in_the_first_pass_if_similar_ones_gave_no_signal(prompts, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_ROWS", 256)
    simulation = Simulation(prompts(), rate_by_name)
    drawn = simulation.rounds(40)
    assert len(set(drawn)) == len(drawn)
    assert kinds(drawn[320:])["half"] > 0.6 * 320  # A uniform run has 0.2.
    assert fmean(simulation.logged[10:]) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("make", [named, named_by_length])
def test_hard_prompts_that_become_solvable_are_drawn_often_again(make):
    simulation = Simulation(make(never=40, half=40), rate_by_name)
    simulation.rounds(60)
    assert kinds(simulation.rounds(20))["never"] < 0.15 * 320
    simulation.pass_rate = lambda text: 0.5
    simulation.rounds(150)
    assert kinds(simulation.rounds(20))["never"] > 0.42 * 320


def test_a_mixture_keeps_its_weights_in_every_round():
    sources = [Source(named(never=10), weight=3), Source(named(half=5, always=15), weight=1)]
    simulation = Simulation(sources, rate_by_name)
    rounds = [kinds(simulation.rounds(1)) for _ in range(100)]
    assert {counts["never"] for counts in rounds} == {12}
    later = sum(rounds[40:], Counter())
    assert later["half"] > 1.5 * later["always"]  # A uniform run has a third as many.
    assert fmean(simulation.logged[10:]) == pytest.approx(0.25 * (5 * 0.5 + 15) / 20, abs=0.01)


@pytest.mark.parametrize(("make", "size"), [(named, 20), (named_by_length, 400)], ids=["seen", "never seen"])
def test_the_logged_reward_is_that_of_all_prompts_and_shows_a_collapse_at_once(make, size):
    prompts = make(always=5 * size, half=size, rarely=2 * size, never=2 * size)
    mean_of_all = fmean(map(rate_by_name, prompts))
    simulations = [Simulation(prompts, rate_by_name, seed) for seed in range(12)]
    for simulation in simulations:
        simulation.rounds(50)
    assert fmean(fmean(each.logged[20:]) for each in simulations) == pytest.approx(mean_of_all, abs=0.015)
    assert fmean(fmean(each.selected[20:]) for each in simulations) < mean_of_all - 0.05

    for simulation in simulations:
        simulation.pass_rate = lambda text: 0.0
        simulation.rounds(5)
    assert fmean(fmean(each.logged[50:]) for each in simulations) == pytest.approx(0, abs=0.06)


def test_a_reward_that_scores_only_some_rows_of_a_stratum_is_estimated_on_those():
    simulation = Simulation(named_by_length(always=3000, half=1000), rate_by_name)
    group_of = simulation.group_of
    simulation.group_of = lambda prompt: (
        [sample_of(prompt, None)] * 4
        if int(prompt.text[8:12]) // 20 % 3 and "always" in prompt.text
        else group_of(prompt)
    )
    simulation.rounds(80)
    assert fmean(simulation.logged[20:]) == pytest.approx((1000 + 0.5 * 1000) / 2000, abs=0.05)


def test_a_large_reward_is_estimated_to_a_percent():
    simulation = Simulation(named(always=12, half=4), None)
    simulation.group_of = lambda prompt: [sample_of(prompt, -1e9 + ("half" in prompt.text) * n * 1e6) for n in range(2)]
    assert kinds(simulation.rounds(8))["half"] > 32
    assert simulation.logged == pytest.approx([-1e9] * 8, rel=0.01)


def test_the_state_takes_eighteen_bytes_for_each_sampled_prompt_and_loads_as_plain_data():
    simulation = Simulation(named(half=5000), rate_by_name)
    sizes = []
    for _ in range(2):
        simulation.rounds(1, size=1000)
        torch.save(simulation.selector.state_dict(), file := io.BytesIO())
        sizes.append(file.tell())
    assert sizes[1] - sizes[0] == pytest.approx(18 * 1000, abs=200)
    loaded = PromptSelector([])
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert loaded.history.counts("any") == simulation.selector.history.counts("any")


def test_a_loaded_state_skips_and_estimates_as_the_saved_one_would_have():
    whole, resumed = (Simulation(named_by_length(always=400, half=200, never=400), rate_by_name) for _ in range(2))
    whole.rounds(10)
    whole.selector.take(whole.data, whole.selector.cursor, 32, seed=0, adaptive=True)  # Two rounds are in flight.
    torch.save(whole.selector.state_dict(), file := io.BytesIO())
    resumed.selector = PromptSelector([], whole.selector.cursor)
    resumed.selector.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.random.setstate(whole.random.getstate())
    assert resumed.rounds(10) == whole.rounds(10)
    assert resumed.logged == whole.logged[10:] != whole.selected[10:]


# In whole runs

WORDS = ["".join(letters) for letters in itertools.product("abc", repeat=2)]


def by_first_letter(prompts, completion_ids):
    """A prompt that begins with a is always solved, one with b never, and the others sometimes."""
    scores = zip(prompts, never_ties(completion_ids), strict=True)
    return [{"a": 1.0, "b": 0.0}.get(prompt[0], score / 2) for prompt, score in scores]


def shuffled_stream():
    rows = datasets.Dataset.from_list([{"prompt": word} for word in WORDS])
    return rows.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=4)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_ROWS", 4)


def settings(prompts=WORDS, reward=by_first_letter, module=None, **data):
    module = {
        "reward": reward,
        "optimizer": sgd,
        "kl_coef": 0.0,
        "sampling": Sampling(max_new_tokens=4),
        **(module or {}),
    }
    data = {"prompts": prompts, "prompt_selection": "adaptive", "updates_per_round": 1, **data}
    return {"module": module, "data": data, "max_epochs": 9, "accumulate_grad_batches": 1}


CASES = {
    "plain": lambda: settings(updates_per_round=2),
    "two rounds ahead": lambda: settings(rounds_ahead=2),
    "refills on a server": lambda: settings(rounds_ahead=1, module={"sampler": Remote(), "refill_tries": 1}),
    "stream": lambda: settings(shuffled_stream(), rounds_ahead=1),
    "mixture": lambda: settings([Source(WORDS[::2], weight=2), Source(WORDS[1::2], weight=1)]),
}


def logged(result, name):
    return [metrics[name] for metrics in result["metrics"]]


@pytest.mark.lengthy
@pytest.mark.parametrize("case", CASES)
def test_a_run_that_skips_prompts_resumes_exactly(base, tmp_path, case):
    whole = train(base, callbacks=[SaveEachStep(tmp_path)], **CASES[case]())
    assert logged(whole, "selection/skipped")[0] == 0 < max(logged(whole, "selection/skipped")[-3:])
    steps = whole["progress"][0]
    for step in (steps // 3, steps // 2, steps - 3):
        resumed = train(base, ckpt_path=tmp_path / f"step-{step}.ckpt", weights_only=True, **CASES[case]())
        assert_goes_on_as(resumed, whole)
        assert logged(resumed, "reward/mean")[-2:] == logged(whole, "reward/mean")[-2:]


@pytest.mark.lengthy
def test_a_round_that_was_saved_unscored_keeps_its_prompts_though_the_history_has_grown(base, tmp_path):
    def signals(prompts, completion_ids, trainer_state):
        if trainer_state.global_step == 5:
            terminate()
        return by_first_letter(prompts, completion_ids)

    signals.__name__ = by_first_letter.__name__
    last = stop(base, tmp_path, **settings(reward=signals, rounds_ahead=2))
    resumed = train(base, ckpt_path=last, **settings(rounds_ahead=2))
    assert resumed["rounds"]
    assert_goes_on_as(resumed, train(base, **settings(rounds_ahead=2)))


@pytest.mark.slow
def test_two_ranks_skip_the_prompts_that_one_does(base):
    assert_goes_on_as(
        launch_shared(train, base, "ddp", **settings(rounds_ahead=1)), train(base, **settings(rounds_ahead=1)), 1e-5
    )


class Drawn(SampleObserver):
    def __init__(self):
        self.groups = []

    def on_samples(self, trainer, module, stage, groups):
        if stage == "train":
            self.groups += groups
        else:
            self.validated = [group[0].prompt.text for group in groups]


@pytest.mark.lengthy
@pytest.mark.parametrize("prompts", [WORDS, shuffled_stream()], ids=["list", "stream"])
def test_the_listed_counts_are_those_of_the_samples_and_validation_is_not_selected(prompts):
    data = make_data(prompts, prompt_selection="adaptive", val_prompts=WORDS)
    module = make_module(reward=by_first_letter, pass_score=0.3, kl_coef=0.0, optimizer=sgd)
    recorder = fit(module, data, callbacks=[drawn := Drawn()], max_epochs=20, check_val_every_n_epoch=20)

    samples = [sample for group in drawn.groups for sample in group]
    expected = {}
    for word in WORDS:
        totals = [sample.score.total for sample in samples if sample.prompt.text == word]
        expected[word] = (len(totals), sum(total >= 0.3 for total in totals))
    assert {row["prompt"]: (row["samples"], row["solved"]) for row in data.sampled_prompts()} == expected
    always = [word for word, (count, solved) in expected.items() if solved == count]
    assert sorted(row["prompt"] for row in data.sampled_prompts("always")) == always and always[:3] == WORDS[:3]
    assert sorted(row["prompt"] for row in data.sampled_prompts("never")) == WORDS[3:6]
    assert sum(group[0].prompt.text[0] == "c" for group in drawn.groups[9:]) >= 25  # A uniform run has 17.

    last = recorder.metrics[-1]
    assert last["reward/mean"] == pytest.approx(last["reward/by_first_letter"])
    assert last["selection/reward"] == pytest.approx(fmean(sample.score.total for sample in samples[-12:]))
    assert drawn.validated == WORDS


@pytest.mark.lengthy
def test_a_uniform_run_hands_its_history_to_an_adaptive_one_unless_the_rewards_or_the_data_change(base, tmp_path):
    train(base, callbacks=[SaveEachStep(tmp_path)], **settings(prompt_selection="uniform") | {"max_epochs": 3})

    def skipped(**options):
        resumed = train(base, ckpt_path=tmp_path / "end-3.ckpt", **settings(**options) | {"max_epochs": 5})
        return max(logged(resumed, "selection/skipped"))

    assert skipped() > 0
    assert skipped(reward=never_ties) == 0
    assert skipped(prompts=[word + "d" for word in WORDS], resume_with_new_data=True) == 0


def solves(letter):
    def right(prompts):
        return [float(prompt[0] == letter) for prompt in prompts]

    return right


@pytest.mark.lengthy
@pytest.mark.parametrize("rounds_ahead", [0, 1])
def test_the_counts_start_again_after_a_resume_with_a_corrected_reward_of_the_same_name(tmp_path, rounds_ahead):
    def solved_in(rounds, ckpt_path=None, **options):
        data = make_data(WORDS, rounds_ahead=rounds_ahead, shuffle=False, prompt_selection="uniform")
        trainer = make_trainer(max_epochs=rounds, callbacks=[SaveEachStep(tmp_path / str(rounds))])
        trainer.fit(make_module(**options), datamodule=data, ckpt_path=ckpt_path)
        assert data.sampled_prompts("unscored") == []
        return {row["prompt"]: row["solved"] / row["samples"] for row in data.sampled_prompts()}

    before = solved_in(3, reward=solves("a"))
    assert before == {word: word[0] == "a" for word in WORDS}
    saved = tmp_path / "3" / "end-3.ckpt"
    assert solved_in(5, saved, reward=solves("a")) == before
    counted = WORDS[3 * rounds_ahead : 6]  # The old reward may have scored the round that was sampled ahead.
    with messages() as said:
        assert solved_in(5, saved, reward=solves("b")) == {word: word[0] == "b" for word in counted}
    assert sum("was solved starts again" in line for line in said) == 1
    assert solved_in(5, saved, reward=solves("a"), pass_score=0) == dict.fromkeys(counted, 1)


def test_rewards_for_different_rows_each_judge_their_own():
    def maths(prompts, completion_ids):
        return [1.0 if prompt[0] == "a" else None for prompt in prompts]

    def code(prompts, completion_ids):
        return [place % 2 if prompt[0] == "b" else None for place, prompt in enumerate(prompts)]

    data = make_data(WORDS, prompts_per_round=9, prompt_selection="adaptive", val_prompts=WORDS[:3])
    with pytest.warns(UserWarning, match="Set `pass_reward`"):
        metrics = fit(make_module(reward=[maths, code], tie_reward="maths"), data).metrics
    assert metrics[0]["val/pass@1"] == 1 and metrics[0]["completion/tied"] == pytest.approx(2 / 3)
    for solved, words in {"always": WORDS[:3], "sometimes": WORDS[3:6], "unscored": WORDS[6:], "never": []}.items():
        assert [row["prompt"] for row in data.sampled_prompts(solved)] == words
    candidates = sorted(data.candidate_at(0, place, seed=0) for place in range(9))
    probabilities = list(map(data.selector.history.probability, candidates))
    assert probabilities == pytest.approx([0.6] * 3 + [1] * 3 + [0.6] * 3)  # 0.6 is (0 + 0.5) / (1/3 + 0.5).


def test_a_second_fit_on_other_prompts_has_no_counts_of_the_first():
    module = make_module(reward=by_first_letter)
    data = make_data(WORDS[:3])
    trainer = make_trainer()
    with pytest.raises(UsageError, match="after a `fit`"):
        data.sampled_prompts()
    trainer.fit(module, datamodule=data)
    data.prompts = WORDS[3:5]
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, datamodule=data)
    assert [(row["prompt"], row["solved"]) for row in data.sampled_prompts()] == [("ba", 0), ("bb", 0)]


def by_topic(topic):
    return [{"easy": 1.0, "hard": 0.0}.get(each, place % 2) for place, each in enumerate(topic)]


def test_each_tasks_reward_counts_its_skipped_prompts():
    rows = [{"prompt": "Go.", "topic": topic, "environment": "echo"} for topic in ("easy", "easy", "easy", "open")]
    rows += [{"prompt": "Go.", "topic": topic, "environment": "dice"} for topic in ("hard", "open")]

    class Silent(Environment):
        def step(self, message):
            return Step(done=True)

    module = make_agent(says("Hi."), by_topic, environment_factory={"echo": Silent, "dice": Silent}, kl_coef=0.0)
    data = make_data(rows, prompts_per_round=6, prompt_selection="adaptive")
    metrics = fit(module, data, max_epochs=12).metrics[4:]
    assert all(each["selection/skipped"] > 0.2 for each in metrics)
    assert fmean(each["train/echo/reward/by_topic"] for each in metrics) == pytest.approx(3.5 / 4, abs=0.05)
    assert fmean(each["train/dice/reward/by_topic"] for each in metrics) == pytest.approx(0.5 / 2, abs=0.05)


def test_an_environment_that_writes_its_own_prompts_has_none_skipped():
    module = make_agent(says("Hi."), None, environment_factory=Dice, kl_coef=0.0, max_turns=2)
    metrics = fit(module, make_data(None, prompt_selection="adaptive"), max_epochs=3).metrics
    assert [(each["completion/tied"], "selection/skipped" in each) for each in metrics] == [(1, False)] * 3


@pytest.mark.lengthy
def test_an_agents_own_scores_select_its_rows():
    async def agent(base_url, api_key, model, prompt, topic):
        import openai

        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            reply = await client.chat.completions.create(model=model, messages=prompt, max_tokens=4)
        return 0.0 if topic == "hard" else float(sum(reply.choices[0].message.content.encode()))

    topics = ["hard", "hard", "hard", "open"]
    rows = [{"prompt": [{"role": "user", "content": f"Go {n}."}], "topic": topic} for n, topic in enumerate(topics)]
    data = make_data(rows, prompts_per_round=4, prompt_selection="adaptive")
    fit(make_agent(None, None, agent=agent, kl_coef=0.0), data, max_epochs=7)
    assert [row["columns"]["topic"] for row in data.sampled_prompts("never")] == topics[:3]
    assert data.sampled_prompts()[-1]["samples"] >= 2 * 11  # A uniform run has 2 * 7.


class WithItsOwnLoss(GRPO):
    pass


@pytest.mark.parametrize(
    ("algorithm", "options", "skips"),
    [
        (GRPO, {}, True),
        (GRPO, {"advantage": "reinforce++"}, False),
        (GRPO, {"kl_in": "reward", "kl_coef": 0.1}, False),
        (GRPO, {"missing_eos_penalty": 1.0}, False),
        (WithItsOwnLoss, {}, False),
        (PPO, {}, False),
    ],
)
def test_prompts_are_skipped_by_default_only_if_equal_scores_teach_nothing(algorithm, options, skips):
    module = make_module(algorithm, reward=by_first_letter, optimizer=sgd, **options)
    fit(module, make_data(WORDS, prompts_per_round=9), callbacks=[drawn := Drawn()], max_epochs=3)
    counts = Counter(group[0].prompt.text for group in drawn.groups)
    assert (counts != dict.fromkeys(WORDS, 3)) == skips


def test_selection_without_groups_to_compare_is_refused():
    with pytest.raises(UsageError, match="`group_size` of at least 2"):
        fit(make_module(PPO, group_size=1), make_data(prompt_selection="adaptive"))
    with pytest.raises(UsageError, match="uniform, adaptive"):
        make_data(prompt_selection="hardest")


@pytest.mark.lengthy
def test_the_command_lists_the_prompts_that_were_never_solved(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(json_lines([{"prompt": word, "id": f"row\n{word}"} for word in WORDS]))
    options = ["--model=GRPO", f"--model.policy={base}", f"--model.reward={__name__}.by_first_letter"]
    options += ["--model.pass_score=0.01", "--model.sampling.max_new_tokens=4"]
    options += ["--data=ExperienceDataModule", "--data.prompts=rows.jsonl"]
    assert run("fit", *options, "--trainer.max_epochs=1", "--trainer.default_root_dir=run") is None
    capsys.readouterr()

    assert run("prompts", "run", *options, "--solved=never") is None
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["prompt"], row["columns"]["id"], row["solved"]) for row in rows] == [
        (word, f"row\n{word}", 0) for word in WORDS[3:6]
    ]
    with pytest.warns(UserWarning, match="differ from the config's"):
        run("prompts", "run", *options, "--model.pass_score=0.5")
    assert "other prompts than the config's" in run("prompts", "run", *options, "--data.prompts=[ab]")
