import json
from contextlib import ExitStack

import doubles
import pytest
import yaml

from hybridcheck.servers import subjects
from hybridcheck.servers.noise import Noise
from support import submit

REPEAT = [submit("a", 300), "drain", submit("b", 300)]


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda double: stack.enter_context(doubles.serving(double()))


@pytest.fixture
def calibrated():
    """For the tests that measure the noise, as a user's run does."""


@pytest.fixture
def run(cli, tmp_path, monkeypatch, request):
    """Writes case.yaml and runs a command. Calibrating is most of a short run, so by default it finds no noise."""

    async def no_noise(server):
        return Noise()

    if "calibrated" not in request.fixturenames:
        monkeypatch.setattr(subjects, "calibrate", no_noise)

    def run(*arguments, steps=REPEAT):
        (tmp_path / "case.yaml").write_text(yaml.safe_dump({"format": 1, "family": "server", "steps": steps}))
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        status, output = cli(*arguments, "--json", report)
        document = json.loads(report.read_text()) if report.exists() else {"findings": []}
        return status, output, document | {"signatures": [finding["signature"] for finding in document["findings"]]}

    return run
