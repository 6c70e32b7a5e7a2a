import re

import pytest

from support import ROOT, commands

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / path if path else page
        assert other.exists() and (not anchor or anchor in anchors(other)), f"{path}#{anchor}"


def test_every_command_shown_has_those_flags():
    shown = [
        line
        for page in PAGES
        for line in re.findall(r"(?:\n(?=.* --)|`|\$ )hybridcheck ((?:driver )?\w+)( [^`\n]*)", page.read_text())
    ]
    assert len(shown) > 10
    for name, rest in shown:
        flags = {flag for parameter in commands()[name].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r" (--[\w-]+)", re.sub(r'"[^"]*"', "", rest))) <= flags, name + rest
