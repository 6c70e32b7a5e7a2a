"""A template is a process that has done its imports, and forks for whoever sends it a pipe and a log.

Between the two stands a keeper, which leads the fork's session and says how the fork ended.
"""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from hybridcheck.core.pipe import Pipe, open_pipe


class Fork:
    """As much of `Popen` as supervising takes. Raises OSError if the template has gone."""

    def __init__(self, template: Pipe, pipe: Pipe, log_fd: int) -> None:
        self.pid = 0
        self.returncode: int | None = None
        self._keeper, far_end = open_pipe()
        with far_end, _socket_of(template) as control:
            socket.send_fds(control, [b"\0"], [far_end.fileno(), pipe.fileno(), log_fd])

    def has_started(self, timeout_seconds: float) -> bool:
        """The template may still be importing. Raises EOFError if it dies of that."""
        if self._keeper.poll(timeout_seconds):
            self.pid = self._keeper.recv()
        return bool(self.pid)

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            if not self._keeper.poll(timeout):
                raise subprocess.TimeoutExpired("a fork", timeout or 0)
            try:
                self.returncode = self._keeper.recv()
            except (EOFError, OSError):
                self.returncode = -signal.SIGKILL  # which took the keeper too
        return self.returncode


def serve_forks(requests: Pipe) -> Pipe:
    """Returns only in a fork, with its pipe. The template itself leaves when nobody can ask it for more."""
    keepers = list[int]()
    with _socket_of(requests) as control:
        while fds := socket.recv_fds(control, 1, 3)[1]:
            keepers = [pid for pid in keepers if not os.waitpid(pid, os.WNOHANG)[0]]
            if not (pid := os.fork()):
                requests.close()
                control.close()
                return _keep(*fds)
            keepers.append(pid)
            for fd in fds:
                os.close(fd)
    for pid in keepers:  # so that their CPU time is counted as ours
        os.waitpid(pid, 0)
    os._exit(0)


def _keep(status_fd: int, pipe_fd: int, log_fd: int) -> Pipe:
    status = Pipe(status_fd)
    os.setsid()
    if not (pid := os.fork()):
        status.close()
        for fd in (1, 2):
            os.dup2(log_fd, fd)
        os.close(log_fd)
        return Pipe(pipe_fd)
    try:
        os.close(pipe_fd)
        status.send(os.getpid())
        status.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        status.poll(None)  # so that the group's number is nobody else's by the time it is killed
    finally:
        os._exit(0)


def _socket_of(pipe: Pipe) -> socket.socket:
    (made := socket.socket(fileno=os.dup(pipe.fileno()))).setblocking(True)
    return made
