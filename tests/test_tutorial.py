"""The tutorial at its real size, in a shell. test_docs.py runs most of it for one iteration."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from tools import notebook

ROOT = notebook.PAGE.parent.parent


def test_the_notebook_is_current():
    assert notebook.NOTEBOOK.read_text() == notebook.as_notebook(notebook.PAGE.read_text())


def test_a_notebook_has_the_commands_and_files_but_no_output():
    page = "A\n<!-- b -->\n```console\n$ c \\\n  d\nout\n$ e\n```\n```python\n# f.py\ng\n```\nH\n"
    assert list(notebook.cells(page)) == [
        ("markdown", "A"),
        ("code", "%%bash\nc \\\n  d\ne"),
        ("code", "%%writefile f.py\ng"),
        ("markdown", "H"),
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def bash(script, directory):
    """Gives the script's output, and ends its server too if it fails."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "no_proxy": "localhost"}
    env["PATH"] = f"{directory / 'bin'}{os.pathsep}{env['PATH']}"
    with (log := directory / "output").open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-ec", script], cwd=directory, env=env, **options)
    try:
        assert shell.wait(300) == 0, log.read_text()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        raise
    return log.read_text()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_tutorial_does_what_it_says(tmp_path):
    (tfrl := tmp_path / "bin/tfrl").parent.mkdir()
    tfrl.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tfrl "$@"\n')
    tfrl.chmod(0o755)
    port, output = free_port(), ""
    for source in (x for kind, x in notebook.cells(notebook.PAGE.read_text()) if kind == "code"):
        magic, body = source.split("\n", 1)
        if magic == "%%bash":
            body = body.replace("tfrl serve", f"tfrl serve --port=0 --rest_api_port={port}")
            output += bash(body.replace(":8501/", f":{port}/"), tmp_path)
        else:
            (tmp_path / magic.removeprefix("%%writefile ")).write_text(body)

    returns = {
        path.parent.name: json.loads(path.read_text().splitlines()[-1])["episode_reward_mean"]
        for path in tmp_path.glob("runs/**/metrics.jsonl")
    }
    assert max(returns["mlp"], returns["mlp-2"]) < 0.7, output
    assert min(returns["gru"], returns["gru-2"]) > 0.9, output
    assert "1. needs_memory" in output and "--model=gru" in output
    assert (tmp_path / "curves.png").exists()
    assert re.findall(r"Cue (\d): door (\d)", output) == [("0", "0"), ("1", "1")]
