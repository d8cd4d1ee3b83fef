"""Which settings a search varies, and over what."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfrl.base.errors import ConfigError
from tfrl.configs import plain, text
from tfrl.configs.common import Config

Space = dict[str, str]  # A dotted key, and its range as `--search` writes it.
_FORMS = "log:LOW:HIGH, linear:LOW:HIGH, int:LOW:HIGH, choice:A,B,C or off"
# These would make scores unlike, or change the CPUs that are reserved for a trial.
_FIXED = "seed", "env", "algo", "num_workers", "num_threads", "num_cpus_per_worker"
_ON_POLICY = {"entropy_coeff": "log:1e-4:0.1"}
_GAE = _ON_POLICY | {"lambda_": "choice:0.8,0.9,0.95,0.98"}
_Q = {"n_step": "choice:1,3,5"}
_OF_ALGORITHMS = {
    "ppo": _GAE | {"num_epochs": "choice:2,4,10"},
    "pg": _ON_POLICY,
    "dqn": _Q | {"training_intensity": "choice:8,16,32,64"},
    "apex": _Q,
    "sac": {"tau": "log:0.002:0.05", "n_step": "choice:1,3"},
    "iql": {"expectile": "choice:0.7,0.8,0.9", "advantage_weight": "log:0.5:5"},
    "bc": {"train_batch_size": "choice:256,1024,4096"},
    "dt": {"max_seq_len": "choice:4,8,20", "weight_decay": "log:0.001:0.3"},
} | dict.fromkeys(["a2c", "a3c", "impala"], _GAE)
_OF_MODELS = {
    "mlp": {"model.hidden": "choice:[64,64],[128,128],[256,256]"},
    "gtrxl": {"model.memory": "choice:16,32,64,128", "model.width": "choice:32,64"},
} | dict.fromkeys(["lstm", "gru", "lru", "dnc"], {"model.units": "choice:32,64,128"})  # noqa: RUF024


def default(config: Config) -> Space:
    space = {"lr": "log:3e-5:1e-2"}
    # For a policy gradient, it would turn `adaptive_horizon` off.
    is_fixed = not config.is_policy_gradient and config.algo not in ("bc", "dt")
    if is_fixed and "gamma" not in config.model_fields_set:
        space["gamma"] = "choice:0.9,0.97,0.99,0.997"  # One that is given is the user's objective.
    of_model = {} if config.algo == "dt" else _OF_MODELS.get(config.model.name, {})
    space |= _OF_ALGORITHMS.get(config.algo, {}) | of_model
    return space


def changed(space: Space, assignments: Sequence[str], settings: Mapping[str, Any]) -> Space:
    """`space` after each `key=range`. Values of every range are tried on `settings`."""
    space, usual = dict(space), default(plain.from_plain(settings))
    for assignment in assignments:
        key, _, spec = (part.strip() for part in assignment.partition("="))
        if key in _FIXED or (spec == "off" and key not in {*space, *usual}):
            raise ConfigError(f"--search={assignment}: `{key}` is not searched.")
        if spec not in ("off", space.get(key)):
            _require_distinct(key, spec)
            _require_fractions(key, spec, settings)
        space[key] = spec
    space = {key: spec for key, spec in space.items() if spec != "off"}
    if not space:
        raise ConfigError(f"Nothing is left to search. Give --search=KEY= and one of {_FORMS}.")
    for key, spec in space.items():
        for value in parse(key, spec)[1]:
            _require_valid(key, spec, value, settings)
    return space


def _require_valid(
    key: str, spec: str, value: Any, settings: Mapping[str, Any], advice: str = ""
) -> None:
    try:
        plain.from_plain(with_params(settings, {key: value}))
    except ConfigError as error:
        raise ConfigError(f"--search={key}={spec}: {error}{advice}") from None


def _require_fractions(key: str, spec: str, settings: Mapping[str, Any]) -> None:
    """A setting may take both ends of a range, and still nothing that is drawn between them."""
    kind, values = parse(key, spec)
    if kind in ("log", "linear"):
        for end in values:
            _require_valid(key, spec, end, settings)
        between = values[0] + min(values[1] - values[0], 1) / 2
        advice = " For whole numbers, use int:LOW:HIGH or choice:A,B,C."
        _require_valid(key, spec, between, settings, advice)


def _require_distinct(key: str, spec: str) -> None:
    """Decimal commas, and those between thousands, leave repeats or leading zeros."""
    kind, values = parse(key, spec)
    if kind == "choice" and (
        len(set(map(repr, values))) < len(values) or re.search(r",0\d+\s*([,;\]]|$)", spec)
    ):
        raise ConfigError(
            f"--search={key}={spec} reads as the choices {values}. A comma separates choices, so "
            "give each once, and write numbers as in 0.01 and 1000."
        )


def parse(key: str, spec: str) -> tuple[str, list[Any]]:
    """The kind of range, and its two ends or its choices."""
    kind, _, rest = spec.partition(":")
    source = f"--search={key}={spec}"
    if kind == "choice" and (choices := text.parse(f"[{rest}]", source)):
        return kind, choices
    if kind in ("log", "linear", "int"):
        ends = [text.parse(end, source) for end in rest.split(":")]
        types = (int,) if kind == "int" else (int, float)
        least = 0 if kind == "log" else -math.inf
        are_numbers = len(ends) == 2 and all(type(end) in types for end in ends)
        if are_numbers and least < ends[0] < ends[1] < math.inf:
            return kind, ends
    raise ConfigError(
        f"{source} should be KEY= and one of {_FORMS}, with LOW below HIGH, and above 0 for log."
    )


def distributions(space: Space, optuna: Any) -> dict[str, Any]:
    """A choice is drawn as its index, since it may be a list."""
    found, kinds = {}, optuna.distributions
    for key, spec in space.items():
        kind, values = parse(key, spec)
        if kind == "choice":
            found[key] = kinds.CategoricalDistribution(range(len(values)))
        elif kind == "int":
            found[key] = kinds.IntDistribution(*values)
        else:
            found[key] = kinds.FloatDistribution(*values, log=kind == "log")
    return found


def values_of(space: Space, drawn: Mapping[str, Any]) -> dict[str, Any]:
    ranges = {key: parse(key, space[key]) for key in drawn}
    return {k: ranges[k][1][x] if ranges[k][0] == "choice" else x for k, x in drawn.items()}


def with_params(settings: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in params.items():
        settings = plain.override(settings, key, value)
    return dict(settings)
