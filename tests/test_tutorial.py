"""The tutorials at their real size, in a shell. test_docs.py runs them for one iteration."""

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
WAIT = "curl -s -o /dev/null --retry 60 --retry-delay 1 --retry-connrefused"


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
        assert shell.wait(900) == 0, log.read_text()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        raise
    return log.read_text()


def follow(page, directory):
    """Writes the page's files, and runs its commands in one shell, on free ports."""
    (directory / "bin").mkdir(exist_ok=True)
    for name, module in ("tfrl", "-m tfrl"), ("python", ""):
        program = directory / "bin" / name
        program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {module} "$@"\n')
        program.chmod(0o755)
    text, script, rest, grpc = page.read_text(), [], free_port(), free_port()
    for body, name in re.findall(r"^```\w+\n(# (\w+\.\w+)\n.*?)^```$", text, flags=re.M | re.S):
        (directory / name).write_text(body)
    for source in (x for kind, x in notebook.cells(text) if x.startswith("%%bash")):
        body = source.replace("tfrl serve", f"tfrl serve --port={grpc} --rest_api_port={rest}")
        script.append(body.split("\n", 1)[1])
        if body.endswith("&"):  # A reader waits for the server, and stops it at the end.
            script.append(f"trap 'kill $!' EXIT; {WAIT} localhost:{rest}")
    joined = "\n".join(script).replace(":8501/", f":{rest}/").replace(":8500/", f":{grpc}/")
    return bash(joined, directory)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_tutorials_on_logs_and_production_do_what_they_say(tmp_path):
    shutil.copy(ROOT / "examples/depot.py", tmp_path)
    output = follow(ROOT / "docs/tutorial-logs.md", tmp_path)
    assert "better than the one that made the log" in output, output
    assert "It samples its actions" in output and "history unlike any" in output, output
    assert "The policy is better: its lead" in output, output
    output = follow(ROOT / "docs/tutorial-production.md", tmp_path)
    assert "No input differs" in output and re.search("- Sold: .* another unit", output), output
    assert "serving/depot/2  withdrawn" in output
    assert (tmp_path / "evidence.png").exists() and (tmp_path / "drift.png").exists()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_tutorial_does_what_it_says(tmp_path):
    output = follow(notebook.PAGE, tmp_path)
    returns = {
        path.parent.name: json.loads(path.read_text().splitlines()[-1])["episode_reward_mean"]
        for path in tmp_path.glob("runs/**/metrics.jsonl")
    }
    assert max(returns["mlp"], returns["mlp-2"]) < 0.7, output
    assert min(returns["gru"], returns["gru-2"]) > 0.9, output
    assert "1. needs_memory" in output and "--model=gru" in output
    assert (tmp_path / "curves.png").exists()
    assert re.findall(r"Cue (\d): door (\d)", output) == [("0", "0"), ("1", "1")]
