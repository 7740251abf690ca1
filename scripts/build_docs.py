"""Gathers the README, docs/ and examples/ in build/docs, and builds a site of them.

In a page, the line ``::: mploader.Name`` becomes that name's signature and docstring. The line
``<!-- the other names of mploader.vision -->`` does so for each name that no page has placed, so a
new public name is in the reference without an edit.
"""

import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/docs"
PLACED = re.compile(r"^::: (\S+)", re.MULTILINE)
OTHERS = re.compile(r"^<!-- the other names of (\S+) -->", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]+)")


class Docstrings(griffe.Extension):
    """Gives griffe, which reads the source without running it, what it would miss."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Under "Example:" it expects prose, and under "Examples:" doctests."""
        if text := obj.docstring:
            text.value = re.sub(r"^Example:$", "Examples:", text.value, flags=re.MULTILINE)

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        """Some of the settings' functions are made when their module runs."""
        for path in public_names(mod.path) if mod.path == "mploader.config" else ():
            if (name := path.rpartition(".")[2]) not in mod.members:
                made = pkgutil.resolve_name(path)
                taken = griffe.Parameters(
                    *map(griffe.Parameter, inspect.signature(made).parameters)
                )
                text = griffe.Docstring(made.__doc__, parser="google")
                mod[name] = griffe.Function(name, parameters=taken, docstring=text)
                self.on_instance(obj=mod[name])


def place_in_site(path: Path) -> Path:
    name = path.relative_to(ROOT).as_posix().removeprefix("docs/")
    name = {"README.md": "index.md", "LICENSE": "license.md"}.get(name, name)
    return BUILD / "pages" / re.sub(r"\.py$", ".md", name)


def as_page(path: Path) -> str:
    """Its Markdown, with links to where the files are in the site."""
    if path.suffix != ".md":
        language = "python" if path.suffix == ".py" else "text"
        return f"# {path.name}\n\n```{language}\n{path.read_text()}```\n"

    def moved(link: re.Match[str]) -> str:
        target = place_in_site((path.parent / link[1]).resolve())
        return f"]({os.path.relpath(target, place_in_site(path).parent)}"

    return LINK.sub(moved, path.read_text())


def public_names(parent: str) -> list[str]:
    holder = pkgutil.resolve_name(parent)
    names = sorted((name for name in dir(holder) if not name.startswith("_")), key=str.lower)
    return [f"{parent}.{name}" for name in names if not inspect.ismodule(getattr(holder, name))]


def main() -> None:
    shutil.rmtree(BUILD, ignore_errors=True)
    shutil.copytree(ROOT / "docs", BUILD / "pages")
    (BUILD / "pages/site.yml").rename(BUILD / "site.yml")
    paths = [*ROOT.glob("*.md"), ROOT / "LICENSE", *ROOT.glob("docs/**/*.md")]
    pages = {path: as_page(path) for path in [*paths, *ROOT.glob("examples/*.py")]}
    placed = {name for text in pages.values() for name in PLACED.findall(text)}

    def others(line: re.Match[str]) -> str:
        return "\n\n".join(f"::: {name}" for name in public_names(line[1]) if name not in placed)

    for path, text in pages.items():
        place_in_site(path).parent.mkdir(exist_ok=True)
        place_in_site(path).write_text(OTHERS.sub(others, text))
    command = [sys.executable, "-m", "zensical", "build", "--strict", "--config-file", "site.yml"]
    if status := subprocess.run(command, cwd=BUILD).returncode:
        sys.exit(status)
    print(f"Open {BUILD / 'site/index.html'}")
    print(f"Its search needs a server: python -m http.server -b 127.0.0.1 -d {BUILD / 'site'}")


if __name__ == "__main__":
    main()
