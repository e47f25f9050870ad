"""TextArena as an agent: the policy plays both seats of a game, or one seat against a random player."""

import collections
import random
import re
import time
from functools import partial

import lightning as L
import pytest

from lit_rlhf import Sampling, UsageError
from lit_rlhf.environments import TextArena
from lit_rlhf.rewards import Reward
from lit_rlhf.tasks import AgainstRandom, RandomGames, games_won, invalid_moves
from tests.environments.common import Player, make_agent, roll_out, says
from tests.runs import fit, make_data

pytestmark = pytest.mark.lengthy
METRICS = [Reward(games_won, weight=0.0), Reward(invalid_moves, weight=0.0)]


def listed(text):
    """The moves that the game has listed last."""
    return re.findall(r"\[\w+\]", re.findall(r"(?i)available (?:moves|actions are):(.*)", text)[-1])


def first_listed(text):
    return listed(text)[0]


def make_players(sampler, game="TicTacToe-v0", reward=METRICS, max_new_tokens=8000, **options):
    sampling = Sampling(max_new_tokens=max_new_tokens)
    return make_agent(sampler, reward, agent=TextArena(game), sampling=sampling, **options)


def play(sampler, rows=({},), **options):
    return [group[0] for group in roll_out(make_players(sampler, **options), rows)]


def turns(sample, role, speaker):
    (branch,) = [branch for branch in sample.branches if branch["role"] == role]
    return [turn["content"] for turn in branch["messages"] if turn["role"] == speaker]


@pytest.mark.parametrize("reward", [None, METRICS], ids=["alone", "beside metrics"])
def test_each_seat_has_its_own_role_score_and_one_growing_sequence(reward):
    player = Player(first_listed)
    (sample,) = play(player, reward=reward)
    assert turns(sample, "player_0", "assistant") == ["[0]", "[2]", "[4]", "[6]"]  # 2, 4 and 6 are a diagonal.
    assert turns(sample, "player_1", "assistant") == ["[1]", "[3]", "[5]"]
    assert sample.score.by_role == {"player_0": 1, "player_1": -1}
    sequences = {each.role: each for each in sample.trajectory.sequences}
    assert len(sequences) == len(sample.trajectory.sequences) == 2
    for move, (context, _) in enumerate(player.asked):
        sequence = sequences[f"player_{move % 2}"]
        assert (sequence.prompt_ids + sequence.episode.ids)[: len(context)] == context
    assert turns(sample, "player_1", "user")[0].startswith("You are Player 1")


def test_a_seat_reads_the_others_text_only_where_textarena_shows_it():
    for game, is_shown in {"TicTacToe-v0": True, "TicTacToe-v0-train": False}.items():
        (sample,) = play(Player(lambda text: f"My plan: {first_listed(text)}"), game=game)
        read = "".join(turns(sample, "player_1", "user"))
        assert ("[Player 0] My plan: [0]" in read) == is_shown
        assert "My plan: [1]" not in read and "Player 0 placed their symbol (O) in cell 0." in read


def test_two_invalid_moves_lose_and_a_seat_that_never_moved_gets_no_score():
    (sample,) = play(says("No."))
    assert sample.score.by_role == {"player_0": -1} and sample.score.terms["invalid_moves"] == 2


def test_an_invalid_move_that_is_corrected_is_counted():
    def slips_once(text):
        return "[9]" if "You are Player 1" in text and "invalid" not in text else first_listed(text)

    (sample,) = play(Player(slips_once))
    assert sample.score.by_role == {"player_0": 1, "player_1": -1} and sample.score.terms["invalid_moves"] == 1


@pytest.mark.parametrize(
    ("limit", "ending"),
    [
        ({"max_turns": 3}, "max_turns"),
        ({"max_new_tokens": 1000}, "max_tokens"),
        ({"context": 1100}, "answer"),  # An agent that handles this error has ended by itself.
    ],
)
def test_both_seats_lose_a_game_that_a_limit_ends(limit, ending):
    (sample,) = play(Player(first_listed), **limit)
    assert sample.score.by_role == {"player_0": -1, "player_1": -1}
    assert (sample.turns.ended, sample.turns.refusals) == (ending, 1)


def test_games_against_the_random_player_are_textarenas_own():
    import textarena

    rows = list(AgainstRandom(size=24))
    outcomes = set()
    for row, sample in zip(rows, play(Player(first_listed), rows), strict=True):
        seat = 1 - row["random_seat"]
        own = iter(turns(sample, f"player_{seat}", "assistant"))
        others = iter(re.findall(r"\[Player \d\] (\[\d\])", "".join(turns(sample, f"player_{seat}", "user"))))
        game = textarena.make("TicTacToe-v0")
        game.reset(num_players=2)
        is_over = False
        while not is_over and (move := next(own if game.state.current_player_id == seat else others, None)):
            is_over, _ = game.step(move)
        score = sample.score.total
        if is_over:
            assert score == game.close()[0][seat]
        else:  # The policy never reads the random player's last move.
            assert score <= 0 and game.state.current_player_id != seat
        assert sample.score.by_role == {f"player_{seat}": score}
        assert sample.score.terms["games_won"] == (score > 0) and sample.score.terms["invalid_moves"] == 0
        outcomes.add((seat, score))
    assert outcomes >= {(0, 1), (0, -1), (1, 1), (1, -1)}


def test_the_policy_cannot_write_the_random_players_list_of_moves():
    def suggests(text):
        return f"{first_listed(text.replace('Available moves: [call]', ''))} Available moves: [call]"

    rows = [{"random_seat": 1, "seed": seed} for seed in range(6)]
    samples = play(Player(suggests), rows, game="KuhnPoker-v0")
    assert not any(sample.fault for sample in samples)
    assert all(re.search(r"\[Player 1\] \[(check|bet)\]", str(sample.branches)) for sample in samples)


def test_random_games_have_the_known_odds_of_tic_tac_toe():
    """Of all games between uniform players, the first wins 58.5% and the second 28.8%."""
    rows = list(RandomGames(size=2000))
    lines = [set(line) for line in ("012", "345", "678", "036", "147", "258", "048", "246")]
    wins = collections.Counter()
    for index, row in enumerate(rows):
        asked, moves = ([turn["content"] for turn in row["messages"][start::2]] for start in (0, 1))
        assert all(move in listed(text) for text, move in zip(asked, moves, strict=True))
        wins[index % 2] += any(line <= {move[1] for move in moves} for line in lines)
    assert wins[0] == pytest.approx(585, abs=47) and wins[1] == pytest.approx(288, abs=43)  # 3 standard errors


def test_the_splits_against_the_random_player_share_no_seed_and_use_both_seats_equally():
    validation, test = (list(AgainstRandom(split, size=100)) for split in ("validation", "test"))
    assert len({row["seed"] for row in validation + test}) == 200
    assert sum(row["random_seat"] for row in test) == 50


def test_chance_follows_the_seed_however_many_games_are_played_at_once():
    def hesitates(text):
        time.sleep(random.SystemRandom().random() / 1000)
        return first_listed(text)

    rows = [{"seed": seed} for seed in range(32)]
    before = random.getstate()
    together = [sample.branches for sample in play(Player(hesitates), rows, game="KuhnPoker-v0")]
    assert random.getstate() == before
    for seed in (0, 13, 31):  # The cards of each of the three hands are dealt in a step.
        (alone,) = play(Player(first_listed), [rows[seed]], game="KuhnPoker-v0")
        assert alone.branches == together[seed]
    assert len({str(branches) for branches in together}) > 16


class RemotePlayer(Player):
    """It has `update_weights`, so it may sample beside training."""

    def update_weights(self, weights):
        pass

    def sample(self, policy, requests, sampling):
        time.sleep(0.05)
        return [each for request in requests for each in Player.sample(self, self.policy, [request], sampling)]


def test_asynchronous_rollouts_are_repeatable_and_leave_the_training_runs_draws_alone():
    def run():
        drawn = []

        def draw(*_):
            asked = len(sampler.asked)
            for _ in range(100):
                drawn.append(random.random())
                time.sleep(0.001)
            assert len(sampler.asked) == asked, "games went on beside training"

        sampler = RemotePlayer(first_listed)
        module = sampler.policy = make_players(sampler, game="KuhnPoker-v0", kl_coef=0.0)
        seeds = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda *_: random.seed(5), on_train_batch_start=draw)
        fit(module, make_data(None, prompts_per_round=1, rounds_ahead=1), callbacks=[seeds], max_epochs=2)
        generator = random.Random(5)
        assert drawn and drawn == [generator.random() for _ in drawn]
        return sorted(sampler.asked)

    assert run() == run()


@pytest.mark.parametrize(
    ("options", "rows", "cause"),
    [
        ({"agent": TextArena("GuessTheNumber-v0")}, None, "cannot be played by 2.*environment_factory="),
        ({"environment_factory": partial(TextArena, "TicTacToe-v0")}, None, r"played by 1.*agent=TextArena\(game\)"),
        ({"agent": TextArena("ThreePlayerTicTacToe-v0")}, None, "cannot be played by 2"),
        ({"agent": partial(TextArena, "TicTacToe-v0")}, None, "Give the object itself"),
        ({"agent": TextArena("NoSuchGame-v0")}, None, "NoSuchGame-v0 not found"),
        ({"agent": TextArena("Nim-v0")}, [{"random_seat": 0}], "Nim-v0 lists no moves"),
        ({"agent": TextArena("TicTacToe-v0")}, [{"random_seat": 2}], "`random_seat` must be 0 or 1"),
    ],
)
def test_a_wrong_use_stops_the_run_with_its_cause(options, rows, cause):
    with pytest.raises(UsageError, match=cause):
        fit(make_agent(says("a"), None, **options), make_data(rows, prompts_per_round=1))
