"""The package is described in pyproject.toml."""

from setuptools import setup

# setuptools' usual `build/` is the same name as Bazel's `BUILD` on a case-insensitive disk.
setup(options={"build": {"build_base": ".build"}})
