"""Writes docs/findings.md and the known files in examples/ from the records in findings/. Run `make findings`."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from hybridcheck.schedule.files import format_step
from hybridcheck.subjects.records import Record, record_file

ROOT = Path(__file__).parents[1]
PROJECTS = ("vllm", "sglang_scheduler", "sglang", "lightllm", "lmcache", "stores", "llama_server")
WITH_KNOWN_FILES = ("vllm", "sglang_scheduler", "sglang", "lightllm", "lmcache")
INCLUDES = {"lmcache": "vllm"}
INTRODUCTION = """# Findings

These are the {count} defects and design limits that hybridcheck shows in other projects. {num_fixed} have been fixed
upstream. Each has a case, `findings/PROJECT/NAME.yaml`, and was traced in the project's source. None has been seen on a
GPU, and we have reported none ourselves. [`hybridcheck export`](export.md) turns a case into a bug report.

"Seen in" lists the releases on which the case fails. "Public" is a report or a fix by someone else that describes the
same cause. We searched a copy of each project's issues and pull requests that ends in September 2026, so a finding
without one may still have been reported since.

To accept a project's defects in `verify` or `fuzz`, give `--known examples/PROJECT_known.yaml`. This page and those
files are written from the records in `findings/PROJECT.yaml`.
"""


def generated() -> dict[Path, str]:
    files = {ROOT / f"examples/{name}_known.yaml": "\n".join([*known_lines(name), ""]) for name in WITH_KNOWN_FILES}
    return files | {ROOT / "docs/findings.md": "\n".join([*page_lines(), ""])}


def known_lines(project: str) -> Iterator[str]:
    yield f"# Written from findings/{project}.yaml by `make findings`. docs/findings.md describes each defect."
    yield "format: 1"
    if project in INCLUDES:
        yield f"include: [{INCLUDES[project]}_known.yaml]"
    yield "known:"
    for record in record_file(project).findings:
        if record.fixed_in and project == "lightllm":  # a checkout does not say which commits it has
            continue
        for entry in record.entries():
            keys = msgspec.to_builtins(msgspec.structs.replace(entry, fixed_in=record.fixed_in or None))
            for index, (key, value) in enumerate(keys.items()):
                yield f"  {' ' if index else '-'} {format_step({key: value})}"


def page_lines() -> Iterator[str]:
    files = [*map(record_file, PROJECTS)]
    # The tree alone shows two of the scheduler's.
    records = {record.name: record for file in files for record in file.findings}
    yield INTRODUCTION.format(count=len(records), num_fixed=sum(bool(each.fixed_in) for each in records.values()))
    anchors = set[str]()
    for file in files:
        yield from (f"## {file.title}", "", file.introduction, "")
        yield from ("| Name | Effect | Seen in | Needs | What happens |", "|---|---|---|---|---|")
        for record in file.findings:
            anchor = "" if record.name in anchors else f'<a id="{record.name}"></a>'
            anchors.add(record.name)
            cells = [
                f"{anchor}`{record.name}`",
                record.effect.capitalize(),
                seen_in(record),
                record.needs,
                story(record),
            ]
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        if file is not files[-1]:
            yield ""


def seen_in(record: Record) -> str:
    text = ", ".join(record.releases)
    if record.fixed_in:
        text += f". Fixed in {record.fixed_in}"
    if record.public:
        text += f". [Public]({record.public})"
    return text


def story(record: Record) -> str:
    text = f"**{record.summary}** {record.cause}"
    return f"{text} A fix that we tried: {record.fix}" if record.fix else text


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content)
