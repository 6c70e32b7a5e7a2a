"""Of the cache's statements that a release has changed, the share that the written cases and a search run."""

import argparse
import ast
from collections import Counter
from pathlib import Path

from hybridcheck.changes.sources import read_source
from hybridcheck.changes.statements import Module
from hybridcheck.cli.mutants import sides_to_survey, survey
from hybridcheck.cli.options import RunOptions
from hybridcheck.commands.fuzz import Search
from hybridcheck.core.jobs import default_jobs

FILES_SHOWN = 25


def in_functions(module):
    """Each statement, with its function's name. One that has only moved to another file keeps both."""
    return [(block.name, each) for block in module.blocks if block.is_function for each in block.statements[1:]]


def main(engine, python, older, num_schedules):
    sides = sides_to_survey(engine, python)
    search = Search(0, num_schedules=num_schedules, replays=False, is_guided=True)
    reach = survey(sides, search, RunOptions(python), default_jobs()).reach
    modules = reach.modules()
    folders = {Path(path).parent for path in modules}
    earlier = (Module(ast.parse(read_source(path))) for folder in folders for path in (older / folder).glob("*.py"))
    known = {(name, each.text) for module in earlier for name, each in in_functions(module)}
    changed, unrun = Counter(), Counter()
    for path, module in modules.items():
        ran = module.ran(reach.lines.get(reach.scope.place(path), set()))
        for name, each in in_functions(module):
            if (name, each.text) not in known:
                changed[path] += 1
                unrun[path] += each not in ran
    for path, count in unrun.most_common(FILES_SHOWN):
        print(f"{count:5} of {changed[path]:5} did not run in {path}")
    num_ran = changed.total() - unrun.total()
    print(f"{num_ran:,} of {changed.total():,} changed statements ran: {num_ran / changed.total():.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("python", help="an interpreter that has the newer release")
    parser.add_argument("older", type=Path, help="the folder in which the older release's wheel is unpacked")
    parser.add_argument("--schedules", type=int, default=40, help="of each family")
    given = parser.parse_args()
    main(given.engine, given.python, given.older, given.schedules)
