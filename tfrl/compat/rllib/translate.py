"""An RLlib config dict as tfrl's settings. Each key is translated, reported or refused."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from tfrl.base.errors import ConfigError, suggest
from tfrl.compat.rllib import callbacks, defaults, keys, model_keys, unused_keys
from tfrl.compat.rllib.agents import translate_agents
from tfrl.compat.rllib.envs import translate_env
from tfrl.compat.rllib.reading import GUIDE, Keys, asks_nothing
from tfrl.configs import plain
from tfrl.configs.base import RETIRED, refuse_retired
from tfrl.configs.common import Config
from tfrl.envs import suites
from tfrl.envs.making import find_env
from tfrl.envs.wrapping import is_ale

Values = dict[str, Any]
KNOWN = frozenset(" ".join(keys.CONVERTED).split()).union(
    keys.RENAMED, keys.SPELLINGS, keys.GROUPS, model_keys.NAMES, unused_keys.names()
)


@dataclasses.dataclass
class Translation:
    values: Values  # As in a `config.yaml`.
    notices: list[str]
    callbacks: type | None
    num_gpus: float  # What a Tune trial asks for.
    explore: bool  # What `compute_single_action` does unless it is told.
    evaluation: Values  # Arguments of `tfrl.evaluate` that no setting of tfrl stands for.

    def config(self) -> Config:
        return plain.from_plain(self.values)


def find_algorithm(name: Any) -> str:
    """tfrl's name for one of RLlib's algorithms."""
    if not isinstance(name, str) or name.upper() not in keys.ALGORITHMS:
        raise ConfigError(
            f"The algorithm {name!r} is not supported. tfrl has {', '.join(keys.ALGORITHMS)}; for "
            f"what it lacks, see {GUIDE}."
        )
    return keys.ALGORITHMS[name.upper()]


def translate(algorithm: str, config: Mapping[str, Any], model: Any = None) -> Translation:
    """`model` is tfrl's name for a core that takes the place of the config's."""
    algo = find_algorithm(algorithm)
    given = Keys(config, algo)
    values: Values = {"algo": algo}
    if "env" in given.left:
        with given.refusals.gathered():
            values["env"] = translate_env(given.take("env"))
    values["model"] = model_keys.translate_model(given, defaults.of(algo))
    if model is not None:
        values = plain.override(values, "model.name", model)
    explore = _exploration(given, algo)
    hooks = None
    with given.refusals.gathered():
        hooks = callbacks.find(given.take("callbacks"), given)
    num_gpus = _resources(given, values, bool(config.get("_fake_gpus")))
    evaluation = _evaluation(given, values)
    for step in (translate_agents, _schedules, _filter, _atari, *_STEPS[algo]):
        step(given, values)
    _remaining(given, values)
    values |= {name: x for name, x in defaults.implied(algo).items() if name not in values}
    if algo not in ("dt", "bc"):
        values.setdefault("agent_ids", False)  # `compute_single_action` is not told the agent.
    translation = Translation(values, given.notices(), hooks, num_gpus, explore, evaluation)
    if given.refusals:
        with given.refusals.gathered():
            translation.config()  # To name the values that are out of range as well.
    given.refusals.raise_any()
    return translation


def _remaining(given: Keys, values: Values) -> None:
    """A key that is also a setting of tfrl is taken as it is."""
    algo, fields = values["algo"].upper(), plain.CONFIGS[values["algo"]].model_fields
    for name in list(given.left):
        key = given.spelling.get(name)
        if name in fields:
            if name in values and values[name] != given.left[name]:
                given.drop(name, "one of RLlib's keys sets it too")
            values.setdefault(name, given.take(name))
        elif name in RETIRED:
            with given.refusals.gathered():
                refuse_retired(name)
        elif name in keys.SHARED:
            given.drop(name, f"{algo} has no use for them")
        elif _is_known(name):
            given.refusals.append(f"`{key}` is not a setting of {algo}; remove it.")
        else:
            given.refusals.append(f"Unknown RLlib key `{key}`. {suggest(key, KNOWN | set(fields))}")


def _is_known(name: str) -> bool:
    is_own = any(name in config.model_fields for config in plain.CONFIGS.values())
    return is_own or name in KNOWN or bool(unused_keys.why_no_effect(name))


def _evaluation(given: Keys, values: Values) -> Values:
    """`evaluation_config` may repeat any key, and few of them bear on playing an episode."""
    unit = given.take("evaluation_duration_unit", "episodes")
    if given.left.get("evaluation_episodes") == "auto":
        given.drop("evaluation_episodes", "evaluation does not overlap training: it plays 10")
    elif unit != "episodes":
        given.refuse("evaluation_duration_unit", unit, "evaluation plays whole episodes")
    arguments: Values = {}
    if given.take_flag("evaluation_config.explore"):
        arguments["explore"] = True
    with given.refusals.gathered():
        if (env := translate_env(given.take("evaluation_config.env"))) != values.get("env") and env:
            arguments["env"] = env
    if values["algo"] in ("dt", "bc"):
        if "env" in arguments:  # They have no other use for an environment.
            values["env"] = arguments.pop("env")
        if arguments.pop("explore", False):
            given.report("evaluation_config.explore", "DT and BC are evaluated greedily")
    elif horizon := given.take_number("evaluation_config.horizon"):
        values["evaluation_max_steps"] = horizon
    for name in [name for name in given.left if name.startswith("evaluation_config.")]:
        inner = name.removeprefix("evaluation_config.")
        rule = unused_keys.refusal(inner)
        if rule and not asks_nothing(given.left[name], rule[0]):
            given.refuse(name, given.take(name), f"is not supported: {rule[1]}")
        elif rule or _is_known(inner):
            given.drop(name, "an evaluation plays the trained policy as it is")
    return arguments


def _exploration(given: Keys, algo: str) -> bool:
    name, own = "exploration_config.type", keys.EXPLORATION[algo]
    if (kind := given.take(name, own)) != own:
        given.refusals.append(
            f"`{name}` is {kind!r}, which is not supported: {algo.upper()} explores by {own}."
        )
    if not (explore := bool(given.take_flag("explore", True))):
        given.report("explore", "training is unaffected; only `compute_single_action` is greedy")
    return explore


def _resources(given: Keys, values: Values, fake_gpus: bool) -> float:
    learners, gpus = given.take_number("num_learners", 0), given.take_number("num_gpus", 0)
    gpus = max(gpus, given.take_number("num_gpus_per_learner", 0) * max(learners, 1))
    if fake_gpus and gpus:
        given.report("num_gpus", "with `_fake_gpus` there are none to use")
        gpus = 0
    values["num_learners"] = max(learners, math.ceil(gpus))
    if cpus := given.take_number("num_cpus_for_driver"):
        values["num_threads"] = math.ceil(cpus)
    if rows := given.take_number("train_batch_size_per_learner"):
        given.drop("train_batch_size", "`train_batch_size_per_learner` takes its place")
        given.left["train_batch_size"] = rows * max(learners, 1)
    return gpus


def _schedules(given: Keys, values: Values) -> None:
    for name in ("lr", "entropy_coeff"):
        if f"{name}_schedule" in given.left and name in given.left:
            given.drop(name, "a schedule takes its place")
            values[name] = given.take(f"{name}_schedule")


def _filter(given: Keys, values: Values) -> None:
    filters = {"NoFilter": False, "MeanStdFilter": True, "ConcurrentMeanStdFilter": True}
    if (name := given.take("observation_filter")) is not None:
        if isinstance(name, str) and name in filters:
            values["normalize_observations"] = filters[name]
        else:
            given.refuse("observation_filter", name, f"should be one of {', '.join(filters)}")


def _is_atari(env: Any) -> bool:
    if suites.is_atari(env):  # Even where ALE is not installed.
        return True
    with contextlib.suppress(ConfigError):
        return isinstance(env, str) and ":" not in env and is_ale(find_env(env))
    return False


def _atari(given: Keys, values: Values) -> None:
    """RLlib preprocesses an Atari game's screen, and clips its rewards, unless told not to."""
    is_screen = (given.left.get("env_config") or {}).get("obs_type") != "ram"
    applies = _is_atari(values.get("env")) and is_screen and "wrappers" not in given.left
    if applies and given.take("preprocessor_pref", "deepmind") == "deepmind":
        frames = given.take("model.num_framestacks", "auto")
        stacks = given.take_flag("model.framestack", True)
        arguments = {
            "screen_size": given.take_number("model.dim", 84),
            "stack_size": (4 if frames == "auto" else frames or 1) if stacks else 1,
        }
        values["wrappers"] = [{"atari": arguments}]
        if values["algo"] not in ("dt", "bc"):
            given.left.setdefault("clip_rewards", True)
    if values["algo"] in ("dt", "bc") and not given.left.get("clip_rewards"):
        given.take("clip_rewards")
    for name in "preprocessor_pref", "model.dim", "model.framestack", "model.num_framestacks":
        given.drop(name, "they apply to the screen of an Atari id; see `wrappers`")


def _online(given: Keys, values: Values) -> None:
    if (source := given.take("input", "sampler")) != "sampler":
        given.refuse("input", source, "only DT and BC learn from files alone; see `data`")
    restarts = ("recreate_failed_workers", "restart_failed_sub_environments")
    tolerant = [given.take_flag(name) for name in ("ignore_worker_failures", *restarts)]
    values["ignore_worker_failures"] = any(tolerant)
    if not given.left.get("evaluation_interval"):
        given.take("evaluation_interval")  # Old versions write 0 for "never".
    if horizon := given.take_number("horizon"):
        with given.refusals.gathered():
            maker = find_env(values["env"]) if "env" in values else None
            if maker and (isinstance(maker, type) or not hasattr(maker, "spec")):
                fix = "it needs a Gymnasium id; wrap your own class in a TimeLimit"
                given.refuse("horizon", horizon, fix)
        values["env_config"] = {**given.take_dict("env_config"), "max_episode_steps": int(horizon)}


def _fragment_lengths(given: Keys, values: Values, auto: Any) -> tuple[int, int]:
    """The length of RLlib's fragments, and of tfrl's, which is also how far gradients reach."""
    name = "rollout_fragment_length"
    is_chosen = given.is_changed(name) and given.left[name] != "auto"
    if given.left[name] == "auto":
        given.left[name] = auto
    theirs = ours = given.take_number(name)
    if values["model"]["name"] != "mlp":
        usual = defaults.of(values["algo"])["model.max_seq_len"]
        ours = given.take_number("model.max_seq_len", min(theirs, usual) if is_chosen else usual)
        if is_chosen and ours != theirs:
            given.report(given.spelling[name], "with a memory, a fragment is `max_seq_len` steps")
    given.drop("model.max_seq_len", "this model has no use for them")
    values[name] = ours
    return theirs, ours


def _round_columns(given: Keys, values: Values, together: bool) -> int:
    """The sequences in one round of sampling: of every worker, or of one."""
    workers = values["num_workers"] = given.take_number("num_workers")
    envs = values["num_envs_per_worker"] = given.take_number("num_envs_per_worker")
    return max(envs, 1) * (max(workers, 1) if together else 1)


def _batches(given: Keys, values: Values) -> None:
    """A batch holds at least one round of sampling, as RLlib's does."""
    columns = _round_columns(given, values, together=values["algo"] not in ("a3c", "impala"))
    is_chosen = given.is_changed("train_batch_size")
    batch = given.take_number("train_batch_size", 1)
    theirs, ours = _fragment_lengths(given, values, auto=max(math.ceil(batch / columns), 1))
    has_memory = values["model"]["name"] != "mlp"
    if has_memory and values["algo"] == "a2c" and not is_chosen:
        batch = 16 * ours  # RLlib's 32 steps are hardly one sequence. tfrl's A2C also takes 16.
    values["train_batch_size"] = batch and max(batch, columns * ours)
    is_cut = has_memory and 0 < columns * ours < batch
    if is_cut and values["algo"] in ("pg", "a2c", "ppo"):
        values["train_batch_size"] = math.ceil(batch / (columns * ours)) * columns * ours
        # RLlib works out advantages over a long fragment of every environment, and then cuts it.
        values["stagger_envs"] = False
    if values["algo"] == "impala" and given.left.get("minibatch_size", "auto") != "auto":
        size = given.take_number("minibatch_size")
        fits = theirs and ours and not size % theirs  # RLlib's fragments, if not tfrl's.
        values["minibatch_size"] = math.ceil(size / ours) * ours if fits else size
    elif given.left.get("minibatch_size") == "auto":
        given.take("minibatch_size")
        if values["algo"] == "ppo" and ours:
            values["minibatch_size"] = math.ceil(values["train_batch_size"] / ours) * ours


def _draws(given: Keys, values: Values) -> None:
    """RLlib's DQN and SAC draw one batch from replay for each round of sampling."""
    columns = _round_columns(given, values, together=True)
    batch = values["train_batch_size"] = given.take_number("train_batch_size")
    values["n_step"] = given.take_number("n_step")
    theirs, _ = _fragment_lengths(given, values, auto=values["n_step"] or 1)
    if values["algo"] != "apex" and batch and theirs:
        given.left.setdefault("training_intensity", batch / (columns * theirs))


def _kl(given: Keys, values: Values) -> None:
    if not (given.take_flag("use_kl_loss", True) and given.left["kl_coeff"]):
        given.take("kl_coeff")
        given.drop("kl_target", "the KL penalty is off")
        values |= {"kl_coeff": 0.0, "kl_target": None}


def _hiddens(given: Keys, values: Values) -> None:
    hiddens = given.take_widths("hiddens")
    values["model"]["head_hidden"] += hiddens
    if hiddens and values["model"]["activation"] == "linear":
        given.report("hiddens", "they follow `fcnet_activation`, and so are linear, not ReLU")


def _replay(given: Keys, values: Values) -> None:
    if "data" not in given.left:
        for name in ("clip_actions", "actions_in_input_normalized"):
            given.drop(name, f"{values['algo'].upper()} has no use for them")
    if kind := given.take("replay_buffer_config.type"):
        given.left.setdefault("prioritized_replay", "Prioritized" in str(kind))
    total = given.take_number("schedule_max_timesteps", 100_000)
    share = given.take_number("beta_annealing_fraction", 0.2)
    steps = given.take_number("prioritized_replay_beta_annealing_timesteps")
    if (final := given.take("final_prioritized_replay_beta")) is not None:
        end = max(round(share * total if steps is None else steps), 1)
        values["priority_beta"] = [[0, given.take("priority_beta", 0.4)], [end, final]]
    if values["algo"] == "dqn":
        _epsilon(given, total)


def _sac(given: Keys, values: Values) -> None:
    values["lr"] = given.take("actor_lr")
    given.drop("lr", "SAC's rates are `actor_lr`, `critic_lr` and `alpha_lr`")
    hidden = defaults.of("sac")["q_model_config.fcnet_hiddens"]
    hidden = given.take_widths("q_model_config.fcnet_hiddens", hidden)
    hidden += given.take_widths("q_model_config.post_fcnet_hiddens", [])
    given.left.setdefault("critic_hidden", hidden)
    if given.left["target_entropy"] == "auto":
        given.take("target_entropy")
    if given.take_flag("no_done_at_end"):
        given.report("no_done_at_end", "a time limit always bootstraps, and a termination never")
    # RLlib moves the target once in so many sampled steps, and tfrl after every gradient step.
    steps, tau = given.take_number("target_network_update_freq"), given.take_number("tau")
    intensity = values["training_intensity"] = given.take_number("training_intensity", 1)
    values["tau"] = tau / max(steps * intensity / (values["train_batch_size"] or 1), 1)


def _epsilon(given: Keys, total: float) -> None:
    steps = given.take_number("exploration_fraction", 0.1) * total
    end = max(round(given.take_number("epsilon_timesteps", steps)), 1)
    first, last = (_take(given, "dqn", name) for name in ("initial_epsilon", "final_epsilon"))
    given.left.setdefault("epsilon", [[0, first], [end, last]])


def _intensity(given: Keys, values: Values) -> None:
    """Ape-X's floor must not be above the cap that is asked for."""
    cap = given.take_number("training_intensity") or keys.IMPLIED["apex"]["training_intensity"]
    values["training_intensity"] = cap
    given.left.setdefault("min_training_intensity", min(2.0, cap / 2))


def _offline(given: Keys, values: Values) -> None:
    source, paths = given.take("input"), given.take("input_config.paths")
    if data := paths if source in (None, "dataset", "sampler") else source:
        values["data"] = data
    values["env_config"] = given.take_dict("env_config") | given.take_dict("evaluation_env_config")
    steps = given.take_number("min_train_timesteps_per_iteration")
    batch = values["train_batch_size"] = given.take_number("train_batch_size")
    if batch and (steps or values["algo"] == "dt"):
        given.left.setdefault("updates_per_iteration", max(math.ceil(steps / batch), 1))


def _dt(given: Keys, values: Values) -> None:
    given.left.setdefault("max_seq_len", _take(given, "dt", "model.max_seq_len"))
    given.drop("gamma", "returns-to-go are not discounted")


def _bc(given: Keys, values: Values) -> None:
    if values["model"]["name"] != "mlp":
        given.drop("rollout_fragment_length", "with a memory, a fragment is `max_seq_len` steps")
        values["rollout_fragment_length"] = _take(given, "bc", "model.max_seq_len")
    given.drop("model.max_seq_len", "this model has no use for them")
    given.drop("horizon", "BC has no use for them")


def _take(given: Keys, algo: str, name: str) -> Any:
    """A key's value, or what a builder would read for it."""
    return given.take(name, defaults.of(algo)[name])


_SAMPLING = _online, _batches
_STEPS: dict[str, tuple[Callable[[Keys, Values], None], ...]] = {
    "pg": _SAMPLING,
    "a2c": _SAMPLING,
    "a3c": _SAMPLING,
    "ppo": (*_SAMPLING, _kl),
    "impala": _SAMPLING,
    "dqn": (_online, _draws, _hiddens, _replay),
    "apex": (_online, _draws, _hiddens, _replay, _intensity),
    "sac": (_online, _draws, _replay, _sac),
    "dt": (_offline, _dt),
    "bc": (_offline, _bc),
}
