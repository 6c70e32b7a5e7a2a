"""The seam to the storage tier, and the bundled store behind it."""

import os
import tempfile
from pathlib import Path
from typing import Protocol

import xxhash


class Store(Protocol):
    """Blocks of bytes under 16-byte ids. `dump` and `load` raise OSError when they fail."""

    def lookup(self, block_id: bytes) -> bool: ...

    def dump(self, block_id: bytes, source: memoryview) -> None: ...

    def load(self, block_id: bytes, target: memoryview) -> None:
        """After a failure, `target` may hold anything."""

    def clear(self) -> None: ...


class FileStore:
    """One file per block: its bytes, then a checksum of its id and bytes. A block appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def lookup(self, block_id: bytes) -> bool:
        return self._path(block_id).exists()

    def dump(self, block_id: bytes, source: memoryview) -> None:
        descriptor, name = tempfile.mkstemp(".partial", dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(source)
                file.write(_checksum(block_id, source))
            Path(name).replace(self._path(block_id))
        finally:
            Path(name).unlink(missing_ok=True)

    def load(self, block_id: bytes, target: memoryview) -> None:
        path = self._path(block_id)
        with path.open("rb") as file:
            file.readinto(target)
            intact = file.read() == _checksum(block_id, target)
        if not intact:
            path.unlink(missing_ok=True)  # or it would stay a hit that no dump repairs
            raise OSError(f"{path} fails its checksum")

    def clear(self) -> None:
        for path in self.folder.glob("*.block"):
            path.unlink(missing_ok=True)

    def _path(self, block_id: bytes) -> Path:
        return self.folder / f"{block_id.hex()}.block"


def _checksum(block_id: bytes, content: memoryview) -> bytes:
    digest = xxhash.xxh3_128(block_id)
    digest.update(content)
    return digest.digest()
