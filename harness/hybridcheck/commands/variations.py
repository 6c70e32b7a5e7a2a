"""`check`: searches with other values of the engine's options that stand before changed lines that have not run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from hybridcheck.changes.guards import guards_of
from hybridcheck.commands.fuzz import Search, explore, families_of
from hybridcheck.core.jobs import Flag
from hybridcheck.execution.target import OptionValue
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.reach import Reach
from hybridcheck.subjects.results import Report

MAX_VARIATIONS = 6
NUM_SCHEDULES = 40  # for each, of all families together
OUT_OF_TIME = "--budget ended before other values of the engine's options were tried; give more, or leave it out"


@dataclass(frozen=True)
class Variation:
    option: str
    value: OptionValue

    @property
    def setting(self) -> str:
        """For `--set`."""
        return f"engine_options={json.dumps({self.option: self.value})}"

    def __str__(self) -> str:
        return f"`{self.option}: {json.dumps(self.value)}`"


def deciding_words(reach: Reach) -> list[str]:
    """Of all the changed lines that have not run, the nearest to each first."""
    if not (reach.change and (lines := reach.tally())):
        return []
    texts = reach.change.texts
    by_line = [guards_of(texts[gap.path][1]).words(gap.line) for gap in lines.not_run if gap.is_python_in_tree]
    return [*dict.fromkeys(word for turn in zip_longest(*by_line) for word in turn if word)]


def variations_for(words: Sequence[str], options: Mapping[str, Sequence[OptionValue]]) -> list[Variation]:
    """Every option's first value comes before any one's second. A value that a condition names is its first."""
    named = dict.fromkeys(option for word in words for option in options if _is_named(option, word))
    spelled = {word.lower().replace("_", "-") for word in words}  # as an enum's member may be
    by_option = [
        [
            Variation(option, value)
            for value in sorted(options[option], key=lambda value: str(value).replace("_", "-") not in spelled)
        ]
        for option in named
    ]
    return [each for turn in zip_longest(*by_option) for each in turn if each][:MAX_VARIATIONS]


def search_with_options(subject: Subject, search: Search, selection: Selection, report: Report) -> None:
    families = families_of(subject, search, selection)
    count = search.num_schedules or -(-NUM_SCHEDULES // len(families))
    own = Search(search.seed, families, count, search.budget_seconds, search.failures, replays=False, found_one=Flag())
    explore(subject, own, selection, report)
    if report.num_schedules < count * len(families) and not (report.has_findings or report.is_interrupted):
        report.doubts.append(OUT_OF_TIME)


def notes_on(tried: Mapping[Variation, Report]) -> Iterator[str]:
    if ran := [str(variation) for variation, report in tried.items() if report.num_tokens]:
        yield f"Changed lines depend on the engine's options, so your tree was also searched with {', '.join(ran)}."
    if others := [str(variation) for variation, report in tried.items() if not report.num_tokens]:
        yield f"Changed lines may need {', '.join(others)}. The engine refuses that, or cannot run with it here."


def _is_named(option: str, word: str) -> bool:
    """Code may hold `enable_x` as `self._use_x`, and `radix_eviction_policy` as `eviction_policy`."""
    option, word = (re.sub(r"^_*((enable|disable|use|is)_)?", "", each) for each in (option, word))
    return option == word or ("_" in word and option.endswith(f"_{word}"))
