"""MLA's latents: a row for each token and layer as in full attention, and SGLang's three layouts on the host."""

from torch import Tensor

from hybridcheck_engine.kinds.paged_kv import PagedKV
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import Layout, MlaConfig


class Latent(PagedKV):
    """A host page is [token, layer, word] in `page_first`, and [layer, token, word] in the other two layouts.

    `page_first_kv_split` keeps the latent (K) and the rotary key (V) in buffers of their own.
    """

    def __init__(self, config: MlaConfig, layout: Layout, hardware: Hardware) -> None:
        super().__init__(config, layout, hardware)
        self.host_layout = config.hicache_mem_layout
        is_split = self.host_layout == "page_first_kv_split"
        self._columns = self.rows.tensor_split([-layout.rotary_words] if is_split else [], dim=2)

    def host_words(self, num_tokens: int) -> list[int]:
        return [num_tokens * columns[:, 0].numel() for columns in self._columns]

    def to_host(self, node: PageNode, tensors: list[Tensor]) -> None:
        for columns, tensor in zip(self._columns, tensors, strict=True):
            self.hardware.ops.pack_page(columns, self.hardware.index(node.slots), self._as_page(tensor, columns))

    def from_host(self, sequence: Sequence, start: int, end: int, tensors: list[Tensor]) -> None:
        slots = self.hardware.index(sequence.slots[start:end])
        for columns, tensor in zip(self._columns, tensors, strict=True):
            self.hardware.ops.unpack_page(columns, slots, self._as_page(tensor, columns))

    def _as_page(self, tensor: Tensor, columns: Tensor) -> Tensor:
        """A view that is [token, layer, word] whatever the layout."""
        layers, _, words = columns.shape
        if self.host_layout == "page_first":
            return tensor.view(-1, layers, words)
        return tensor.view(layers, -1, words).transpose(0, 1)
