"""How games and masks are played, without a network."""

import sys

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import tfrl
from tests.games import Bench, Depot, Relay, Shifts, Volley
from tfrl.envs import suites
from tfrl.envs.casting import Central, cast, random_actions
from tfrl.envs.games import open_game
from tfrl.envs.making import EnvContext, find_env, make_env
from tfrl.envs.playing import play
from tfrl.specs.masks import flat_mask, random_action
from tfrl.specs.roles import MAX_UNNAMED


def played(env):
    """Each agent's turns as (what it saw, reward, flags), and the returns."""
    game, rows, total = open_game(env), {}, 0
    central = (turns := game.reset(0)[0]) and Central(game, ())
    for is_over in iter(lambda: not game.playing, None):
        central(game, turns)
        for x in turns:
            flags = "F" * x.is_first + "L" * x.is_last + "T" * x.terminated
            rows.setdefault(x.agent, []).append((*x.obs.tolist(), x.reward, flags))
        if is_over:
            break
        turns, reward, _, _, info = game.step(random_actions(game, turns, 0))
        total += reward
    assert total == sum(info.returns.values())
    return rows, info.returns


@pytest.mark.parametrize("exit", ["terminated", "truncated", "silently"])
def test_an_agent_that_comes_back_goes_on_with_its_episode(exit):
    rows, returns = played(Depot(exit=exit))
    last = "LT" if exit == "terminated" else "L"
    assert rows["b"] == [(0, 0, "F"), (1, 1, ""), (4, 1, ""), (5, 1, ""), (6, 11, last)]
    assert returns == {"a": 16, "b": 14}


@pytest.mark.parametrize("form", [lambda env: env, parallel_to_aec])
def test_a_reward_after_an_agent_has_left_goes_to_its_last_action(form):
    rows, returns = played(form(Depot(back=9)))
    assert rows["b"] == [(0, 0, "F"), (1, 1, ""), (2, 11, "LT")]
    assert returns == {"a": 16, "b": 12}


@pytest.mark.parametrize(
    ("back", "later"), [(None, [(1, 2, 5, "LT")]), (4, [(1, 4, 3, ""), (1, 6, 2, "LT")])]
)
def test_in_turns_an_absent_agent_is_paid_once(back, later):
    rows, returns = played(Bench(back))
    assert rows["b"] == [(1, 1, 0, "F"), *later]
    assert {row[0] for row in rows["a"]} == {0}, "it got the other's observation"
    assert returns == {"a": 6, "b": 6}


def test_a_finished_agent_that_never_leaves_is_refused():
    class Stuck(Volley):
        def _was_dead_step(self, action):
            pass

    game = open_game(Stuck())
    turns = game.reset()[0]
    with pytest.raises(tfrl.DataError, match="left it in `agents`"):
        for _ in range(3):
            turns = game.step(random_actions(game, turns, 0))[0]


def test_unnamed_agents_that_have_left_make_room_for_new_ones():
    count = MAX_UNNAMED + 20
    game = open_game(Shifts([(i, i + 1) for i in range(count)], named=False))
    turns, seated, ended = game.reset()[0], set(), 0
    while turns:
        ended += sum(x.is_last for x in turns)
        seated = (seated | {x.agent for x in turns}) - {x.agent for x in turns if x.is_last}
        assert len(seated) <= MAX_UNNAMED
        turns = game.step(random_actions(game, turns, 0))[0] if seated else []
    assert ended == count


@pytest.mark.parametrize(
    "later", [lambda: None.position, lambda: [np.nan], lambda: [1, 2], lambda: 1 / 0]
)
def test_a_state_that_cannot_be_read_once_an_agent_has_left_is_zeros(later, caplog):
    game = open_game(Depot(state=lambda env: [7] if len(env.agents) == 2 else later()))
    turns, seen = game.reset()[0], []
    central = Central(game, ())
    for _ in range(6):
        turns = game.step(random_actions(game, turns, 0))[0]
        seen += central(game, turns).tolist()
    assert seen == [7, 0, 0, 7, 7, 0]
    assert caplog.text.count("sees zeros") == 1


def test_the_probe_obeys_nested_masks_and_lets_an_agent_wait():
    game = open_game(Relay())
    ((role, task),) = cast(game, {}, (), (), 0, True).items()
    assert role.mask_in_info and task.obs.space["action_mask"].shape == (5,)
    assert [x.mask(5).tolist() for x in game.reset()[0]] == [[0, 0, 1, 0, 1], [0] * 5]


def test_a_random_action_takes_every_legal_choice_and_no_other():
    parts = spaces.MultiDiscrete([2, 3], start=[0, 5]), spaces.Box(0, 1), spaces.MultiBinary(2)
    space = spaces.Dict([("z", spaces.Discrete(3, start=1)), ("a", spaces.Tuple(parts))], seed=0)
    nested = {"z": [1, 0, 1], "a": ((np.int8([0, 1]), [True, True, False]), None, [0, 1])}
    assert flat_mask(nested).tolist() == [0, 1, 1, 1, 0, 0, 1, 1, 0, 1]
    drawn = [random_action(space, nested) for _ in range(100)]
    assert all(map(space.contains, drawn))
    assert {(x["z"], *x["a"][0], *x["a"][2]) for x in drawn} == {
        (z, 1, second, 0, bit) for z in (1, 3) for second in (5, 6) for bit in (0, 1)
    }


class OneLegal(gym.Env):
    observation_space = spaces.Dict({"action_mask": spaces.MultiBinary(4)})
    action_space = spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(3, 9)
        return self.show(), {}

    def show(self):
        self.legal = self.np_random.integers(4)
        return {"action_mask": np.eye(4, dtype=np.int8)[self.legal] * np.int8(self.left > 0)}

    def step(self, action):
        assert action == self.legal
        self.left -= 1
        return self.show(), 1.0, self.left == 0, False, {}


def test_every_copy_in_a_vector_gets_a_legal_action():
    def act(rows):
        return [(obs["action_mask"].argmax(), None) for obs, _, _ in rows]

    vector = make_env(lambda _: gym.vector.SyncVectorEnv([OneLegal] * 4), EnvContext())
    for seed in range(4):
        assert play(act, [vector], seed, 99) == play(act, [OneLegal()], seed, 99)


def test_a_vector_s_own_autoreset_mode_counts_and_not_that_of_one_made_later():
    same = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
    usual = gym.make_vec("CartPole-v1", 2, "sync")
    same.metadata, usual.metadata = usual.metadata, same.metadata
    assert make_env(find_env(usual), EnvContext()).vector is usual
    with pytest.raises(tfrl.ConfigError, match="SAME_STEP"):
        make_env(find_env(gym.wrappers.vector.ClipReward(same, 0, 1)), EnvContext())


@pytest.mark.skipif(not hasattr(pettingzoo, "register"), reason="This PettingZoo has no registry.")
def test_pettingzoo_s_ids_are_found(monkeypatch):
    for name in "classic/tictactoe-v3", "classic/tictactoe_v3", "classic/tictactoe":
        assert suites.find_game(name)({}).possible_agents == ["player_1", "player_2"]
    spread = suites.find_game("mpe/simple_spread-v4")
    assert isinstance(env := spread({"N": 2}), pettingzoo.ParallelEnv)
    assert len(env.possible_agents) == 2
    monkeypatch.setitem(pettingzoo.aec_registry, "own-v0", pettingzoo.EnvSpec("own-v0", Volley))
    assert isinstance(suites.find_game("own-v0")({}), Volley)
    monkeypatch.setitem(sys.modules, "pettingzoo.classic.chess.chess", None)
    for wrong, message in [
        (lambda: spread({"n": 2}), "no `env_config` key 'n'"),
        (lambda: suites.find_game("classic/tictactoe-v2"), "Did you mean 'classic/tictactoe-v3'"),
        (lambda: suites.find_game("classic/chess-v6")({}), r"install 'pettingzoo\[classic\]'"),
        (lambda: find_env("mpe2.simple_spread_v3"), "Did you mean 'mpe2.simple_spread_v4'"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            wrong()
