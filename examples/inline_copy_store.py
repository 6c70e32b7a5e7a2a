"""The bundled store with its copies on the dispatcher, which the serialisation test must catch.

PYTHONPATH=examples hybridcheck store inline_copy_store:InlineCopyStore
"""

from concurrent.futures import Executor, Future

from hybridcheck_engine.store import HostPoolStore


class Inline(Executor):
    def submit(self, work):
        done = Future()
        try:
            done.set_result(work())
        except OSError as error:
            done.set_exception(error)
        return done


class InlineCopyStore(HostPoolStore):
    def __init__(self, spec):
        super().__init__(spec)
        self.workers = Inline()
