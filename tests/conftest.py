import os
import signal
import subprocess
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("GITHUB_STEP_SUMMARY", None)  # or each test's verdict would be added to the job's summary

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, which transformers may do before any test asks for kernels.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under nohup they would ignore a hangup too. A handler is not inherited, and still lets pytest itself outlive one.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if "lightllm_repo" in getattr(item, "fixturenames", ()):
            item.add_marker("lightllm")


@pytest.fixture(scope="session")
def lightllm_repo():
    """Fails where there is no clone, since a skip would read as a pass."""
    path = os.environ.get("LIGHTLLM_REPO")
    if not path or subprocess.run(["git", "-C", path, "cat-file", "-e", "87881ae7^^{commit}"]).returncode:
        pytest.fail("run `make test-lightllm LIGHTLLM_REPO=PATH`, with a clone that has LightLLM's history", False)
    return path


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process and in an empty folder. Returns its exit status and all that it printed."""
    from hybridcheck.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["hybridcheck", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(params=["quick", pytest.param("long", marks=pytest.mark.soak)])
def depth(request):
    """`depth(a, b)` is a in `make test` and b in `make soak`, which make the same assertions."""
    return lambda quick, long: quick if request.param == "quick" else long


@pytest.fixture
def world(monkeypatch):
    """The simulator's, with none of its fakes installed."""
    from hybridcheck.simulator.world import world

    monkeypatch.setattr("os.environ", os.environ)  # each of its processes brings its own
    yield world
    world.end()


@pytest.fixture
def outside_code(monkeypatch):
    """Lets a child process import the examples, `outside_caches` and `outside_stores`."""
    from support import OUTSIDE

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, OUTSIDE)))


@pytest.fixture
def in_process(monkeypatch):
    """Loads outside targets here, where torch is already imported. For tests that are not about the child process."""
    import hybridcheck.subjects.comparison  # noqa: F401 (while `Child` is still a class)
    from hybridcheck.targets import child, serve
    from support import OUTSIDE

    monkeypatch.setattr("sys.path", [*map(str, OUTSIDE), *sys.path])
    monkeypatch.setattr(child, "Child", lambda spec, python, options: serve.load(str(spec)))
    yield
    for name in ("block_adapter", "outside_caches", "serving_caches", "flawed"):
        sys.modules.pop(name, None)
