"""`driver copy`. The engines' own tests run a copy, and `driver test`."""

from pathlib import Path

import pytest

from hybridcheck.targets.project import load_project

COPY = Path("tests/hybridcheck_driver")


@pytest.fixture
def checkout(cli):
    Path("vllm/v1").mkdir(parents=True)


def test_it_copies_the_engines_driver_and_names_it(cli, checkout):
    assert cli("driver", "copy")[0] == 0
    assert (load_project(Path()).driver, (COPY / "probes/steps.py").is_file()) == (str(COPY), True)


@pytest.mark.parametrize(
    "text", ["format: 1 # ours\nexclude:\n- docs", "\ufeffformat: 1\r\nexclude: [docs] # ours\r\n"]
)
def test_it_keeps_what_the_project_file_had(cli, checkout, text):
    Path("hybridcheck.yaml").write_bytes(text.encode())
    assert cli("driver", "copy", "--to", "ci/my driver")[0] == 0
    project = load_project(Path())
    assert (project.driver, project.exclude) == ("ci/my driver", ["docs"])
    assert "# ours" in Path("hybridcheck.yaml").read_text()


def test_it_overwrites_no_driver(cli, checkout):
    cli("driver", "copy")
    (COPY / "node.py").write_text("mended")
    status, output = cli("driver", "copy")
    assert (status, "is already there" in output, (COPY / "node.py").read_text()) == (2, True, "mended")


@pytest.mark.parametrize(
    ("project", "folder", "words"),
    [
        (None, "../elsewhere", "name a folder in the checkout"),
        (None, "vllm/driver", "outside the engine's package"),
        ("{format: 1}", "driver", "write `driver: driver` there"),
        ("format: 1\ndrivre: x", "driver", "did you mean `driver`"),
    ],
)
def test_what_it_refuses_leaves_nothing(cli, checkout, project, folder, words):
    if project:
        Path("hybridcheck.yaml").write_text(project)
    status, output = cli("driver", "copy", "--to", folder)
    assert (status, words in output, Path(folder).exists()) == (2, True, False), output


@pytest.mark.parametrize("command", ["copy", "test"])
def test_a_folder_that_is_no_checkout_is_refused(cli, command):
    status, output = cli("driver", command)
    assert (status, "is no checkout of" in output) == (2, True)


def test_a_driver_that_is_named_and_missing_is_an_error(cli, checkout):
    Path("hybridcheck.yaml").write_text("format: 1\ndriver: gone")
    status, output = cli("verify", "--target", "vllm:.")
    assert (status, "names the driver gone, and there is none" in output) == (2, True), output
