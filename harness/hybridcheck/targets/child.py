"""A target that runs in a child process."""

from contextlib import AbstractContextManager

from hybridcheck.core.child_process import ChildProcess
from hybridcheck.core.findings import Finding
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Frame, Plan, Trace

SILENCE_SECONDS = 120


class Child(Target):
    """The runner itself runs over there (see `serve`), so a scheduler step costs no round trip."""

    def __init__(self, name: str, python: str) -> None:
        self._child = ChildProcess(python, "hybridcheck.targets.serve", name, "msgspec, numpy, xxhash and torch")
        try:
            self.capabilities = self._child.start()
        except BaseException:
            self.close()
            raise

    def open(self, plan: Plan) -> AbstractContextManager[Session]:
        raise NotImplementedError("the session lives in the child process")

    def run(self, plan: Plan) -> Trace:
        if not self._child.is_running:
            self._child.start()
        trace = Trace()
        try:
            self._child.send(plan)
            while isinstance(message := self._child.receive(SILENCE_SECONDS), Frame):
                trace.frames.append(message)
            trace.failure = message
        except (EOFError, OSError) as error:
            step = trace.frames[-1].step if trace.frames else 0
            ending = self._child.stop()
            if isinstance(error, TimeoutError):
                message = f"the target has not answered for {SILENCE_SECONDS} s"
                trace.failure = Finding("hang", "hang.silent", message, step, self._child.last_output())
            else:
                message = f"the target's process ended with {ending}"
                trace.failure = Finding(
                    "crash", f"crash.{ending}".replace(" ", "-"), message, step, self._child.last_output()
                )
        except BaseException:
            self._child.stop()  # or the rest of this run would be read as the next one's
            raise
        return trace

    def close(self) -> None:
        self._child.close()
