"""Faults at an early stop, and in a rewind."""

from typing import Any

from hybridcheck.targets.faults.planting import Original, Plant, fault
from hybridcheck_engine import drafts
from hybridcheck_engine.kinds.window import Window
from hybridcheck_engine.sequence import Sequence


@fault("speculative_rollback", "huggingface/transformers#47912", family="mla")
def stop_inside_accepted_drafts(plant: Plant) -> None:
    """Only the last token of a step is compared with the stop token."""

    @plant(drafts)
    def verify(original: Original, proposed: list[int], sampled: list[int], stop_token: int | None) -> Any:
        accepted = original(proposed, sampled, None)
        plant.fires(stop_token in accepted[:-1])
        return accepted


@fault("window_not_resident", "Blaizzy/mlx-vlm#1748", "window", "window_full")
def rewind_takes_a_ring_for_flat(plant: Plant) -> None:
    """A window that has slid is rewound by its length alone, so later rows stand in for those that are gone."""

    @plant(Window)
    def can_rewind(original: Original, kind: Window, sequence: Sequence, position: int) -> bool:
        if plant.fires(not original(kind, sequence, position)):
            kind._first[sequence] = first = kind._tail_page(position)
            kind._tables[sequence] = dict(
                enumerate((page for _, page in sorted(kind._tables[sequence].items())), first)
            )
        return True
