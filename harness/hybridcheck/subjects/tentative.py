"""`check`, under an engine's options that nobody has asked for. Our stand-ins may not model what they turn on."""

from collections.abc import Iterator

from hybridcheck.checks.run import Run
from hybridcheck.core.errors import AdapterFault, MachineFault, UsageError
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
            try:
                [result] = super().check(case, model, (mode,), file)
            except MachineFault:
                raise
            except (AdapterFault, UsageError):
                result = Result(case=case, model=model, mode=mode, answers=[])
                result.lack_evidence("options", "hybridcheck cannot run the engine with them")
            yield result

    def weigh(self, case: Case, old: Run, new: Run) -> Result:
        """What keeps only the tree's run from being judged is not dropped with it."""
        result = super().weigh(case, old, new)
        is_undriven = new.trace.undriven and not old.trace.undriven
        if is_undriven or new.trace.misfits or result.missing_evidence & {"behaviour", "evidence"}:
            gaps = (result.not_checked[what] for what in sorted(result.missing_evidence))
            result.doubts += [f"with {_names(case)}, {gap}" for gap in gaps]
        return result

    def screen(self, result: Result) -> Result:
        is_sound = not (result.missing_evidence or result.excused)
        if is_sound and not (result.findings and "differences" in result.not_checked):
            # The planned search must still have had a required hit.
            if reason := result.not_checked.pop("hits_owed", None):
                result.not_checked["hits_under_options"] = reason
            return result
        dropped = Result(case=result.case, model=result.model, mode=result.mode, answers=[], doubts=result.doubts)
        for finding in result.findings[:1]:
            shown = f"with {_names(result.case)} your tree shows {finding.signature}"
            reason = "the base has no clean run to compare it with, so the fault may be hybridcheck's"
            dropped.doubts.append(f"{shown}, but {reason}")
        return dropped


def _names(case: Case) -> str:
    return ", ".join(f"`{name}`" for name in case.settings().engine_options)
