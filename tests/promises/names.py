"""The public interface as lines of one fact each, so that adding to it only adds lines."""

import importlib
import inspect
import os
import pkgutil
from typing import Literal, get_args, get_origin
from unittest import mock

import gymnasium
from absl import app, flags
from absl.testing import flagsaver

import tfrl
from tfrl.bin.main import COMMANDS
from tfrl.compat import rllib
from tfrl.configs.models import MODELS, CustomConfig
from tfrl.configs.plain import CONFIGS
from tfrl.serving.layout import MODEL_FILES

# What the manual documents beside the names in `__all__`. Other members of these are private.
MEMBERS = {
    "tfrl:Episodes": "from_arrays load save",
    "tfrl:EnvContext": "__init__",
    "tfrl:GraphEnv": "initial observe transition",
    "tfrl:Policy": "act act_batch as_keras close finish seed",
    "tfrl:PPOConfig": "build replace",
    "tfrl:returns": "gae vtrace",
    "tfrl:testing": "check_core",
    "tfrl.models:core": "scan",
    "tfrl.training.algorithm:Algorithm": "train save export stop get_weights set_weights policy "
    "foreach_env learner_thread",
    **{
        f"tfrl.algos.{algo.lower()}:{algo}Learner": "loss"
        for algo in ("PG", "A2C", "A3C", "PPO", "IMPALA", "DQN", "SAC")
    },
}
PRIVATE = {"tfrl.train(stop_at=None)"}


def current():
    return sorted({*_python(), *_settings(), *_commands(), *_choices()} - PRIVATE)


def signature(name, function):
    """A new parameter adds a line if it has a default and moves no other; else it changes one."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = []
    for index, p in enumerate(parameters):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f"={p.default!r}"
        if not (stars or default):
            required.append(p.name)
        yield f"{name}({stars}{p.name}{default})"
        if p.kind <= p.POSITIONAL_OR_KEYWORD:
            yield f"{name}({p.name}) is argument {index}"
    yield f"{name} requires ({', '.join(required)})"


def _python():
    for module in (tfrl, rllib):
        for key in module.__all__:
            yield from _describe(f"{module.__name__}.{key}", getattr(module, key))
    for path, members in MEMBERS.items():
        module, name = path.split(":")
        owner = pkgutil.resolve_name(f"{module}.{name}")
        for key in members.split():
            yield from _describe(f"{module}.{name}.{key}", getattr(owner, key))


def _describe(name, thing):
    yield name
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from signature(name, thing)
    elif isinstance(thing, type) and issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])


def _settings():
    """Defaults are left free to improve: a stored config states every value."""
    for cls in (*CONFIGS.values(), *MODELS.values(), CustomConfig):
        for key, field in cls.model_fields.items():
            name = f"{cls.__name__}.{key}"
            yield name if field.is_required() else f"{name} may be left out"
            if get_origin(field.annotation) is Literal:
                yield from (f"{name} takes {value!r}" for value in get_args(field.annotation))


def _commands():
    for command in COMMANDS:
        module, before = importlib.import_module(f"tfrl.bin.{command}"), set(flags.FLAGS)
        with flagsaver.flagsaver(), mock.patch.object(app, "run"), mock.patch.dict(os.environ):
            module.run()  # Defines the flags, and stops short of parsing them.
            own = [flags.FLAGS[name] for name in set(flags.FLAGS) - before]
        for flag in own:
            yield f"tfrl {command} --{flag.name}: {flag.flag_type()} = {flag.default!r}"


def _choices():
    for kind, names in {"algo": CONFIGS, "model": MODELS, "format": MODEL_FILES}.items():
        yield from (f"--{kind}={name}" for name in names)
    yield from (f"--env={name}" for name in gymnasium.registry if name.startswith("tfrl/"))
