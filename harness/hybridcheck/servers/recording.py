"""`golden record` and `golden diff` for a server."""

from collections.abc import Iterator
from pathlib import Path

from hybridcheck.case_files import CaseFile
from hybridcheck.documents import load_file, write_atomically
from hybridcheck.findings import Finding
from hybridcheck.golden import format_golden
from hybridcheck.results import Report, Result
from hybridcheck.servers.checker import ServerChecker, golden_key
from hybridcheck.servers.golden import FORMAT, Recorded, ServerGolden, origin_of, record
from hybridcheck.servers.server import Server


class Recorder(ServerChecker):
    """Verifies, and keeps the answers. A case that is not run again keeps its recording, if that is this server's."""

    def __init__(self, server: Server, path: Path) -> None:
        super().__init__(server)
        self.path, self.recordings = path, dict[str, dict[str, Recorded]]()
        if path.exists():
            old = load_file(path, ServerGolden, FORMAT)  # which refuses a file that is not ours to replace
            if (old.server.model, old.alphabet) == (server.facts.model, server.alphabet):
                self.recordings = old.cases

    def golden_findings(self, file: CaseFile, result: Result) -> Iterator[Finding]:
        assert self.last
        self.recordings = {key: each for key, each in self.recordings.items() if key.rpartition(" ")[0] != file.name}
        self.recordings[golden_key(file)] = record(self.last, result.met_old_prompts)
        yield from ()

    def write(self, report: Report) -> None:
        if report.verdict == "fail" or report.is_interrupted or not report.results:
            report.notes.append(f"{self.path} was not written. Fix the findings, or accept them with --known.")
            return
        report.notes.append(f"Recorded {len(report.results)} cases in {self.path}.")
        golden = ServerGolden(
            FORMAT, origin_of(self.server), self.server.alphabet, self.noise.tolerance, self.recordings
        )
        write_atomically(self.path, format_golden(golden))
