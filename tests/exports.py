"""Runs an export's script against an engine's own HTTP server on a CPU."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import closing

from hybridcheck.schedule.files import load_cases
from hybridcheck.servers.deployment import load_deployment
from hybridcheck.servers.launch import Launch
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.server import Server


def reproduce(folder, target, python, monkeypatch, *options, **settings):
    """The script's exit status and output. The server has the export's config and variables, and the witness."""
    [file] = load_cases([folder / "case.yaml"])
    for name, value in re.findall(r"(?m)^export (\w+)=(.*)", (folder / "serve.sh").read_text()):
        monkeypatch.setenv(name, value)
    words = [sys.executable, "-m", "hybridcheck", "serve", target, "--python", python, "--port", "{port}"]
    words += ["--family", file.case.family, "--mode", file.case.modes[0]]
    for key, value in (file.case.config | settings).items():
        words += ["--set", f"{key}={json.dumps(value)}"]
    with closing(Server(Launch(load_deployment(shlex.join(words)), print), ServerOptions(), print)) as server:
        # Isolated, so that nothing of ours can be imported.
        command = [sys.executable, "-I", "-S", folder / "reproduce.py", "--url", server.api.http.url, *options]
        done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def server_flags(folder):
    """Of each command in serve.sh."""
    lines = (folder / "serve.sh").read_text().replace("\\\n", "").splitlines()
    return [shlex.split(line.partition('"$MODEL"')[2].removesuffix("&")) for line in lines if ' "$MODEL"' in line]
