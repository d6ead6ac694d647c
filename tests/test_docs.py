"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import re

import pytest

from tests.support import ROOT, missing, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Blocks marked `python` run, in order. Those marked `py` need a GPU, a model or a cluster."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def sections(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    source = "\n".join(examples(page))
    for package in set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE)):
        if importlib.util.find_spec(package) is None:
            missing(package)
    # In a file, because TileLang, Triton and Paddle read their functions' source.
    (tmp_path / "page.py").write_text(source + "\nprint('reached the end')")

    printed = run_python(
        "import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path
    )

    assert printed.endswith("reached the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)

    for name, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not section or section in sections(target)


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()

    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
