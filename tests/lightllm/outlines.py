"""Prints the LightLLM target's outlines.toml, after a change to its names.toml: outlines.py CHECKOUT"""

import sys
import textwrap
import tomllib
from pathlib import Path

from hybridcheck.core.child_process import folder_of
from hybridcheck.targets.toolkit.outline import Sources, closest

FOLDER = folder_of("hybridcheck") / "targets/lightllm"
HEADER = "# All that each scope of names.toml had at 87881ae7, in order. A rename is recognised by its place here.\n"


def outlines(checkout):
    sources, uses = Sources(Path(checkout) / "lightllm"), {}
    for part in tomllib.loads((FOLDER / "names.toml").read_text())["uses"].values():
        for key, members in part.items():
            uses.setdefault(key, []).extend(members)
    lines = [HEADER]
    for key, members in uses.items():
        if key.endswith(".py"):
            [scope] = {scope for scope in sources.modules_with(members[0]) if scope.path.name == key}
        else:
            scope = closest(sources.named(key), members)
        wrapped = textwrap.fill(" ".join(scope.members), 116, initial_indent=" " * (len(key) + 8))
        lines.append(f'"{key}" = """{wrapped.strip()}"""')
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(outlines(sys.argv[1]), end="")
