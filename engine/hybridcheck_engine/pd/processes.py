"""PD as two processes. Commands travel through pipes and pages through torch.distributed.

The master still decides when each page moves, so a schedule replays exactly as it does in one process.
"""

import multiprocessing
import os
import signal
import tempfile
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import torch
from torch import distributed

from hybridcheck_engine.pd.master import Master
from hybridcheck_engine.pd.workers import DecodeWorker, Page, PrefillWorker
from hybridcheck_engine.stack import Options

PREFILL_RANK, DECODE_RANK = 0, 1
TIMEOUT = timedelta(seconds=120)


def _serve(rank: int, rendezvous: Path, use_nccl: bool, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    # Ranks meet through a file and the system picks their ports, so parallel runs cannot collide.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if use_nccl:
        torch.cuda.set_device(rank)
    backend = "nccl" if use_nccl else "gloo"
    distributed.init_process_group(backend, rendezvous.as_uri(), TIMEOUT, world_size=2, rank=rank)
    wire = torch.device("cuda", rank) if use_nccl else torch.device("cpu")
    worker: Any = None
    while True:
        try:
            command, arguments = pipe.recv()
        except EOFError:
            return
        result = None
        try:
            if command == "build":
                options = replace(arguments[0], device=str(wire)) if use_nccl else arguments[0]
                worker = PrefillWorker(options) if rank == PREFILL_RANK else DecodeWorker(options)
            elif command == "carry" and rank == PREFILL_RANK:
                distributed.send(worker.read_page(*arguments).to(wire), DECODE_RANK)
            elif command == "carry":
                words = worker.empty_page(*arguments).to(wire)
                distributed.recv(words, PREFILL_RANK)
                worker.write_page(*arguments, words.to(worker.stack.hardware.device))
            else:
                result = getattr(worker, command)(*arguments)
        except Exception as error:
            result = error
        pipe.send(result)


def _reply(pipe: Connection) -> Any:
    if isinstance(result := pipe.recv(), Exception):
        raise result
    return result


class Remote:
    """Calls the methods of a worker in another process."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __getattr__(self, command: str) -> Any:
        def call(*arguments: object) -> Any:
            self._pipe.send((command, arguments))
            return _reply(self._pipe)

        return call


class ProcessPair:
    """The two processes. They take seconds to start, so one pair serves many runs, each with new workers."""

    def __init__(self, device: str) -> None:
        use_nccl = device.startswith("cuda") and torch.cuda.device_count() >= 2
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="hybridcheck-")
        self.pipes: list[Connection] = []
        self.processes = []
        for rank in (PREFILL_RANK, DECODE_RANK):
            near_end, far_end = context.Pipe()
            arguments = (rank, Path(self._folder.name, "rendezvous"), use_nccl, far_end)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            far_end.close()
            self.pipes.append(near_end)
        self.is_open = True

    def call_both(self, command: str, argument: object) -> None:
        """If one side fails, the other may be waiting for it, so the pair is closed."""
        try:
            for pipe in self.pipes:
                pipe.send((command, (argument,)))
            waiting = list(self.pipes)
            while waiting:
                ready = cast(Connection, wait(waiting)[0])
                waiting.remove(ready)
                _reply(ready)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.is_open = False
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


class DistributedMaster(Master):
    def __init__(self, pair: ProcessPair, options: Options) -> None:
        pair.call_both("build", options)
        prefill, decode = map(Remote, pair.pipes)
        super().__init__(cast(PrefillWorker, prefill), cast(DecodeWorker, decode))
        self._pair = pair

    def carry(self, page: Page) -> None:
        self._pair.call_both("carry", page)

    def close(self) -> None:
        if self._pair.is_open:
            super().close()
