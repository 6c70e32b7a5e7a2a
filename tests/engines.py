"""What the tests of vLLM and SGLang share: an engine with one line changed, and how two runs of a case differ."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from hybridcheck.changes.mutations import Mutation
from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.run import Run
from hybridcheck.core.child_process import environment_for
from hybridcheck.schedule.files import load_cases
from hybridcheck.servers.real.checkout import Checkout
from hybridcheck.subjects.behaviour import Behaviour
from hybridcheck.subjects.comparison import differences
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.spec import parse_target
from support import ROOT, commit_all


def planted(target, name, python, file, before, after):
    """Opens the same engine again. The change is never written anywhere."""
    path = Path(target.capabilities.sources[0], file)
    [(number, line)] = [each for each in enumerate(path.read_text().splitlines(), 1) if before in each[1]]
    mutation = Mutation(str(path), number, line, line.replace(before, after))
    return closing(open_target(name, python, options=ChildOptions(mutation=mutation)))


def checkout_of(package, python, top, folder=".", keeps_native=False):
    """A repository at `top`, whose one commit has the installed package in that folder."""
    code = f"import importlib.util as u; print(u.find_spec({package!r}).submodule_search_locations[0])"
    installed = subprocess.check_output([python, "-c", code], text=True).strip()
    unused = shutil.ignore_patterns("cuda_ops*.so" if keeps_native else "*.so", "__pycache__", "multimodal_gen")
    shutil.copytree(installed, top / folder / package, ignore=unused)
    (top / ".gitignore").write_text("__pycache__\nr.json\n*.so\n")
    commit_all(top, "Base", "main")
    return top / folder / package


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def unexcused(case, target, known_file):
    """The signatures that the file does not accept, and the reasons why a replay gave no evidence."""
    subject = SingleTarget(target)
    [result] = subject.check(case, "witness", (case.modes or ("normal",))[:1])
    excuse_known(subject, result, load_known(known_file), ())
    return [each.signature for each in result.findings] + [result.not_checked[each] for each in result.missing_evidence]


def behaviour(case, target, mode="normal"):
    oracle = Oracle(case, "witness")
    plan = replace(oracle.plan(mode), with_pages=True, with_entries=True)
    return Behaviour(Run(case, plan, oracle, target.run(plan)))


def differing_aspects(case, a, b):
    """All of them, where a comparison reports only the earliest."""
    return {each.signature.removeprefix("differs.") for each in differences(behaviour(case, a), behaviour(case, b))}


def parsed_flags(engine, python, scratch, words):
    """What the engine's own parser makes of them, each value as text."""
    command = [python, ROOT / "tests/real_flags.py", engine, "--only-parse", *words]
    done = subprocess.run(command, env=environment_for(scratch), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def parsed_gpu_flags(engine, python, scratch):
    """What the engine makes of its real model's flags and checkpoint. No layer of it runs."""
    with closing(Checkout(parse_target(engine), python, "cuda", ChildOptions())) as checkout:
        [file] = load_cases([ROOT / "cases/linear_full/checkpoint_refactor.yaml"])
        [role] = checkout.roles(file.case.settings(), "normal")
        values = {"{host}": "127.0.0.1", "{port}": "30000", "{nccl_port}": "30001"}
        command = [python, ROOT / "tests/real_flags.py", engine, *(values.get(w, w) for w in checkout.words(role))]
        done = subprocess.run(command, env=environment_for(scratch), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]
