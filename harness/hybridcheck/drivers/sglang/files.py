"""A storage backend's files."""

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


def all_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink()]


def files_of(folder: Path, component: StoredComponent) -> list[Path]:
    """As SGLang's own file backend names them."""
    return [path for path in all_files(folder) if _pool_of(path) == POOL_NAMES[component]]


def _pool_of(path: Path) -> str:
    """A name is a hash, then the pool's name unless it is the base key, then a suffix for the configuration."""
    rest = path.name.partition(".")[2]
    return max((name for name in POOL_NAMES.values() if rest.startswith(name)), key=len, default="")
