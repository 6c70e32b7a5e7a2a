"""A row for each token and layer, in whole pages that go to the host one node at a time."""

from torch import Tensor

from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import Layout, SGLangConfig


class PagedKV(FullKV):
    def __init__(self, config: SGLangConfig, layout: Layout, hardware: Hardware) -> None:
        super().__init__(layout, -(-config.device_tokens // config.page_size) * config.page_size, hardware)

    def to_host(self, node: PageNode, tensors: list[Tensor]) -> None:
        self.hardware.ops.pack_page(self.rows, self.hardware.index(node.slots), self._by_token(*tensors))

    def evict(self, node: PageNode) -> None:
        self.before_eviction(self, node)
