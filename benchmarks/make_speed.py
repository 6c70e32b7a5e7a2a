"""`make verify` and `make test` beside release b2adcd1's: python benchmarks/make_speed.py [TARGET...]."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT, RELEASE = Path(__file__).resolve().parents[1], "b2adcd1"
PACKAGES = ("harness", "reference", "engine", "kernels")


def seconds(tree, target):
    """With this environment, and that tree's code compiled beforehand."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", *PACKAGES], cwd=tree, check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(tree / name) for name in PACKAGES)}
    command = ["make", target, f"BIN={Path(sys.executable).parent}", "READY="]
    started = time.monotonic()
    status = subprocess.run(command, cwd=tree, env=environment, capture_output=True).returncode
    if status:
        print(f"make {target} failed in {tree}")
    return time.monotonic() - started


def main(targets):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", "--shared", "--no-checkout", ROOT, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", RELEASE], check=True)
        for target in targets:
            old, new = seconds(Path(folder), target), seconds(ROOT, target)
            print(f"make {target}: {new:.0f} s against {old:.0f} s for {RELEASE}, {new / old:.2f} of it", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["verify", "test"])
