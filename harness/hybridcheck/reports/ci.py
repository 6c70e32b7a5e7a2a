"""The reports for CI systems: JUnit XML and GitHub's step summary."""

import re
from collections import Counter
from xml.etree import ElementTree

from hybridcheck.reports.output import Output, printable

TAGS = {"failed": "failure", "inconclusive": "error", "skipped": "skipped"}
SUMMARY_CHARACTERS = 200_000  # GitHub drops a summary of over 1 MiB


def render_junit(output: Output) -> str:
    counts = Counter(check.status for check in output.checks)
    totals = {
        "tests": len(output.checks),
        "failures": counts["failed"],
        "errors": counts["inconclusive"],
        "skipped": counts["skipped"],
        "time": output.document.stats["seconds"],
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in totals.items()}, name="hybridcheck"
    )
    for check in output.checks:
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable([check.group]), name=printable([check.name])
        )
        if check.seconds is not None:
            case.set("time", f"{check.seconds:.3f}")
        if tag := TAGS.get(check.status):
            ElementTree.SubElement(case, tag, message=printable([check.message])).text = printable(
                check.details.split("\n")
            )
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def render_summary(output: Output) -> str:
    """All that came from outside is in one code block, whose fence is longer than any run of backticks in it."""
    text = output.summary or output.text
    if len(text) > SUMMARY_CHARACTERS:
        text = f"{text[:SUMMARY_CHARACTERS]}\n(The log has the rest.)\n{output.headline}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"### hybridcheck: {output.verdict}\n\n{fence}text\n{text}\n{fence}\n\n"
