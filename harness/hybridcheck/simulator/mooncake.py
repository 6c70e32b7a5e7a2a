"""Mooncake's transfer engine, in one process. A transfer blocks its thread, and lands in two halves."""

from importlib import import_module

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.blame import LibraryError
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.placeholders import install_placeholders, unmodelled
from hybridcheck.simulator.transfers import Piece, Transfer, is_inside, move
from hybridcheck.simulator.world import world

OK, FAILED = 0, -1


class MooncakeError(LibraryError, RuntimeError):
    pass


class _Buffers(dict[int, int]):
    """The sizes of those that are registered, by address."""


class TransferEngine:
    def initialize(self, host: str, metadata_server: str, protocol: str, device_name: str) -> int:
        return OK

    def get_rpc_port(self) -> int:
        return 1

    def send_probe(self, peer: str) -> int:
        return OK

    def register_memory(self, address: int, size: int) -> int:
        return self.batch_register_memory([address], [size])

    def batch_register_memory(self, addresses: list[int], sizes: list[int]) -> int:
        world.shared(_Buffers).update(zip(addresses, sizes, strict=True))
        return OK

    def batch_unregister_memory(self, addresses: list[int]) -> int:
        for address in addresses:
            world.shared(_Buffers).pop(address, None)
        return OK

    def transfer_sync_write(self, peer: str, source: int, target: int, size: int) -> int:
        return self.batch_transfer_sync_write(peer, [source], [target], [size])

    def batch_transfer_sync_read(self, peer: str, targets: list[int], sources: list[int], sizes: list[int]) -> int:
        return self.batch_transfer_sync_write(peer, sources, targets, sizes)

    def batch_transfer_sync_write(self, peer: str, sources: list[int], targets: list[int], sizes: list[int]) -> int:
        pieces = [Piece(*map(int, each)) for each in zip(targets, sources, sizes, strict=True)]
        buffers = world.shared(_Buffers).items()
        if not all(is_inside(buffers, address, size) for *addresses, size in pieces for address in addresses):
            world.later(0, _refuse_stray_write)  # an engine may swallow what is raised here
            return FAILED
        (transfer := Transfer("network", pieces)).announce()
        first, second = transfer.halves()
        if transfer.failure == "raise":
            transfer.end(False)
            raise MooncakeError("transport", "the schedule makes this transfer fail")
        move(first)
        if transfer.failure == "late":
            world.later(transfer.num_steps, lambda: move(second))
        else:
            world.sleep_for_steps(transfer.num_steps)
        if not transfer.failure:
            move(second)
        transfer.end(not transfer.failure)
        return FAILED if transfer.failure else OK


def _refuse_stray_write() -> None:
    raise TargetFault("transfer-out-of-range", "a transfer reaches outside the registered buffers")


def install(engine: type = TransferEngine) -> None:
    install_placeholders("mooncake", make=unmodelled)
    patch(import_module("mooncake.engine"), TransferEngine=engine)
