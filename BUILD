# Bazel uses the Python on PATH and its packages: activate an environment with `.[all,dev]` first.
load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

py_library(
    name = "lib",
    srcs = glob(["tfrl/**/*.py"]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "cli",
    srcs = ["tfrl/__main__.py"],
    main = "tfrl/__main__.py",
    deps = [":lib"],
)

# One binary for each command of the `tfrl` script: //:train, //:evaluate and so on.
[
    py_binary(
        name = source[len("tfrl/bin/"):-len(".py")],
        srcs = [source],
        main = source,
        deps = [":lib"],
    )
    for source in glob(
        ["tfrl/bin/*.py"],
        exclude = ["tfrl/bin/%s.py" % name for name in ["__init__", "common", "interrupts", "main", "progress", "settings"]],
    )
]

[
    py_test(
        name = name,
        size = "enormous",
        srcs = ["tools/notebook.py", "tools/run_pytest.py"] + glob(["tests/**/*.py", "examples/**/*.py"]),
        args = ["-m", "'%s'" % marks],
        data = ["CHANGELOG.md", "README.md", "pyproject.toml"] + glob(
            ["benchmarks/**", "docs/**", "examples/**", "tests/**"],
            exclude = ["**/*.pyc"],
        ),
        main = "tools/run_pytest.py",
        tags = tags,
        deps = [":lib"],
    )
    for name, marks, tags in [("fast_tests", "not slow and not thorough", []), ("slow_tests", "slow or thorough", ["manual"])]
]
