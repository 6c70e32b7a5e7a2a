"""The child's side: loads a store's factory, and then plays cases or serves the engine's calls."""

import faulthandler
import os
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hybridcheck.errors import AdapterFault, UsageError
from hybridcheck.stores.holds import hold
from hybridcheck.stores.invariants import FAILURES, WATCHDOG_SECONDS, Broken, Outcome
from hybridcheck.stores.pages import Geometry, aligned_bytes
from hybridcheck.stores.player import Player
from hybridcheck_reference.store import Promises, Shard, Store, StoreSpec

FACTORIES = {"bundled": "hybridcheck_engine.store:HostPoolStore", "ucm": "hybridcheck.stores.ucm:UcmPosix"}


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
        self._stores: dict[str, tuple[Store, int]] = {}  # the engine's, by folder, each with its shard's bytes

    def configure(self, options: dict[str, Any]) -> tuple[Promises, str]:
        try:
            self._promises: Promises = getattr(self._factory, "promises", lambda options: Promises())(options)
        except ValueError as error:
            raise UsageError(f"{self._name} refuses its options: {error}") from None
        self._options = options
        return self._promises, vars(self._factory).get("description", self._name)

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
            except Exception as error:
                self._blame(error, player)
            finally:
                player.close()
        return outcome

    def is_spent(self) -> bool:
        return not self._stores and getattr(self._factory, "wants_new_process", bool)()

    # The engine's pages come as one tensor, padded as direct I/O would need.

    def open(self, spec: StoreSpec) -> None:
        size = sum(spec.tensor_size_list)
        size += -size % self._promises.alignment_bytes
        try:
            store = self._factory(replace(spec, tensor_size_list=(size,), is_mla=True, options=self._options))
        except (ValueError, *FAILURES) as error:
            raise UsageError(f"{self._name} does not start: {error}") from None
        self._stores[spec.folder] = store, size

    def lookup(self, folder: str, keys: list[bytes]) -> list[bool]:
        return [bool(hit) for hit in self._stores[folder][0].lookup(keys)]

    def dump(self, folder: str, key: bytes, content: bytes) -> None:
        store, size = self._stores[folder]
        tensor = aligned_bytes(size)
        tensor[: len(content)] = content
        store.dump([Shard(key, 0, [tensor])])
        deadline = time.monotonic() + WATCHDOG_SECONDS * (not self._promises.is_visible_at_once)
        while time.monotonic() < deadline and not store.lookup([key])[0]:
            time.sleep(0.001)

    def load(self, folder: str, key: bytes) -> bytes:
        store, size = self._stores[folder]
        store.load([Shard(key, 0, [tensor := aligned_bytes(size)])])
        return tensor.tobytes()

    def close(self, folder: str) -> None:
        self._stores.pop(folder)[0].close()

    def _blame(self, error: Exception, player: Player) -> None:
        """A refusal at start is the store's right. An error from the suite's own lines is never a finding."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not player.is_open and isinstance(error, (ValueError, *FAILURES)):
            player.outcome.refusal = f"{error}"
        elif Path(frame.filename).parent == Path(__file__).parent and Path(frame.filename).stem not in (
            "ucm",
            "hicache",
        ):
            raise error
        else:
            name = type(error).__name__
            player.outcome.violations[f"tasks.{name}"] = f"{name} in {Path(frame.filename).name}:{frame.name}: {error}"


def serve(pipe: "Connection[Any, Any]", name: str) -> None:
    try:
        host = Host(name)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(host, method)(*arguments))
            except FAILURES as error:
                if method not in ("dump", "load"):
                    raise
                pipe.send(OSError(str(error)))
    except EOFError:
        return
    except UsageError as error:
        pipe.send(error)
    except Exception:
        pipe.send(AdapterFault(traceback.format_exc()))


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    serve(Connection(int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # outside code may have left threads and exit hooks, and nothing here needs either
