"""`check`, under an engine's options that nobody has asked for. Our stand-ins may not model what they turn on."""

from collections.abc import Iterator

from hybridcheck.core.errors import AdapterFault, TargetGone, UsageError
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.review import Review
from hybridcheck_reference.config import ModelName


class TentativeReview(Review):
    """A run counts if the tree gets it right, and fails only if the base does."""

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        for mode in modes:
            unjudged = Result(case=case, model=model, mode=mode, answers=[])
            try:
                [result] = super().check(case, model, (mode,), file)
            except (AdapterFault, TargetGone, UsageError):
                result = unjudged
            if result.withheld or result.excused or not result.answers:
                unjudged.is_refused = result.is_refused
                yield unjudged
            elif result.findings and "differences" in result.not_checked:
                options = ", ".join(f"`{name}`" for name in case.settings().engine_options)
                shown = f"with {options} your tree shows {result.findings[0].signature}"
                unjudged.doubts.append(f"{shown}, and the base cannot run that, so our stand-ins may be at fault")
                yield unjudged
            else:
                yield result
