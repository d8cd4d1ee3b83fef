import ast
import graphlib

import pytest

from tests.helpers import ROOT, python

# Each may import only from itself and those before it.
LAYERS = """
base specs configs ops models envs replay datasets cluster rollout learning algos sources storage
serving estimation training analysis experiments api returns testing __init__ compat bin __main__
""".split()  # noqa: SIM905
PACKAGE = ROOT / "tfrl"


def nodes():
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE).as_posix()
        yield from ((file, node) for node in ast.walk(ast.parse(path.read_text())))


def imports():
    """(file, what it imports), wherever in the file that is."""
    for file, node in nodes():
        if isinstance(node, ast.Import):
            yield from ((file, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def file_of(name):
    parts = name.split(".")[1:]
    stems = ("/".join(parts[:count]) for count in range(len(parts), -1, -1))
    files = (x.lstrip("/") for stem in stems for x in (f"{stem}.py", f"{stem}/__init__.py"))
    return next(file for file in files if (PACKAGE / file).is_file())


EDGES = {(file, file_of(name)) for file, name in imports() if name.split(".")[0] == "tfrl"}


def upward(edges):
    def rank(file):
        return LAYERS.index(file.split("/")[0].removesuffix(".py"))

    return {(file, used) for file, used in edges if rank(used) > rank(file)}


def require_no_circle(edges):
    sorter = graphlib.TopologicalSorter()
    for file, used in edges:
        sorter.add(file, used)
    sorter.prepare()


def test_imports_point_one_way():
    assert upward(EDGES) == set()
    assert upward({(used, file) for file, used in EDGES})


def test_no_files_import_each_other_in_a_circle():
    require_no_circle(EDGES)
    with pytest.raises(graphlib.CycleError):
        require_no_circle(EDGES | {("learning/batch.py", "algos/ppo.py")})


def users(module):
    return {file for file, name in imports() if f"{name}.".startswith(f"{module}.")}


def test_only_the_pools_hosts_call_ray():
    assert {file.split("/")[0] for file in users("ray")} == {"cluster", "compat"}


@pytest.mark.slow
def test_nothing_is_mocked_and_private_modules_are_imported_in_one_file():
    assert users("unittest") | users("keras.src") == set()
    assert users("tensorflow.python") == {"ops/tf_private.py"}


def test_importing_loads_no_tensorflow_and_defines_no_flags(tmp_path):
    code = (
        "import sys; from absl import app, flags; before = set(flags.FLAGS); "
        "import tfrl, tfrl.bin.train, tfrl.bin.evaluate; "
        "print(set(flags.FLAGS) - before, {'tensorflow', 'ray'} & set(sys.modules))"
    )
    assert python("-c", code, cwd=tmp_path).stdout == "set() set()\n"
