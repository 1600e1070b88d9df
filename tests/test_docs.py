"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import lens_binding as lb
from lens_binding import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_run(page, pretrained, monkeypatch, tmp_path, capsys):
    lens, attach = pretrained("openai-community/gpt2"), lb.attach
    monkeypatch.setattr(lb, "attach", lambda m: lens if isinstance(m, str) else attach(m))
    monkeypatch.setattr(registry, "_decorated", {})
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    exec(compile(code, page.name, "exec"), {"__name__": __name__})
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / name).exists()
    for name, anchor in re.findall(r"\]\(([\w/.]*\.md|)#?([\w-]*)\)", page.read_text()):
        target = (page.parent / (name or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
