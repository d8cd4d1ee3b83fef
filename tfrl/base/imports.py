"""Makes another process import the same files as this one, whatever its working directory holds."""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Self


@dataclasses.dataclass(frozen=True)
class Imports:
    paths: Sequence[str]
    files: Mapping[str, str]  # Of the top-level modules so far, which `paths` may no longer find.

    @classmethod
    def here(cls) -> Self:
        files = {}
        for name, module in sys.modules.copy().items():
            # Not `module.__spec__`, which would load a lazy module.
            if "." not in name and isinstance(module, type(sys)):
                spec = object.__getattribute__(module, "__dict__").get("__spec__")
                if spec and spec.name == name and spec.has_location:
                    files[name] = spec.origin
        return cls([os.path.abspath(path) for path in sys.path], files)  # noqa: PTH100

    def adopt(self) -> None:
        sys.path[:] = dict.fromkeys([*self.paths, *sys.path])
        sys.meta_path[:] = [self, *(x for x in sys.meta_path if not isinstance(x, Imports))]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """For Python's import system. Another machine may lack the file."""
        if not (name in self.files and (file := Path(self.files[name])).is_file()):
            return None
        # OpenCV puts its own directory on the path, and imports its name again to get its binary.
        is_nested = name == "cv2" and str(file.resolve().parent) in sys.path
        return None if is_nested else importlib.util.spec_from_file_location(name, file)
