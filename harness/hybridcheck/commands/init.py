"""`init`: a first case, its golden and a CI workflow, for a user's repository."""

import json
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit

import jinja2
import msgspec

from hybridcheck.commands.connector_repository import connector_in
from hybridcheck.commands.golden import propose
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.connectors import KnownConnector
from hybridcheck.schedule.files import files_in
from hybridcheck.targets import open_target
from hybridcheck.targets.project import FILE_NAME, FORMAT
from hybridcheck.targets.spec import BUNDLED, TargetSpec, parse_target, recognise
from hybridcheck_reference.config import LinearFullConfig, config_class

TEMPLATES = Path(__file__).with_name("templates")
CASE, GOLDEN, WORKFLOW = "cases/first.yaml", "golden/first.json", ".github/workflows/hybridcheck.yml"
GPU_WORKFLOW = ".github/workflows/hybridcheck-gpu.yml"
REQUIREMENTS, NO_DEPS = ".github/hybridcheck/requirements.txt", ".github/hybridcheck/no-deps.txt"
ALLOW_CHANGE, ALLOW_UNRUN = "hybridcheck-allow-change", "hybridcheck-allow-unrun"  # labels of a pull request
TORCH = "2.13.0"  # where no list pins one
# An engine's checkout is not asked for its tiers, since its packages may be installed only in CI.
ENGINE_TIERS = {"lightllm": ("host", "storage"), "sglang": ("host", "storage"), "vllm": ("host",)}


def start_repository(
    folder: Path, target: str | None, python: str | None, source: str | None, show: Callable[[str], None]
) -> str:
    """Returns what to tell the user."""
    if not target and not recognise(folder) and (connector := connector_in(folder)):
        return _start_connector(folder, connector, python, source)
    spec, source = _target_and_source(folder, target, source)
    # A folder of that name may be another tool's.
    cases = CASE if files_in(folder / "cases") else "cases"
    texts = _requirements(spec)
    texts[WORKFLOW] = _workflow(spec, folder, source, cases)
    has_project = (folder / FILE_NAME).exists()
    if _has_sources(spec) and not has_project:
        texts[FILE_NAME] = f"format: {FORMAT}\ncases: [{cases}]  # `check` plays these beside the bundled ones\n"
    paths = [folder / name for name in (CASE, GOLDEN, *texts)]
    for path in paths:
        _check_free(path)

    texts[CASE] = _first_case(spec, python, show)
    for name, text in texts.items():
        write_atomically(folder / name, text)
    with closing(open_target(BUNDLED)) as drafter:
        for change in propose([folder / CASE], drafter, show):
            change.apply()

    lines = [f"Wrote {', '.join(map(str, paths[:-1]))} and {paths[-1]}. Next:"]
    lines += [f"  {shlex.join(['hybridcheck', *words])}" for words in _next_commands(spec, folder, python, cases)]
    lines += _ci_steps(folder, source, _has_sources(spec))
    if _has_sources(spec) and has_project:
        lines.append(f"Add `cases: [{cases}]` to {folder / FILE_NAME}, so that `check` plays your cases.")
    if spec.checkout and not _place_in(folder, spec):
        lines.append(f"{spec.checkout} is outside the repository; make the workflow check it out.")
    if python and not spec.checkout:
        lines.append("The workflow does not use --python; install there what the target imports.")
    return "\n".join(lines)


def _start_connector(folder: Path, connector: KnownConnector, python: str | None, source: str | None) -> str:
    """It needs no case of its own: the bundled ones are played through it."""
    spec, source = _target_and_source(folder, connector.policy, source)
    build = connector.build if (folder / connector.build_file).exists() else ""
    texts = {FILE_NAME: _render("connector.yaml.j2", connector=connector, build=build), **_requirements(spec)}
    texts[REQUIREMENTS] += (TEMPLATES / f"requirements/{connector.package}.txt").read_text()
    texts[NO_DEPS] += f"{connector.policy}=={connector.engine_release}\n"
    texts[WORKFLOW] = _workflow(spec, folder, source, "", connector=connector)
    for name in texts:
        _check_free(folder / name)
    for name, text in texts.items():
        write_atomically(folder / name, text)
    *paths, last = (str(folder / name) for name in texts)
    lines = [f"Wrote {', '.join(paths)} and {last}. Next:"]
    if not python:
        python = ".venv-hybridcheck/bin/python"
        pip = f"  {python} -m pip install"
        lines.append(f"  python{connector.python} -m venv .venv-hybridcheck")
        lines.append("  echo '*' > .venv-hybridcheck/.gitignore")
        lines += [f"{pip} -r {folder / REQUIREMENTS}", f"{pip} --no-deps -r {folder / NO_DEPS}"]
    lines.append(f"  {shlex.join(['hybridcheck', 'check', str(folder), '--python', python])}")
    return "\n".join([*lines, *_ci_steps(folder, source, has_labels=True)])


def _ci_steps(folder: Path, source: str, has_labels: bool) -> Iterator[str]:
    if not source:
        yield f"Set SOURCE in {folder / WORKFLOW} to where pip gets hybridcheck, as it says there."
    if has_labels:
        yield f"Create the labels {ALLOW_CHANGE} and {ALLOW_UNRUN}, which a pull request can be given."


def add_gpu_workflow(folder: Path, target: str | None, source: str | None) -> str:
    """Returns what to tell the user."""
    spec, source = _target_and_source(folder, target, source)
    if not spec.kind.real_model_devices:
        raise UsageError(f"--gpu is for LightLLM, SGLang or vLLM, and not for {spec}; run it in a checkout of one")
    _check_free(path := folder / GPU_WORKFLOW)
    write_atomically(path, _workflow(spec, folder, source, "cases", on_gpu=True))
    unset = "" if source else " Set SOURCE in it to where pip gets hybridcheck."
    return f"Wrote {path}, for a self-hosted runner with the label h200.{unset}"


def _target_and_source(folder: Path, target: str | None, source: str | None) -> tuple[TargetSpec, str]:
    spec = parse_target(target) if target else recognise(folder) or BUNDLED
    if spec.is_server:
        raise UsageError("a live server needs no case of yours to begin with; run `hybridcheck golden record` on it")
    source = _installed_from() if source is None else source
    if "${{" in f"{spec}{source}":
        raise UsageError("GitHub would evaluate `${{` in the workflow; write the target and --source without it")
    if _has_password(source):
        raise UsageError("--source would be committed with the workflow, so it may have no password or token")
    return spec, source


def _check_free(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise UsageError(f"{path} is already there, so nothing was written; move it, or name another folder")
    check_writable(path)


def _has_sources(spec: TargetSpec) -> bool:
    return spec.kind.place == "child"


def _engine_of(spec: TargetSpec) -> str:
    return Path(spec.kind.package).name


def _place_in(folder: Path, spec: TargetSpec) -> str:
    """Of its checkout in the repository, if it is there."""
    if spec.checkout and spec.checkout.resolve().is_relative_to(folder.resolve()):
        return str(spec.checkout.resolve().relative_to(folder.resolve()))
    return ""


def _is_recognised(spec: TargetSpec, folder: Path) -> bool:
    """`check` then needs no --target."""
    found = recognise(folder)
    return found is not None and found.kind == spec.kind and _place_in(folder, spec) == "."


def _requirements(spec: TargetSpec) -> dict[str, str]:
    """They are copied, so that a pull request can add the package that it begins to import."""
    own = TEMPLATES / f"requirements/{_engine_of(spec)}.txt"
    if not own.exists():
        return {}
    return {REQUIREMENTS: own.read_text(), NO_DEPS: own.with_stem(f"{own.stem}-no-deps").read_text()}


def _workflow(
    spec: TargetSpec,
    folder: Path,
    source: str,
    cases: str,
    on_gpu: bool = False,
    connector: KnownConnector | None = None,
) -> str:
    target = replace(spec, argument=_place_in(folder, spec) or spec.argument)
    return _render(
        "workflow.yml.j2",
        name=Path(GPU_WORKFLOW if on_gpu else WORKFLOW).stem,
        on_gpu=on_gpu,
        target="" if connector or _is_recognised(spec, folder) else str(target),
        python=connector.python if connector else "3.11",
        source=source,
        cases=cases,
        has_sources=_has_sources(spec),
        extra=spec.kind.extra,
        torch=TORCH,
        requirements=REQUIREMENTS if _requirements(spec) else "",
        no_deps=NO_DEPS,
        allow_change=ALLOW_CHANGE,
        allow_unrun=ALLOW_UNRUN,
        has_label="${{{{ contains(github.event.pull_request.labels.*.name, '{}') }}}}".format,
    )


def _next_commands(spec: TargetSpec, folder: Path, python: str | None, cases: str) -> list[list[str]]:
    options = ["--python", python] if python else []
    if _is_recognised(spec, folder):  # `verify` would fail on the engine's own defects, which `check` sets aside
        return [["check", str(folder), *options]]
    if spec != BUNDLED:
        options += ["--target", str(spec)]
    search = ["check"] if _has_sources(spec) else ["fuzz", "--budget", "60s"]
    return [["verify", str(folder / cases), *options], [*search, *options]]


def _first_case(spec: TargetSpec, python: str | None, show: Callable[[str], None]) -> str:
    """With each tier that the target has."""
    features: Collection[str]
    if spec.checkout:
        family, features = "linear_full", ENGINE_TIERS[_engine_of(spec)]
    else:
        show(f"asking {spec} for its family")
        with closing(open_target(spec, python)) as opened:
            features = opened.capabilities.features_in(family := opened.capabilities.families[0])
    config = (own := config_class(family, None))(device_tokens=8192)
    if "host" in features:
        sizes = LinearFullConfig(device_tokens=8192, linear_att_hash_page_size=256, linear_att_page_block_num=1)
        config = own.like(msgspec.structs.replace(sizes, host_pages=32, enable_disk_cache="storage" in features))
    keys = {key: value for key, value in msgspec.structs.asdict(config).items() if value != getattr(own(), key)}
    return _render("first.yaml.j2", family=family, config=keys, tiers=config.tiers)


def _render(name: str, /, **values: object) -> str:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), keep_trailing_newline=True)
    return templates.get_template(name).render(values)


def _installed_from() -> str:
    """What pip noted, if another machine could fetch it too."""
    noted = json.loads(distribution("hybridcheck").read_text("direct_url.json") or "{}")
    if not (url := str(noted.get("url", ""))).startswith("https://"):
        return ""
    return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if (vcs := noted.get("vcs_info")) else url


def _has_password(source: str) -> bool:
    try:
        address = urlsplit(source)
    except ValueError as error:
        raise UsageError(f"--source is not a URL ({error}); write git+URL@COMMIT, or a wheel's URL") from None
    return bool(address.password or (address.username and "http" in address.scheme))
