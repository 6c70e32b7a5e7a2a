"""The real sglang-router, in front of two test doubles."""

import os

import doubles
import pytest
import yaml

from support import submit

PYTHON = os.environ.get("SGLANG_PYTHON", "")
pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]
ROUTER = f"{PYTHON} -m sglang_router.launch_router --host 127.0.0.1 --port {{port}} --health-check-interval-secs 1"
ROUTER += " --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"


@pytest.mark.parametrize("mode", ["normal", "pd"])
def test_it_is_recognised_with_its_mode_and_passes_hits_and_flushes_on(serve, run, tmp_path, mode):
    worker = serve(doubles.SGLang)
    workers = f"--worker-urls {worker.url}"
    if mode == "pd":
        workers = f"--pd-disaggregation --prefill {serve(doubles.SGLang).url} none --decode {worker.url}"
    router = {"name": "router", "command": f"{ROUTER} {workers}", "ready": "/readiness"}
    deployment = {"format": 1, "context_tokens": doubles.CONTEXT, "processes": [router]}
    (tmp_path / "router.yaml").write_text(yaml.safe_dump(deployment))
    steps = [submit("a", 300), "drain", submit("b", 300, expect={"device": 288}), {"evict": "device"}]
    steps.append(submit("c", 300, expect={"device": 0}))
    status, output, report = run("verify", "case.yaml", "--launch", "router.yaml", steps=steps)
    assert (status, report["runs"][0]["mode"], "/flush_cache" in worker.paths) == (0, mode, True), output
