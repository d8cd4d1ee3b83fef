"""Only `configs/` asks what kind of config it has. Elsewhere, mypy checks each setting."""

import ast
import re

import pytest

from tests.helpers import ROOT
from tfrl.configs.plain import CONFIGS

PACKAGE = ROOT / "tfrl"
A_CONFIG = re.compile(r"(\w+\.)*_?(config|resolved|settings|online|offline)(\.model)?|model")
A_KIND = re.compile(r"\b(?!AlgorithmConfig)\w+(Config|Settings)\b")


def untyped(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target)
            if name.split(".")[-1].lstrip("_") in ("config", "resolved"):
                yield from [node.lineno] * (ast.unparse(node.annotation) == "Any")


def probes(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and len(node.args) > 1:
            name, first, second = map(ast.unparse, (node.func, *node.args[:2]))
            is_kind = name in ("isinstance", "issubclass") and A_KIND.search(second)
            if is_kind or (name in ("getattr", "hasattr") and A_CONFIG.fullmatch(first)):
                yield node.lineno


def found(check, files):
    return [f"{x.relative_to(PACKAGE)}:{line}" for x in files for line in check(x.read_text())]


def test_no_config_is_untyped():
    assert found(untyped, PACKAGE.rglob("*.py")) == []


def test_no_config_is_probed_outside_its_package():
    assert found(probes, set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("configs/*"))) == []


@pytest.mark.parametrize(
    ("check", "source"),
    [
        (untyped, "def f(config: Any): pass"),
        (untyped, "self._config: Any = 1"),
        (probes, "isinstance(x, PPOSettings | None)"),
        (probes, "getattr(self.config, 'data', None)"),
        (probes, "hasattr(config.model, 'units')"),
    ],
)
def test_these_checks_can_fail(check, source):
    assert list(check(source)) == [1]


def test_algos_holds_one_file_an_algorithm_and_nothing_else():
    named = {cls.learner_class.split(":")[0] for cls in CONFIGS.values()}
    files = {f"tfrl.algos.{x.stem}" for x in PACKAGE.glob("algos/*.py") if x.stem != "__init__"}
    assert files <= named
