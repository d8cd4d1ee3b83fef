"""The manual's links resolve, and its commands and code run, at small sizes.

A page's `sh`, `console` and `python` blocks run in order, in a directory that holds what the quick
start left, `examples/`, and every block of any page whose first line is a file's name, as in
`# rules.py`. Two comments, which a reader does not see, may stand before a block:

    <!-- not run: the reason -->
    <!-- given
    Python that makes what the block takes for granted.
    -->
"""

import contextlib
import faulthandler
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from absl.testing import flagsaver
from markdown_it import MarkdownIt

import tfrl
from tfrl.analysis import collecting
from tfrl.base import registry
from tfrl.bin import main, serve
from tfrl.serving.server.host import Host
from tfrl.training import setup

ROOT = Path(__file__).parent.parent
QUICK_START = ROOT / "docs/quick-start.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Commands that install, need other programs, measure, or are the tests' own business.
NOT_RUN = re.compile(
    r"(pip|git|make|bazel|docker|ray|sbatch|tensorboard|pytest) "
    r"|python (-m )?(benchmarks|tests|pip|venv)\b"
    r"|bash examples/serving/"  # tests/serving runs it, where there are curl and jq.
)
LANGUAGES = {"sh", "console", "python", "csv", "json", "text", "yaml"}
SMALL = {
    "xla": False,
    "num_workers": 0,
    "updates_per_iteration": 2,
    "evaluation_episodes": 1,
    "evaluation_interval": 1,
}


class Step(NamedTuple):
    where: str
    kind: str  # "python", "command", or the name of the file that it is.
    text: str


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def steps(page):
    """What there is to run or to write on a page."""
    is_marked = False
    for token in tokens(page):
        text, where = token.content, token.map and f"{page.name}:{token.map[0] + 1}"
        if token.type == "html_block" and text.startswith("<!-- given\n"):
            yield Step(where, "python", text.strip().removeprefix("<!-- given").removesuffix("-->"))
        elif token.type == "fence" and not is_marked:
            if name := re.match(r"# (\w+\.(py|yaml))\n", text):
                yield Step(where, name[1], text)
            elif token.info == "python":
                yield Step(where, "python", text)
            elif token.info in ("sh", "console"):
                yield from (Step(where, "command", line) for line in commands(token))
        is_marked = token.type == "html_block" and text.startswith("<!-- not run: ")


def commands(block):
    lines = block.content.replace("\\\n", " ").splitlines()
    if block.info == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return [line for line in lines if shlex.split(line, comments=True) and not NOT_RUN.match(line)]


def anchors(page):
    """As GitHub makes them."""
    parsed, found = tokens(page), set()
    for title in (parsed[i + 1] for i, token in enumerate(parsed) if token.type == "heading_open"):
        words = "".join(child.content for child in title.children).lower()
        name = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        found.add(next(x for x in (name, *(f"{name}-{i}" for i in range(1, 99))) if x not in found))
    return found


def broken_links(page):
    for child in (child for token in tokens(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if link and not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


def shrink():
    """Makes this process train for one iteration, play two episodes, and do without XLA and Ray."""
    import tensorflow as tf

    # Optimising a graph takes longer than its one run here.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    os.environ |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}  # For videos.
    build, train, evaluate, collect = setup.build, tfrl.train, tfrl.evaluate, collecting.collect

    def small_build(config, *args, **options):
        changes = {key: value for key, value in SMALL.items() if getattr(config, key, None)}
        return build(config.replace(**changes), *args, **options)

    def short_train(*args, callback=lambda result: None, **options):
        return train(*args, callback=lambda result: bool(callback(result)) or True, **options)

    def short_evaluate(policy, episodes=100, **options):
        return evaluate(policy, episodes if options.get("data") else 2, **options)

    setup.build, tfrl.train = small_build, short_train
    tfrl.evaluate = short_evaluate
    collecting.collect = lambda policy, out, _, **options: collect(policy, out, 2, **options)


class Reader:
    """Follows one page. Its servers take free ports, which stand in for those in the text."""

    def __init__(self, cleanup):
        self.cleanup, self.names, self.addresses = cleanup, {"__name__": "__main__"}, {}

    def follow(self, step):
        text = re.sub(r"\w+://[^/\s]*", self.own_address, step.text)
        assert not re.search(r"""[=\s"'][/~]/?\w""", text), "a path leaves the page's directory"
        if step.kind == "python":
            exec(compile(text, step.where, "exec"), self.names)
        else:
            self.command([word for word in shlex.split(text, comments=True) if word != "&"])

    def own_address(self, match):
        assert match[0] in self.addresses, f"the page has started no server at {match[0]}"
        return self.addresses[match[0]]

    def command(self, words):
        try:
            match words:
                case ["tfrl", *_]:
                    sys.argv = words
                    with flagsaver.flagsaver(), mock.patch.object(serve, "Host", self.serve):
                        main.main()
                case ["python", script, *_] if script.endswith(".py"):
                    sys.argv = words[1:]
                    runpy.run_path(script, run_name="__main__")
                case _:
                    raise ValueError("no such command here: mark the block <!-- not run: why -->")
        except SystemExit as done:
            # One iteration misses any return or limit, which is status 3 or 4.
            assert done.code in (None, 0, 3, 4), f"the exit status is {done.code}"

    def serve(self, export_dir, name, *, rest_api_port, port, **options):
        options |= {"host": "127.0.0.1", "rest_api_port": 0, "port": 0}
        host = self.cleanup.enter_context(Host(export_dir, name, **options))
        self.addresses[f"http://localhost:{rest_api_port}"] = host.rest_address.split("/v1/")[0]
        self.addresses[f"grpc://localhost:{port}"] = host.grpc_address.rpartition("/")[0]
        sys.exit(0)  # It serves on, as if in the background.


def follow(page, directory):
    """Runs in the other process."""
    os.chdir(directory)
    sys.path.insert(0, str(directory))  # As for a script that is run there.
    faulthandler.dump_traceback_later(300, exit=True)  # A block that hangs must not hang pytest.
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(faulthandler.cancel_dump_traceback_later)
        reader = Reader(cleanup)
        for step in steps(page):
            try:
                if step.kind in ("python", "command"):
                    reader.follow(step)
                elif step.kind.endswith(".py") and f"python {step.kind}" not in page.read_text():
                    registry.import_module(step.kind.removesuffix(".py"))
            except Exception as error:
                raise AssertionError(f"{step.where}: {error!r}, in\n{step.text}") from error


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Every page shares one process: TensorFlow loads once, and the commands' flags, handlers and
    registrations stay out of the other tests."""
    start = tmp_path_factory.mktemp("quick-start")
    (start / "examples").symlink_to(ROOT / "examples")
    for step in (step for page in PAGES for step in steps(page) if "." in step.kind):
        assert not (start / step.kind).exists(), f"{step.where}: another block is {step.kind} too"
        (start / step.kind).write_text(step.text)

    def run(page):
        directory = shutil.copytree(start, tmp_path_factory.mktemp("page") / "in", symlinks=True)
        process.submit(follow, page, directory).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), shrink) as process:
        process.submit(follow, QUICK_START, start).result()
        yield run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert not list(broken_links(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_running_for_lack_of_a_language(page):
    assert {token.info for token in tokens(page) if token.tag == "code"} <= LANGUAGES


def test_a_missing_page_picture_or_anchor_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# It's `ok`\n\n[a](#its-ok) [b](a.md#gone) ![c](c.png) [d](d.md) `[e](e.md)`")
    assert list(broken_links(page)) == ["a.md#gone", "c.png", "d.md"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p != QUICK_START and any(steps(p))], ids=lambda page: page.name
)
def test_the_code_runs_after_the_quick_start(page, run):
    run(page)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("sh\ntfrl evaluate --policy=runs/demo --episode=1", "exit status is 2"),
        ("console\n$ tfrl evaluate \\\n  --policy=runs/gone", "exit status is 1"),
        ("sh\ntfrI train", "no such command"),
        ("python\nimport tfrl\ntfrl.PPOConfig(gama=1)", "no setting 'gama'"),
    ],
)
def test_a_wrong_block_fails(block, message, run, tmp_path):
    (tmp_path / "wrong.md").write_text(f"# Wrong\n\n```{block}\n```\n")
    with pytest.raises(AssertionError, match=f"wrong.md:3: .*{message}"):
        run(tmp_path / "wrong.md")
