"""Adds the README, the changelog and the examples to the site, and repoints the links to them.

The pages' links are written for the repository, where those files are outside `docs/`.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    examples = (x for x in (ROOT / "examples").rglob("*.*") if x.suffix != ".pyc")
    names = PAGES | {(name := x.relative_to(ROOT).as_posix()): name for x in examples}
    for source, name in names.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown, page, **_):
    prefix = "docs/" if page.file.src_uri in PAGES.values() else r"\.\./"
    markdown = re.sub(rf'(\]\(|src="){prefix}', r"\1", markdown)
    for source, name in PAGES.items():
        markdown = markdown.replace(f"]({source}", f"]({name}")
    return markdown
