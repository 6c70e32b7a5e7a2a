"""A worker's storage tier: a store for each host pool, each in a folder of its own."""

import shutil
from pathlib import Path

from hybridcheck_engine.stack import Options, Stack
from hybridcheck_engine.tiers.host_pool import HostPage, HostPool
from hybridcheck_reference.store import Shard, Store, StoreSpec


class Storage:
    def __init__(self, folder: Path, pools: list[HostPool], stack: Stack, options: Options) -> None:
        self._folder, self._open_store = folder, options.open_store
        self._specs = {
            pool: StoreSpec(
                str(folder / pool.page_kind),
                tuple(tensor.nbytes for tensor in pool.tensors(0)),
                model=f"{type(stack.model).__name__}-{pool.page_kind}",
                dtype=str(pool.tensors(0)[0].dtype).removeprefix("torch."),
                layout=pool.kinds[0].host_layout,
                page_size=options.config.big_page_tokens,
                is_mla=stack.is_mla,
                pool=pool.page_kind,
            )
            for pool in pools
        }
        self.stores: dict[HostPool, Store] = {}
        self.restart()

    def has(self, pool: HostPool, key: bytes) -> bool:
        return self.stores[pool].lookup([key])[0]

    def dump(self, page: HostPage) -> None:
        self.stores[page.pool].dump([Shard(page.key, 0, page.buffers)])

    def load(self, page: HostPage) -> None:
        self.stores[page.pool].load([Shard(page.key, 0, page.buffers)])

    def restart(self) -> None:
        """A store may keep blocks in memory, where they hide what has become of its files."""
        self.close()
        for pool, spec in self._specs.items():
            Path(spec.folder).mkdir(parents=True, exist_ok=True)
            self.stores[pool] = self._open_store(spec)

    def clear(self) -> None:
        self.close()
        shutil.rmtree(self._folder)
        self.restart()

    def close(self) -> None:
        while self.stores:
            self.stores.popitem()[1].close()
