"""What has been released keeps working.

`python tests/test_released.py` appends what the docs newly show to tests/released/surface.txt. It never removes a line.
"""

import inspect
import json
import re
from pathlib import Path

import msgspec
import pytest
import yaml

import hybridcheck
from hybridcheck import UsageError, load_case, load_report, pytest_plugin
from hybridcheck.schedule.files import load_cases
from hybridcheck.servers import golden as server_golden
from hybridcheck.servers.deployment import load_deployment
from hybridcheck.servers.subjects import golden_key
from hybridcheck.stores.case import load_store_case
from hybridcheck.subjects.golden import golden_path, read_golden, record
from hybridcheck.subjects.known import load_known
from hybridcheck.targets.project import FILE_NAME, load_project
from hybridcheck_reference.store import Promises
from support import ROOT, commands

RELEASED = Path(__file__).parent / "released"
FORMAT_1 = RELEASED / "format_1"
LOADERS = {
    "cases/every_key.yaml": load_case,
    "golden/every_key.json": read_golden,
    "known.yaml": load_known,
    "report.json": load_report,
    "deployment.yaml": lambda path: load_deployment(str(path)),
    "server-golden.json": server_golden.read_golden,
    "store_case.yaml": lambda path: load_store_case(path, Promises()),
}


def words_of_the_docs():
    """Those that a reader could have copied: in code on a page, or in an example."""
    pages = "\n".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    code = [*re.findall(r"(?s)```.*?```|`[^`]+`", pages), *(path.read_text() for path in ROOT.glob("examples/*/*.py"))]
    return {*re.findall(r"\w+", " ".join(code))}


def is_shown(line, words):
    """The events and a session's methods are documented by their docstrings."""
    if line.startswith(("Capabilities(", "Plan(")) and " at " in line:  # no page gives their order
        return False
    return line.startswith(("events", "Session")) or {*re.findall(r"\w+", re.sub(r" at \d+", "", line))} <= words


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("hybridcheck")


def describe(name, thing):
    """A line for each thing that a program could rely on."""
    yield name
    if inspect.ismodule(thing) or inspect.isclass(thing):
        for member in dir(thing):
            value = inspect.getattr_static(thing, member)
            if not member.startswith("_") and (is_ours(value) or (inspect.isclass(thing) and not callable(value))):
                yield from describe(f"{name}.{member}", value)
    if is_ours(thing) and callable(thing) and thing not in (UsageError, hybridcheck.TargetFault):
        for index, parameter in enumerate(inspect.signature(thing).parameters.values()):
            if parameter.kind is parameter.KEYWORD_ONLY:
                yield f"{name}({parameter.name})"
            elif parameter.name not in ("self", "args", "kwargs"):
                yield f"{name}({parameter.name} at {index})"


def surface():
    for name, command in commands().items():
        yield from (
            f"hybridcheck {name} {word}"
            for parameter in command.params
            for word in (*parameter.opts, *parameter.secondary_opts)
            if word.startswith("--")
        )
    pytest_plugin.pytest_addoption(parser := pytest.Parser(_ispytest=True))
    yield from (f"pytest {name}" for name in parser._inidict)
    yield from (f"pytest {option.names()[0]}" for option in parser.getgroup("hybridcheck").options)
    for name in hybridcheck.__all__:
        yield from describe(name, getattr(hybridcheck, name))


def test_every_released_flag_name_and_argument_is_still_there():
    assert set((RELEASED / "surface.txt").read_text().splitlines()) - set(surface()) == set()


@pytest.mark.parametrize("name", LOADERS)
def test_a_format_1_file_opens_and_a_newer_one_is_refused_by_name(tmp_path, name):
    assert LOADERS[name](FORMAT_1 / name)
    text = (FORMAT_1 / name).read_text()
    newer = tmp_path / Path(name).name
    newer.write_text(text.replace("format: 1", "format: 99").replace('"format": 1', '"format": 99'))
    with pytest.raises(UsageError, match=r"format 99 is not one that this version reads; upgrade"):
        LOADERS[name](newer)


def test_format_1_cases_still_give_their_goldens(cli):
    status, output = cli("verify", FORMAT_1 / "cases")
    assert (status, "8 runs passed" in output) == (0, True), output


def holds(opened, stored):
    """Whether all that was stored is there, with its value."""
    if isinstance(stored, dict):
        fields = msgspec.structs.fields(opened) if isinstance(opened, msgspec.Struct) else None
        own = {each.encode_name: getattr(opened, each.name) for each in fields} if fields else opened
        return all(holds(own[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


@pytest.mark.parametrize(
    "path", [FORMAT_1 / "server_case.yaml", *sorted(FORMAT_1.glob("policies/cases/*"))], ids=lambda path: path.stem
)
def test_a_format_1_case_of_each_policy_opens_whole(path):
    case, stored = load_case(path), yaml.safe_load(path.read_text())
    assert holds(case, stored)
    assert holds(case.settings(), stored.get("config", {}))


def test_the_reference_still_gives_their_goldens():
    for file in load_cases([FORMAT_1 / "policies/cases"]):
        assert read_golden(golden_path(file.path)).recordings == {"witness": record(file, "witness", {})}


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("known/*")), ids=lambda path: path.stem)
def test_a_known_file_that_was_shipped_opens_whole(path):
    assert holds(load_known(path), yaml.safe_load(path.read_text())["known"])


def test_a_known_file_that_includes_another_opens_with_the_entries_of_both():
    paths = FORMAT_1 / "connector/known.yaml", FORMAT_1 / "known.yaml"
    stored = [entry for path in paths for entry in yaml.safe_load(path.read_text())["known"]]
    assert holds(load_known(paths[0]), stored)


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_1 / "connector"], ids=["engine", "connector"])
def test_a_format_1_project_file_opens_whole(folder):
    assert holds(load_project(folder), yaml.safe_load((folder / FILE_NAME).read_text()))


def test_a_format_1_server_golden_still_belongs_to_its_bundled_case():
    [file] = load_cases([Path(hybridcheck.__file__).parent / "servers/suite/tiny.yaml"])
    assert [*server_golden.read_golden(FORMAT_1 / "server-golden.json").cases] == [golden_key(file)]


def keys(value, place=""):
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {f"{place}.{name}", *keys(item, f"{place}.{name}")}}
    return {key for item in value for key in keys(item, place)} if isinstance(value, list) else set()


def test_a_report_still_has_every_key_of_format_1(cli):
    options = ["--target", "fault:handoff-skips-the-ring", "--model", "witness", "--known", FORMAT_1 / "known.yaml"]
    assert cli("verify", FORMAT_1 / "cases/every_key.yaml", *options, "--json", "new.json")[0] == 1
    old = load_report(FORMAT_1 / "report.json")
    assert old == json.loads((FORMAT_1 / "report.json").read_text())
    assert keys(old) - keys(load_report("new.json")) == set()


if __name__ == "__main__":
    with (RELEASED / "surface.txt").open("r+") as listed:
        new, words = set(surface()) - set(listed.read().splitlines()), words_of_the_docs()
        listed.writelines(f"{line}\n" for line in sorted(new) if "--" in line or is_shown(line, words))
