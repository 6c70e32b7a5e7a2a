"""The parent's side of `host`: a store in a child process."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from hybridcheck.core.child_process import ChildProcess
from hybridcheck.core.errors import TargetFault, UsageError
from hybridcheck.stores.case import StoreCase
from hybridcheck.stores.invariants import Outcome
from hybridcheck_reference.store import Promises, Shard, StoreSpec

SILENCE_SECONDS = 120


class RemoteStores:
    """One kind of store with one set of options. Close it after use."""

    promises: Promises

    def __init__(self, name: str, python: str | None = None, options: Mapping[str, Any] = {}) -> None:
        if name not in ("bundled", "ucm") and not all(name.partition(":")):
            raise UsageError(f"the store `{name}` is not known; use bundled, ucm, hicache:CLASS or module:factory")
        self.name, self.options = name, dict(options)
        self._child = ChildProcess(python or sys.executable, "hybridcheck.stores.host", name, "and the store")
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def play(self, case: StoreCase) -> Outcome:
        try:
            outcome: Outcome = self._ask("play", msgspec.to_builtins(case))
        except TargetFault as fault:
            return Outcome({f"tasks.{fault.name}": str(fault)})
        return outcome

    def open(self, spec: StoreSpec) -> "RemoteStore":
        """A factory for the engine."""
        self.call("open", spec)
        return RemoteStore(self, spec.folder)

    def call(self, method: str, *arguments: object) -> Any:
        """For the engine, to which a store's crash is a fault of the target."""
        result = self._ask(method, *arguments)
        if isinstance(result, Outcome):
            [(signature, message)] = result.violations.items()
            raise TargetFault(signature.removeprefix("tasks."), message)
        if isinstance(result, OSError):
            raise result
        return result

    @property
    def is_running(self) -> bool:
        return self._child.is_running

    def close(self) -> None:
        self._child.close()

    def _start(self) -> None:
        self._child.start()
        self.promises, self.description = self._exchange(self.options)

    def _ask(self, method: str, *arguments: object) -> Any:
        if not self._child.is_running:
            self._start()
        return self._exchange((method, arguments))

    def _exchange(self, message: object) -> Any:
        try:
            self._child.send(message)
            return self._child.receive(SILENCE_SECONDS)
        except TimeoutError:
            self._child.stop()
            raise TargetFault(
                "silent", f"the store has spun or slept for {SILENCE_SECONDS} s without an answer"
            ) from None
        except (EOFError, OSError):
            ending = self._child.cause_of_death()
            raise TargetFault(ending.replace(" ", "-"), f"the store's process ended with {ending}") from None
        except BaseException:
            self._child.stop()
            raise


class RemoteStore:
    def __init__(self, stores: RemoteStores, folder: str) -> None:
        self._stores, self._folder = stores, folder

    def lookup(self, keys: Sequence[bytes]) -> list[bool]:
        return list(self._stores.call("lookup", self._folder, keys))

    def dump(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self._stores.call("dump", self._folder, shard.key, b"".join(shard.tensors))

    def load(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            content = memoryview(self._stores.call("load", self._folder, shard.key))
            for tensor in shard.tensors:
                tensor[:], content = content[: len(tensor)], content[len(tensor) :]

    def close(self) -> None:
        if self._stores.is_running:
            with suppress(TargetFault):  # the engine's run is over by now, and the suite's own cases judge closing
                self._stores.call("close", self._folder)
