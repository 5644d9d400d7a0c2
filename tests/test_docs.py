"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    p.name: p.read_text("utf-8") for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def program(text):
    """A page's Python blocks, each at its own line numbers so that a traceback finds it."""
    code = ""
    for block in re.finditer(r"^( *)```python\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL):
        code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n"))
        code += re.sub(rf"(?m)^{block[1]}", "", block[2])
    return code


def test_blocks_keep_their_order_and_lines():
    page = "a\n```python\nx = 1\n```\n```sh\nls\n```\n- b\n  ```python\n  if x:\n      y\n  ```\n"
    assert program(page) == "\n\nx = 1\n\n\n\n\n\n\nif x:\n    y\n"


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if program(text)])
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page}.py"
    script.write_text(program(PAGES[page]), "utf-8")
    env = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [link for link in links if not (folder / link).exists()] == []
