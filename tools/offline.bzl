"""Stands in for the repositories that Bazel 7 would download, by forwarding to its own rules."""

_PYTHON = ["py_binary", "py_library", "py_runtime", "py_runtime_pair", "py_test"]
_CC = ["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]

def _forward(rules):
    return "\n".join(["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(rule) for rule in rules])

def _write(repository):
    for build_file in ["BUILD", "cc/BUILD", "python/BUILD"]:
        repository.file(build_file)
    repository.file("python/defs.bzl", _forward(_PYTHON))
    repository.file("cc/defs.bzl", _forward(_CC))
    repository.file("bzl_library.bzl", "def bzl_library(**kwargs):\n    pass\n")

native_rules = repository_rule(implementation = _write)
