"""`golden record` and `golden diff` for a server."""

from contextlib import suppress
from pathlib import Path

from hybridcheck.schedule.files import CaseFile
from hybridcheck.servers.golden import (
    FORMAT,
    Recorded,
    ServerGolden,
    origin_of,
    read_golden,
    record,
    write_golden,
)
from hybridcheck.servers.server import Server
from hybridcheck.servers.subjects import Played, SingleServer, golden_key
from hybridcheck.subjects.golden import Unfinished
from hybridcheck.subjects.results import Report


class Recorder(SingleServer):
    """Verifies, and keeps the answers. A case that is not run again keeps its recording, if that is this server's."""

    def __init__(self, server: Server, path: Path) -> None:
        super().__init__(server)
        self.path, self.recordings = path, dict[str, dict[str, Recorded]]()
        with suppress(Unfinished):
            old = read_golden(path) if path.exists() else None  # which refuses a file that is not ours to replace
            if old and (old.server.model, old.server.mode, old.alphabet) == (
                server.facts.model,
                server.facts.mode,
                server.alphabet,
            ):
                self.recordings = old.cases

    def meet_golden(self, file: CaseFile, played: Played) -> None:
        self.recordings = {key: each for key, each in self.recordings.items() if key.rpartition(" ")[0] != file.name}
        self.recordings[golden_key(file)] = record(played.player, played.result.met_old_prompts)

    def write(self, report: Report) -> None:
        if report.verdict == "fail":
            report.notes.append(f"{self.path} was not written. Fix the findings, or accept them with --known.")
        elif report.is_interrupted or not report.results or not self.noise.is_stable:
            report.notes.append(f"{self.path} was not written.")
        else:
            origin, tolerance = origin_of(self.server), self.noise.tolerance
            write_golden(self.path, ServerGolden(FORMAT, origin, self.server.alphabet, tolerance, self.recordings))
            report.notes.append(f"{self.path} was written.")
            if any(result.met_old_prompts for result in report.results):
                report.notes.append("It lacks the hits of prompts that the server already had; a fresh one gives them.")
