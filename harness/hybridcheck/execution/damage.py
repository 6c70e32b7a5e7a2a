"""What a bad disk does to a storage tier."""

from collections.abc import Iterable
from pathlib import Path


class Damage:
    def __init__(self) -> None:
        self._damaged: dict[Path, bytearray] = {}

    def flip(self, files: Iterable[Path], bit: int) -> None:
        """Flips that bit, modulo the file's size, in each file."""
        for path in files:
            content = bytearray(path.read_bytes())
            if content and content != self._damaged.get(path):  # a second flip could mend the file
                content[bit // 8 % len(content)] ^= 1 << bit % 8
                path.write_bytes(content)
                self._damaged[path] = content
