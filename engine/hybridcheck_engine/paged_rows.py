"""One component's rows, in pages laid out as SGLang lays them out."""

import torch

from hybridcheck_engine.memory import Hardware
from hybridcheck_reference.config import RowShape


class PagedRows:
    """A page is all of its rows' data, then all of their scales, then padding to a multiple of one row's data."""

    def __init__(self, component: RowShape, rows_per_page: int, num_pages: int, hardware: Hardware) -> None:
        self.rows_per_page = rows_per_page
        self.page_words = -(-rows_per_page * component.words // component.data_words) * component.data_words
        self.words = hardware.device_words(component.layers, num_pages, self.page_words)
        ends = [rows_per_page * component.data_words, rows_per_page * component.words]
        data, scales, _ = self.words.tensor_split(ends, dim=2)
        self.data = torch.unflatten(data, 2, (rows_per_page, component.data_words))
        self.scales = torch.unflatten(scales, 2, (rows_per_page, component.scale_words))
