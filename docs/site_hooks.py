"""MkDocs hooks. The README becomes the front page, and its links give the order of the pages."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# Pages that live outside docs/, and their names in the site.
ADOPTED = {ROOT / "README.md": "index.md", ROOT / "datasets/README.md": "datasets.md"}
LINK = re.compile(r"\[([^\]\n]+)\]\(([\w./-]+)(#[\w-]+)?\)")
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)


def on_config(config):
    """Group the pages as the README's manual does. Any that it omits go in the last group."""
    manual = (ROOT / "README.md").read_text("utf-8").split("\n## Manual\n")[1]
    groups = {
        section.splitlines()[0]: re.findall(r"\]\(docs/([\w-]+\.md)\)", section)
        for section in manual.split("\n### ")[1:]
    }
    listed = {"index.md"}.union(*groups.values())
    pages = [*sorted(page.name for page in DOCS.glob("*.md")), *ADOPTED.values()]
    groups[list(groups)[-1]] += [page for page in pages if page not in listed]
    config.nav = ["index.md", *({title: group} for title, group in groups.items())]


def on_files(files, config):
    for path, name in ADOPTED.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    """Rewrite the links and tables that suit the repository, so that they suit the site."""

    def in_site(link):
        text, target, anchor = link.groups("")
        path = (Path(page.file.abs_src_path).parent / target).resolve()
        if not path.exists():
            return link[0]  # for MkDocs to report
        if path in ADOPTED:
            return f"[{text}]({ADOPTED[path]}{anchor})"
        if path.is_file() and path.is_relative_to(DOCS):
            return f"[{text}]({os.path.relpath(path, DOCS)}{anchor})"
        return text  # a folder or source file, which the site does not hold

    # GitHub needs a backslash before a bar in a table's code, and MkDocs would print it.
    markdown = TABLE_ROW.sub(lambda row: _unescape_bars_in_code(row[0]), markdown)
    return LINK.sub(in_site, markdown)


def _unescape_bars_in_code(row):
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row)
