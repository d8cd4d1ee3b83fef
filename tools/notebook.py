"""Writes docs/tutorial.ipynb from docs/tutorial.md: `python tools/notebook.py`."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/tutorial.md"
NOTEBOOK = PAGE.with_suffix(".ipynb")


def cells(page):
    """Each cell's type and source. A `console` block gives its commands, without their output."""
    parts = re.split(r"^```(\w+)\n(.*?)^```$", page, flags=re.M | re.S)
    for prose, language, code in zip(
        parts[::3], [*parts[1::3], ""], [*parts[2::3], ""], strict=True
    ):
        if prose := re.sub(r"<!--.*?-->", "", prose, flags=re.S).strip():
            yield "markdown", prose
        if language == "console":
            yield "code", "\n".join(["%%bash", *re.findall(r"^\$ ((?:.*\\\n)*.*)", code, re.M)])
        elif language == "sh":
            yield "code", f"%%bash\n{code.strip()}"
        elif language == "python":
            yield "code", re.sub(r"\A# (\w+\.py)\n", r"%%writefile \1\n", code.strip())


def as_notebook(page):
    unrun = {"execution_count": None, "outputs": []}
    notebook = {
        "cells": [
            {"cell_type": kind, "id": f"cell-{i}", "metadata": {}, "source": text.splitlines(True)}
            | (unrun if kind == "code" else {})
            for i, (kind, text) in enumerate(cells(page))
        ],
        "metadata": {"kernelspec": {"display_name": "Python 3", "name": "python3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(notebook, indent=1) + "\n"


if __name__ == "__main__":
    NOTEBOOK.write_text(as_notebook(PAGE.read_text()))
