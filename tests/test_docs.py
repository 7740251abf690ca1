import re

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, script):
    monkeypatch.chdir(tmp_path)
    process = script("\n".join(EXAMPLE.findall(page.read_text())))
    errors = process.communicate(timeout=150)[1]
    assert process.returncode == 0, errors


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = {
        (page.name, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    }
    assert [link for link in linked if not link[1].exists()] == []
    assert {("README.md", page) for page in PAGES[1:]} <= linked
