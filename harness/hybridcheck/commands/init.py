"""`init`: a first case, its golden and a CI workflow, for a user's repository."""

import json
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit

import jinja2
import msgspec

from hybridcheck.commands.golden import propose
from hybridcheck.commands.sides import target_in
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Capabilities
from hybridcheck.targets import open_target
from hybridcheck.targets.spec import BUNDLED, parse_target, recognise
from hybridcheck_reference.config import LinearFullConfig, config_class


def start_repository(
    folder: Path, target: str | None, python: str | None, source: str | None, show: Callable[[str], None]
) -> str:
    """Returns what to tell the user."""
    target = target or str(target_in(folder, None) if recognise(folder) else BUNDLED)
    case, golden, workflow = paths = [
        folder / name for name in ("cases/first.yaml", "golden/first.json", ".github/workflows/hybridcheck.yml")
    ]
    for path in paths:
        if path.exists() or path.is_symlink():
            raise UsageError(f"{path} is already there, so nothing was written; move it, or name another folder")
        check_writable(path)
    if (spec := parse_target(target)).is_server:
        raise UsageError("a live server needs no case of yours to begin with; run `hybridcheck golden record` on it")
    source = _installed_from() if source is None else source
    if "${{" in target + source:
        raise UsageError("GitHub would evaluate `${{` in the workflow; write the target and --source without it")
    if _has_password(source):
        raise UsageError("--source would be committed with the workflow, so it may have no password or token")
    show(f"asking {target} for its family")
    with closing(open_target(target, python)) as opened:
        first = _first_case(opened.capabilities)

    templates = jinja2.Environment(loader=jinja2.PackageLoader("hybridcheck.commands"), keep_trailing_newline=True)
    write_atomically(case, templates.get_template("first.yaml.j2").render(first))
    with closing(open_target(BUNDLED)) as drafter:
        for change in propose([case], drafter, show):
            change.apply()
    advice = [f"Set SOURCE in {workflow} to where pip gets hybridcheck, as it says there."] * (not source)
    if spec.checkout and (checkout := spec.checkout.expanduser().resolve()).is_relative_to(folder.resolve()):
        spec_in_ci = replace(spec, argument=str(checkout.relative_to(folder.resolve())))
    else:
        spec_in_ci = spec
        advice += [f"{spec.checkout} is outside the repository; make the workflow check it out."] * bool(spec.checkout)
    advice += ["The workflow does not use --python; install there what the target imports."] * bool(python)
    advice += ["The case may meet a known defect of the engine; see docs/findings.md, and --known."] * bool(
        spec.kind.findings
    )
    has_sources = spec.kind.place == "child"
    values = {"target": str(spec_in_ci), "source": source, "extra": spec.kind.extra, "has_sources": has_sources}
    write_atomically(workflow, templates.get_template("workflow.yml.j2").render(values))

    options = ["--target", target] * (spec != BUNDLED) + ["--python", str(python)] * bool(python)
    commands = (["verify", str(case.parent)], ["check"] if has_sources else ["fuzz", "--budget", "60s"])
    return "\n".join(
        [
            f"Wrote {case}, {golden} and {workflow}. Next:",
            *(f"  {shlex.join(['hybridcheck', *command, *options])}" for command in commands),
            *advice,
        ]
    )


def _first_case(capabilities: Capabilities) -> dict[str, object]:
    """With each tier that the target has."""
    features = capabilities.features_in(family := capabilities.families[0])
    config = (own := config_class(family, None))(device_tokens=8192)
    if "host" in features:
        sizes = LinearFullConfig(device_tokens=8192, linear_att_hash_page_size=256, linear_att_page_block_num=1)
        config = own.like(msgspec.structs.replace(sizes, host_pages=32, enable_disk_cache="storage" in features))
    keys = {key: value for key, value in msgspec.structs.asdict(config).items() if value != getattr(own(), key)}
    return {"family": family, "config": keys, "tiers": config.tiers}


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
