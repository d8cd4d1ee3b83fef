"""What the binaries share: starting, common flags, and how errors and JSON reach the user."""

import contextlib
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import absl.logging
from absl import app, flags

from tfrl.base import registry
from tfrl.base.errors import ConfigError, Error, suggest
from tfrl.configs import plain, text

FLAGS = flags.FLAGS


def run_binary(
    usage: str | None,
    define_flags: Callable[[], None],
    main: Callable[..., int | None],
    *,
    takes_paths: bool = False,
    trains: bool = False,
    full_help: Callable[[], str] = str,
) -> None:
    """Parses the command line and exits with `main`'s status. With `takes_paths`, it gets them."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not trains:  # oneDNN announces itself, and only a convolution's gradient gains from it.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    before = set(FLAGS)
    define_flags()
    flags.DEFINE_multi_string(
        "import", [], "A module to import first, to register your own classes."
    )
    own = [name for name in FLAGS if name not in before]

    def parse(argv: list[str]) -> list[str]:
        if {"--help", "-h", "--helpshort", "--helpfull"} & set(argv):
            print(_help(usage, own) + ("\n" + full_help() if "--helpfull" in argv else ""))
            sys.exit(0)
        try:
            paths = FLAGS(argv)[1:]
        except flags.UnrecognizedFlagError as error:
            hint = " A setting is given as --set=key=value." if "set" in own else ""
            sys.exit(
                _fail(f"Unknown flag --{error.flagname}. {suggest(error.flagname, own)}{hint}", 2)
            )
        except flags.Error as error:
            sys.exit(_fail(error, 2))
        if paths and not takes_paths:
            sys.exit(_fail(f"Unexpected argument {paths[0]!r}; flags look like --name=value.", 2))
        return paths

    def guarded(paths: list[str]) -> int | None:
        _log_plainly()
        try:
            with stdout_to_stderr():
                for module in FLAGS["import"].value or ():
                    registry.import_module(module)
            return main(paths) if takes_paths else main()
        except Error as error:
            return _fail(error, 2 if isinstance(error, ConfigError) else 1)
        except KeyboardInterrupt as interrupt:
            print("Interrupted.", file=sys.stderr)
            return 128 + getattr(interrupt, "number", signal.SIGINT)

    app.run(guarded, flags_parser=parse)


def define_env_flags() -> None:
    """For binaries that make a policy's environment; `env_options` reads them."""
    flags.DEFINE_string("env", None, "The environment. By default, the one used in training.")
    define_set_flag("Changes the environment, as env_config.key=value or wrappers=[...].")


def define_play_flags() -> None:
    """For binaries that play episodes; `play_options` reads them."""
    define_env_flags()
    flags.DEFINE_integer("seed", None, "The random seed, for reproducible episodes.")
    flags.DEFINE_bool(
        "explore",
        None,
        "Samples actions; --noexplore acts greedily. Default: as the policy's run chose.",
    )
    flags.DEFINE_float("target_return", None, "The return to ask a Decision Transformer for.")


def play_options(*more: str) -> dict[str, Any]:
    options = {name: FLAGS[name].value for name in ("seed", "explore", "target_return")}
    return options | env_options(*more)


def define_set_flag(summary: str) -> None:
    flags.DEFINE_multi_string("set", [], f"{summary} Values are YAML. May be repeated.")


def required(name: str) -> Any:
    if FLAGS[name].value in (None, ""):
        raise ConfigError(f"--{name} is required. {FLAGS[name].help}")
    return FLAGS[name].value


def with_set_flags(values: dict[str, Any]) -> dict[str, Any]:
    """`values` after each --set, in order."""
    for assignment in FLAGS["set"].value or ():
        key, equals, value = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise ConfigError(f"--set={assignment} should have the form --set=key=value.")
        values = plain.override(values, key.strip(), text.parse(value, f"--set={assignment}"))
    return values


def env_options(*more: str) -> dict[str, Any]:
    """For binaries that only play: --set reaches the environment's settings, and `more`."""
    values = with_set_flags({})
    others = {key: values.pop(key) for key in more if key in values}
    env_config = values.pop("env_config", None)
    wrappers = values.pop("wrappers", None)
    if values or not isinstance(env_config, dict | None):
        key = next(iter(values), "env_config")
        known = ", ".join(["env_config.key=value", *sorted(more)])
        raise ConfigError(f"Here --set takes only {known} and wrappers, not `{key}`.")
    return {"env": FLAGS.env, "env_config": env_config, "wrappers": wrappers} | others


def printable(value: object) -> str:
    """Names and settings come from files, and must not hold commands for the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(value))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps standard output clean for --json, whatever an environment or a library prints."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def _help(usage: str | None, names: list[str]) -> str:
    lines = [(usage or "").strip(), "", "Flags:"]
    for name in names:
        flag = FLAGS[name]
        default = "" if flag.default in (None, False, []) else f" Default: {flag.default}."
        first = f"  --{name} ".ljust(18)
        meaning = flag.help.partition(";\n")[0]  # absl adds a line to a flag that may be repeated.
        lines += textwrap.wrap(
            meaning + default, 96, initial_indent=first, subsequent_indent=" " * 18
        )
    return "\n".join(lines)


def _fail(error: object, status: int) -> int:
    print(f"error: {error}", file=sys.stderr)
    return status


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)  # Looked up now: rich redirects it.


def _log_plainly() -> None:
    logger = logging.getLogger("tfrl")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)
    absl.logging.set_verbosity(absl.logging.ERROR)  # Also that of every library's logger.
