"""The child's side: loads a store's factory, and then plays cases or serves the engine's calls."""

import os
import signal
import tempfile
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hybridcheck.core.child_process import run_as_child
from hybridcheck.core.errors import AdapterFault, UsageError
from hybridcheck.stores.holds import hold
from hybridcheck.stores.invariants import FAILURES, Broken, Outcome, Refused
from hybridcheck.stores.pages import Geometry, aligned_bytes
from hybridcheck.stores.player import Player, await_hit, open_store
from hybridcheck_reference.store import Promises, Shard, Store, StoreSpec

FACTORIES = {"bundled": "hybridcheck_engine.store:HostPoolStore", "ucm": "hybridcheck.stores.ucm:Ucm"}
SPENT_STATUS = 75
SUITE_FILES = [Path(__file__).with_name(f"{name}.py") for name in ("holds", "host", "model", "pages", "player")]


def load_factory(name: str) -> Any:
    module, _, attribute = FACTORIES.get(name, name).partition(":")
    try:
        if module == "hicache":
            return import_module("hybridcheck.stores.hicache").factory_for(attribute)
        return getattr(import_module(module), attribute)
    except Exception as error:
        fix = "name an interpreter that can import it with --python"
        raise UsageError(f"the store {name} cannot be loaded ({type(error).__name__}: {error}); {fix}") from None


class Host:
    def __init__(self, name: str) -> None:
        self._name, self._factory = name, load_factory(name)
        self.wears_out = hasattr(self._factory, "wants_new_process")
        self._stores: dict[str, tuple[Store, int]] = {}  # the engine's, by folder, each with its shard's bytes

    def configure(self, options: dict[str, Any]) -> tuple[Promises, str]:
        try:
            self._promises: Promises = getattr(self._factory, "promises", lambda options: Promises())(options)
        except ValueError as error:
            raise UsageError(f"{self._name} refuses its options: {error}") from None
        self._options = options
        if "describe" not in vars(self._factory):  # what a subclass inherits would not be true of it
            return self._promises, self._name
        return self._promises, self._factory.describe(options)

    def play(self, case: dict[str, Any]) -> Outcome:
        with tempfile.TemporaryDirectory() as scratch:
            player = Player(self._factory, self._promises, self._options, Path(scratch, "store"))
            outcome = player.outcome
            try:
                player.start(Geometry(**case.get("geometry", {})), case.get("variant", {}))
                for outcome.step, step in enumerate(case["steps"], 1):
                    [(verb, arguments)] = step.items()
                    (partial(hold, player) if verb == "hold" else getattr(player, verb))(**arguments)
                    if outcome.violations:
                        return outcome
                outcome.step += 1
                player.finish()
            except Broken as broken:
                outcome.violations = {broken.signature: str(broken)} | outcome.violations
            except Refused as refusal:
                outcome.refusal = str(refusal)
            except Exception as error:
                outcome.violations |= _crash(error)
            finally:
                with suppress(Exception):  # it is still open only if the case has failed already
                    player.close()
        return outcome

    def is_spent(self) -> bool:
        return self.wears_out and not self._stores and self._factory.wants_new_process()

    # The engine's pages come as one tensor, padded as direct I/O would need.

    def open(self, spec: StoreSpec) -> None:
        size = sum(spec.tensor_size_list)
        size += -size % self._promises.alignment_bytes
        try:
            store = open_store(
                self._factory, replace(spec, tensor_size_list=(size,), is_mla=True, options=self._options)
            )
        except Refused as error:
            raise UsageError(f"{self._name} does not start: {error}") from None
        self._stores[spec.folder] = store, size

    def lookup(self, folder: str, keys: list[bytes]) -> list[bool]:
        return [bool(hit) for hit in self._stores[folder][0].lookup(keys)]

    def dump(self, folder: str, key: bytes, content: bytes) -> None:
        store, size = self._stores[folder]
        tensor = aligned_bytes(size)
        tensor[: len(content)] = content
        store.dump([Shard(key, 0, [tensor])])
        if not self._promises.is_visible_at_once:
            await_hit(store, key)

    def load(self, folder: str, key: bytes) -> bytes:
        store, size = self._stores[folder]
        store.load([Shard(key, 0, [tensor := aligned_bytes(size)])])
        return tensor.tobytes()

    def close(self, folder: str) -> None:
        self._stores.pop(folder)[0].close()


def _crash(error: Exception) -> dict[str, str]:
    """As a violation. An error from the suite's own lines is never a finding, and is raised again."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if Path(frame.filename) in SUITE_FILES:
        raise error
    name = type(error).__name__
    return {f"tasks.{name}": f"{name} in {Path(frame.filename).name}:{frame.name}: {error}"}


def serve(pipe: "Connection[Any, Any]", name: str) -> int:
    """Returns the exit status."""
    try:
        host = Host(name)
        pipe.send(None)
        pipe.send(host.configure(pipe.recv()))
        if host.wears_out:
            _go_on_in_forks()
        while not host.is_spent():
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(host, method)(*arguments))
            except UsageError:
                raise
            except Exception as error:
                is_failure = isinstance(error, FAILURES) and method in ("dump", "load")
                pipe.send(OSError(str(error)) if is_failure else Outcome(_crash(error)))
        return SPENT_STATUS
    except EOFError:
        pass
    except UsageError as error:
        pipe.send(error)
    except Exception:
        pipe.send(AdapterFault(traceback.format_exc()))
    return 0


def _go_on_in_forks() -> None:
    """Returns in a fork, and in a new one whenever that is spent, which saves importing the store again."""
    while pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status < 0:
            signal.raise_signal(-status)  # the harness reports how this process ended
        if status != SPENT_STATUS:
            os._exit(status)


if __name__ == "__main__":
    run_as_child(serve)
