"""Each adapter against its real package, beside the same game played by the package alone."""

import random
import re
import socket
import sys
import threading
import time
from functools import partial

import pytest

from lit_rlhf import PPO, UsageError
from lit_rlhf.environments import OpenEnv, ReasoningGym, TextArena
from tests.environments.common import END, Player, make_agent, play, replies, roll_out, says
from tests.runs import fit, make_data

pytestmark = pytest.mark.lengthy


def halving(text):
    """Plays GuessTheNumber from its hints alone."""
    low, high = 1, 20
    for guess, hint in re.findall(rf"\[(\d+)\]{re.escape(END)}.*?(higher|lower)", text.split(END, 1)[1], re.DOTALL):
        low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
    return f"[{(low + high) // 2}]"


def test_a_textarena_game_is_the_packages_own_game_for_the_seed():
    import textarena

    seeds, before = range(6), random.getstate()
    module = make_agent(Player(halving), None, environment_factory=partial(TextArena, "GuessTheNumber-v0"))
    rollout = roll_out(module, [{"seed": seed} for seed in seeds], group_size=2)
    assert random.getstate() == before
    for seed, (first, second) in zip(seeds, rollout, strict=True):
        game = textarena.make("GuessTheNumber-v0")
        game.reset(num_players=1, seed=seed)
        assert first.prompt.content[-1]["content"].strip() in game.get_observation()[1]
        guesses = [turn["content"] for turn in first.turns.messages[::2]]
        assert [game.step(guess)[0] for guess in guesses] == [False] * (len(guesses) - 1) + [True]
        assert first.score.total == game.close()[0][0] == 1 and first.turns.ended == "done"
        assert first.turns.messages == second.turns.messages
        assert all(reply.count("higher") + reply.count("lower") == 1 for reply in replies(first))
    assert len({group[0].text for group in rollout}) > 2


def test_a_game_that_logs_the_move_in_its_own_way_is_played():
    game = TextArena("Countdown-v0")
    game.reset(seed=3)
    assert "Available numbers" in game.step("[0 1 +]").reply


def test_an_invalid_move_is_judged_by_the_game():
    sample = play(says("No."), [{}], reward=None, environment_factory=partial(TextArena, "GuessTheNumber-v0"))
    assert sample.turns.ended == "done" and sample.score.total <= 0 and "invalid move" in replies(sample)[0]


@pytest.mark.parametrize("form", ["{}", "I add them.\n<answer>{}</answer>"])
def test_reasoning_gym_asks_its_problem_for_the_seed_and_scores_the_answer(form):
    import reasoning_gym

    options = {"min_terms": 2, "max_terms": 2}
    entries = [reasoning_gym.create_dataset("chain_sum", seed=seed, size=1, **options)[0] for seed in range(4)]

    def knows_half(text):
        return form.format(next((each["answer"] for each in entries[:2] if each["question"] in text), "many"))

    module = make_agent(Player(knows_half), None, environment_factory=partial(ReasoningGym, "chain_sum", options))
    samples = [group[0] for group in roll_out(module, [{"seed": seed} for seed in range(4)])]
    assert [sample.prompt.content[-1]["content"] for sample in samples] == [each["question"] for each in entries]
    assert [sample.score.total for sample in samples] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("factory", "cause"),
    [(partial(TextArena, "NoSuchGame-v0"), "NoSuchGame-v0"), (partial(ReasoningGym, "no_such_set"), "no_such_set")],
)
def test_an_unknown_name_stops_the_run_with_the_packages_reason(factory, cause):
    with pytest.raises(UsageError, match=cause):
        fit(make_agent(says("a"), None, environment_factory=factory), make_data(None))


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "textarena", None)
    with pytest.raises(UsageError, match=r"lit_rlhf\[textarena\]"):
        fit(make_agent(says("a"), None, environment_factory=partial(TextArena, "Wordle-v0")), make_data(None))


@pytest.fixture(scope="module")
def countdown():
    """An OpenEnv environment, and the types of its action and observation."""
    from openenv.core.env_server import Action, Environment, Observation, State

    class Take(Action):
        count: int

    class Pile(Observation):
        left: int

    class Countdown(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        alive = set()
        state = property(lambda self: State())

        def reset(self, seed=None, episode_id=None, **_) -> Pile:
            self.left = seed
            self.alive.add(self)
            return Pile(left=self.left)

        def step(self, action: Take, timeout_s=None, **_) -> Pile:
            self.left -= action.count
            return Pile(left=self.left, reward=action.count / 4, done=self.left <= 0)

        def close(self):
            self.alive.discard(self)

    return Countdown, Take, Pile


@pytest.fixture(scope="module")
def server(countdown):
    import uvicorn
    from openenv.core.env_server.http_server import create_fastapi_app

    running = uvicorn.Server(uvicorn.Config(create_fastapi_app(*countdown, max_concurrent_envs=16), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=running.run, args=([listening],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        running.should_exit = True
        thread.join(20)


@pytest.fixture(params=["in this process", "on a server"])
def env(request, countdown):
    return request.getfixturevalue("server") if request.param == "on a server" else countdown[0]


def test_each_openenv_episode_has_a_session_of_its_own_which_is_closed(env, countdown):
    module = make_agent(says("2"), None, algorithm=PPO, environment_factory=partial(OpenEnv, env, "count"))
    rollout = roll_out(module, [{"seed": 5}, {"seed": 2}], group_size=2)
    assert [[replies(sample) for sample in group] for group in rollout] == [
        [['{"left": 3}', '{"left": 1}']] * 2,
        [[]] * 2,
    ]
    assert [group[0].score.total for group in rollout] == [1.5, 0.5]
    deadline = time.monotonic() + 10
    while countdown[0].alive and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not countdown[0].alive


def test_an_openenv_environment_need_not_take_a_seed(countdown):
    plain = type("Plain", (countdown[0],), {"reset": lambda self: countdown[2](left=7)})
    assert OpenEnv(plain, "count").reset(seed=0) == '{"left": 7}'


def test_text_that_is_no_action_is_the_policys_mistake(env):
    factory = partial(OpenEnv, env, "count", "left")
    sample = play(says("many", "1", "1"), [{"seed": 2}], reward=None, environment_factory=factory)
    assert replies(sample)[0].startswith("Error:") and replies(sample)[1] == "1"
    assert sample.turns.ended == "done" and sample.score.total == 0.5


def test_a_field_that_the_action_lacks_is_the_users_mistake(env):
    module = make_agent(says("1"), None, environment_factory=partial(OpenEnv, env))
    with pytest.raises(UsageError, match=r"`action` is 'message'.*'count'"):
        fit(module, make_data([{"seed": 2}], prompts_per_round=1))


def test_two_invalid_moves_lose_a_game_that_swaps_its_reason_and_reward():
    sample = play(says("No."), [{}], reward=None, environment_factory=partial(TextArena, "Countdown-v0"))
    assert (sample.turns.ended, sample.score.total) == ("done", 0) and "Invalid action" in sample.turns.last_reply


def test_an_answer_on_which_reasoning_gyms_scorer_raises_is_wrong():
    sample = play(says("2 x 3"), [{}], reward=None, environment_factory=partial(ReasoningGym, "prime_factorization"))
    assert (sample.turns.ended, sample.score.total) == ("done", 0)


def test_a_composite_of_reasoning_gym_can_be_given_as_in_a_config():
    parts = [{"name": "chain_sum", "weight": 1, "config": {"max_terms": 2}}, {"name": "leg_counting"}]
    games = [ReasoningGym("composite", {"datasets": parts}) for _ in range(8)]
    for seed, game in enumerate(games):
        game.reset(seed)
        assert game.step(game.entry["answer"]).reward == 1
    assert {game.entry["metadata"]["source_dataset"] for game in games} == {"chain_sum", "leg_counting"}


def test_an_openenv_environment_in_this_process_is_stepped_as_its_server_would(countdown):
    base, take, pile = countdown

    class Later(base):
        async def reset_async(self, seed=None, episode_id=None, **_):
            return pile(left=-seed)

        async def step_async(self, action: take, timeout_s=None, **_):
            return pile(left=100 * action.count)

    game = OpenEnv(Later, "count", "left")
    assert (game.reset(seed=5), game.step("2").reply) == ("-5", "200")


def test_a_lost_openenv_connection_is_an_error_and_no_new_episode(server):
    game = OpenEnv(server, "count", "left")
    try:
        assert (game.reset(seed=5), game.step("1").reply) == ("5", "4")
        assert game.env._message_timeout is None, "it would cut `tool_timeout` short"
        game.env.disconnect()
        with pytest.raises(ConnectionError, match="connection to the OpenEnv server was lost"):
            game.step("1")
    finally:
        game.close()
