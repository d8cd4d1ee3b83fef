"""Bazel's entry point for the tests."""

import sys

import pytest

if __name__ == "__main__":
    sys.exit(pytest.main(["tests", "-p", "no:cacheprovider", *sys.argv[1:]]))
