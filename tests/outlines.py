"""Prints a target's outlines.toml, after a change to its names.toml: outlines.py TARGET_FOLDER PACKAGE VERSION"""

import sys
import textwrap
import tomllib
from pathlib import Path

from hybridcheck.session.outline import Sources, closest

HEADER = "# All that each scope of names.toml had at {}, in order. A rename is recognised by its place here.\n"


def outlines(folder, package, version):
    sources, uses = Sources(Path(package)), {}
    for part in tomllib.loads(Path(folder, "names.toml").read_text())["uses"].values():
        for key, members in part.items():
            uses.setdefault(key, []).extend(members)
    lines = [HEADER.format(version)]
    for key, members in uses.items():
        if key.endswith(".py"):
            scopes = {scope for scope in sources.modules_with(members[0]) if scope.path.match(key)}
            assert len(scopes) == 1, key
        else:
            scopes = sources.named(key)
        scope = closest(sorted(scopes, key=lambda scope: scope.path), members)
        wrapped = textwrap.fill(" ".join(scope.members), 116, initial_indent=" " * (len(key) + 8))
        lines.append(f'"{key}" = """{wrapped.strip()}"""')
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(outlines(*sys.argv[1:]), end="")
