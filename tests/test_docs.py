"""The manual's links lead somewhere, and its commands work."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass

import msgspec
import pytest

from hybridcheck.cli.options import parse_settings
from hybridcheck.targets.faults import find_fault
from hybridcheck.targets.spec import parse_target
from hybridcheck_reference.config import CONFIGS
from hybridcheck_reference.families import FAMILIES
from support import EXAMPLE, ROOT, commands, commit_all

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# A checkout, an engine, a server, a GPU or a file of the reader's. Such a command is only parsed.
NEEDS_MORE = re.compile(
    r"^(check|driver|serve|store ucm)\b|--(python|launch|gpu|device)\b|\b(FILE|PATH|NAME|my_\w+)\b|\.\./|http://"
)
REPOSITORY_PATH = re.compile(r"(?:benchmarks|cases|examples|findings|harness|reference|tests|tools)/[\w./-]*$")
# These keep the runs short. Of a repeated option, the last value counts.
SHORTER = {
    "faults": ["storage-restores-kv-only", "--schedules", "2", "--no-baselines"],
    "fuzz": ["--schedules", "2", "--seed", "0", "--family", "full"],
    "store": ["--schedules", "5", "--seed", "0"],
    "verify": ["--model", "witness", "--mode", "normal"],
}


@dataclass(frozen=True)
class Command:
    name: str
    arguments: tuple[str, ...]
    folder: str  # of a `cd` before it
    python_path: str

    def __str__(self):
        return shlex.join([*self.name.split(), *self.arguments])

    @property
    def is_only_a_name(self):
        """As in "`hybridcheck store` tests a backend"."""
        return not self.arguments and any(each.required for each in commands()[self.name].params)


def code_of(page):
    """The lines of each fenced block, and each piece of inline code as a block of one line."""
    for block, inline in re.findall(r"(?s)```\w*\n(.*?)```|`([^`]+)`", page.read_text()):
        yield block.replace("\\\n", " ").splitlines() if block else [inline.replace("\n", " ")]


def commands_of(page):
    for lines in code_of(page):
        folder = "."
        for line in lines:
            if match := re.match(r"cd (examples/\S+)", line):
                folder = match[1]
            if match := re.match(r"(?:\$ )?(?:PYTHONPATH=(\S+) )?hybridcheck ((?:driver )?\w+)(.*)", line):
                arguments = shlex.split(match[3].partition(" > ")[0], comments=True)
                yield Command(match[2], tuple(arguments), folder, match[1] or "")


SHOWN = [*dict.fromkeys(command for page in PAGES for command in commands_of(page))]
WHOLE = [command for command in SHOWN if not command.is_only_a_name]
RUNNABLE = [command for command in WHOLE if not NEEDS_MORE.search(str(command))]


def anchors(page):
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    named = re.findall(r'<a id="(\w+)"', text)
    return {*named, *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / path if path else page
        assert other.exists() and (not anchor or anchor in anchors(other)), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_make_target_exists(page):
    makefile = (ROOT / "Makefile").read_text()
    targets = {*re.findall(r"(?m)^([\w-]+):", makefile)}
    targets |= {f"{folder}/ready" for folder in re.findall(r"(?m):= (\.venv-[\w-]+)$", makefile)}
    shown = {match[1] for lines in code_of(page) for line in lines if (match := re.match(r"make (\S+)", line))}
    assert shown <= targets


def test_the_commands_of_the_manual_are_found():
    assert {command.name for command in RUNNABLE} >= {"bisect", "fuzz", "golden", "init", "store", "verify"}
    assert len(WHOLE) > 50


@pytest.mark.parametrize("command", WHOLE, ids=str)
def test_a_command_parses_and_names_only_what_exists(command):
    values = commands()[command.name].make_context(command.name, [*command.arguments]).params

    for word in command.arguments:
        if REPOSITORY_PATH.match(word):
            assert (ROOT / word.removesuffix("NAME.yaml")).exists()
    if target := values.get("target"):
        parse_target(target)
        if target.startswith("fault:"):
            find_fault(target.removeprefix("fault:"))
    assert {*(values.get("families") or ()), values.get("family", "full")} <= {*FAMILIES}
    if command.name != "store":  # whose keys are the store's own
        keys = {field.encode_name for kind in CONFIGS.values() for field in msgspec.structs.fields(kind)}
        assert {*parse_settings(values.get("settings"))} <= keys


@pytest.mark.parametrize("command", RUNNABLE, ids=str)
def test_a_command_that_needs_nothing_else_runs(command, cli, tmp_path, monkeypatch):
    if command.name != "init":
        for folder in ("cases", "golden", "examples"):
            shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path / command.folder)
    monkeypatch.setenv("PYTHONPATH", command.python_path)
    monkeypatch.setattr("sys.path", [*sys.path])

    status, output = cli(command.name, *command.arguments, *SHORTER.get(command.name, ()))

    # Some show a failure on purpose, and a search this short may be inconclusive.
    assert status in (0, 1, 3), output


def test_the_failing_report_of_the_manual_is_the_real_one(cli, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    commit_all(tmp_path, "base")
    source = tmp_path / "block_cache.py"
    source.write_text(source.read_text().replace("hashes[-1]", "hashes[0]"))
    status, output = cli("check", "--target", "block_adapter:BlockAdapter")
    [shown] = [lines for lines in code_of(ROOT / "docs/check.md") if lines[1:] and lines[1].startswith("FAIL")]
    varying = ("$", "  Replay:", "Ran ")  # with a commit, a path or a time
    assert status == 1
    assert [line for line in shown if not line.startswith(varying) and line not in output.splitlines()] == []
