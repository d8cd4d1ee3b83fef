import ast

from tests.helpers import ROOT, python

# Each may import only from its own layer and those before it.
LAYERS = [
    "errors files generators registry schedules spaces",
    "configs",
    "compiling distributions recycling returns",
    "models",
    "policy",
    "envs",
    "rollout",
    "data",
    "algos",
    "serving",
    "training",
    "testing __init__",
    "compat",
    "bin __main__",
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def imports():
    """(file, what it imports) for the whole package."""
    for path in (ROOT / "tfrl").rglob("*.py"):
        file = path.relative_to(ROOT / "tfrl").as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_one_way():
    against = set()
    for file, name in imports():
        package, part, *_ = [*name.split("."), "__init__"]
        own = RANK[file.split("/")[0].removesuffix(".py")]
        if package == "tfrl" and RANK.get(part, RANK["__init__"]) > own:
            against.add(file)
    assert against == {"configs/common.py"}  # config.build()


def test_only_the_pools_hosts_call_ray():
    users = {file for file, name in imports() if name.split(".")[0] == "ray"}
    assert {file for file in users if not file.startswith("compat/")} == {"rollout/ray_hosts.py"}


def test_importing_loads_no_tensorflow_and_defines_no_flags(tmp_path):
    code = (
        "import sys; from absl import app, flags; before = set(flags.FLAGS); "
        "import tfrl, tfrl.bin.train, tfrl.bin.evaluate; "
        "print(set(flags.FLAGS) - before, {'tensorflow', 'ray'} & set(sys.modules))"
    )
    assert python("-c", code, cwd=tmp_path).stdout == "set() set()\n"
