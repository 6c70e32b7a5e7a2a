"""The files of HiCache's file backend."""

from pathlib import Path

from hybridcheck_reference.events import StoredComponent

POOL_NAMES = {
    "c4": "deepseek_v4_c4",
    "key": "deepseek_v4_c4_indexer",
    "c128": "deepseek_v4_c128",
    "window": "swa",
    "c4_ring": "deepseek_v4_c4_state",
    "key_ring": "deepseek_v4_c4_indexer_state",
}


def stored_files(folder: Path, component: StoredComponent | None = None) -> list[Path]:
    return [path for path in sorted(folder.rglob("*.bin")) if not component or _pool_of(path) == POOL_NAMES[component]]


def _pool_of(path: Path) -> str:
    """A name is a hash, then the pool's name unless it is the base key, then a suffix for the configuration."""
    rest = path.name.partition(".")[2]
    return max((name for name in POOL_NAMES.values() if rest.startswith(name)), key=len, default="")
