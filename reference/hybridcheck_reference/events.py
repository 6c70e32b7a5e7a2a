"""What a target is asked to do, and the events in which it says what it did. Plain data, with no logic.

Positions count tokens, and ranges are half-open.
"""

from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Role = Literal["main", "prefill", "decode"]
Tier = Literal["device", "host", "storage"]
Reason = Literal["length", "stop", "abort", "error"]
COMPLETE: tuple[Reason, ...] = ("length", "stop")
# A decode worker could not restore what it had promised: storage never had it all, or it had and that failed.
OVER_PROMISE, UNKEPT_PROMISE = "over-promise", "unkept-promise"
# offload: device to host. backup: host to storage. prefetch: storage to host. pd: prefill worker to decode worker.
# load: host to device, at admission. route: the request itself, through a router from prefill to decode.
Link = Literal["offload", "backup", "prefetch", "pd", "load", "route"]
StoredComponent = Literal["c4", "key", "c128", "window", "c4_ring", "key_ring"]
PAGE_KINDS = {"c4": "kv", "key": "kv", "c128": "kv", "window": "swa", "c4_ring": "swa", "key_ring": "swa"}


class Media(Struct, frozen=True):
    """An image or the like. Its tokens are all one placeholder, whatever it shows."""

    name: str
    start: int
    length: int


class Request(Struct, frozen=True):
    id: str
    prompt: NDArray[np.int64]
    max_new_tokens: int
    namespace: str = ""
    # For MTP: the right continuation, and how many drafts of each step to take from it (repeating; empty means all).
    script: tuple[int, ...] = ()
    accept: tuple[int, ...] = ()
    # Per link: the extra steps that this request's transfers take (repeating), and which of them fails.
    delay: dict[Link, tuple[int, ...]] = {}
    fail: dict[Link, int] = {}
    lora: str = ""
    media: tuple[Media, ...] = ()
    stop_token: int | None = None  # the last of its output, if it comes
    priority: int = 0  # the lowest goes first
    session: str = ""  # which keeps the state of its last whole turn until it is closed


class Hits(Struct, frozen=True):
    """Tokens reused from each tier, beyond the tier before it."""

    device: int = 0
    host: int = 0
    storage: int = 0


class Event(Struct, frozen=True):
    worker: Role


class RequestEvent(Event, frozen=True):
    request: str


class Retains(Event, frozen=True):
    """Where a tier can resume a prompt while it has room. Sent as the session opens, and worked out from the config.

    A request that ran to its end leaves these points beyond where it resumed. Declaring too few points is safe.
    """

    worker: Role = "main"
    tier: Tier = "device"
    page_tokens: int = 1
    every_tokens: int | None = None  # a point at each multiple of this below the prompt's last token
    at_prompt_end: bool = False  # a point at the last page boundary below the prompt's last token
    in_output: bool = False  # the multiples go on through the output
    margin_tokens: int = 0  # a point this near to where two prompts part, or to the last token, is of no use
    capacity_tokens: int | None = None  # of the smallest pool. Default: the config's `device_tokens`
    capacity_points: int | None = None  # if points take slots of their own, such as checkpoints
    at_output_end: bool = False  # a point at the last page boundary of all that was computed
    min_tokens: int = 0  # a hit that would add fewer to the nearer tiers' may be passed over
    one_per_path: bool = False  # a point goes once any request has resumed from it or got past it
    decode_every_tokens: int | None = None  # a point at the last multiple of this that decoding reached
    pins_sessions: bool = True  # if not, a session's state is evicted last, and is required like any other
    shares_loads: bool = True  # if not, a request may recompute what lies below pages that another is loading
    fills_on_eviction: bool = False  # whether it is written to as a nearer tier evicts, and not only as requests run
    variant: str = ""  # of its policy. It ends the signature of a departure that loses a hit, as a route does a cell's
    unkeyed_tokens: int = 0  # the last that were computed, which leave no point
    keeps_shared_points: bool = True  # if not, a request leaves no point that another has also computed
    extends_device_hits: bool = True  # if not, it need serve only a request of which the device has nothing


class Intends(Event, frozen=True):
    """What a tier would retain but for a defect. A hit that only this requires is lost under the defect's name."""

    retains: Retains
    defect: str


class Arrived(RequestEvent, frozen=True):
    """The worker has the request, and has looked it up in the host and storage tiers."""

    host_tokens: int = 0  # how far the pages found on the host reach
    promised: int = 0  # how many tokens the storage tier says that it can add, if it is asked before it is read


class Matched(RequestEvent, frozen=True):
    """The device tier put `position` tokens in place, at admission or after a pause."""

    position: int


class Loaded(RequestEvent, frozen=True):
    """The host pages that were found or promised were loaded or passed over. `position` tokens are now in place."""

    position: int
    host_end: int | None = None  # beyond this they came from storage. Left out, `Finished.hits` is believed


class Reserved(RequestEvent, frozen=True):
    """The decode worker set aside slots for the rest of the prompt."""

    promised: int | None = None  # `decode_prefix_len`, where it can be more than the device hit


class Received(RequestEvent, frozen=True):
    """The decode worker has the whole prompt's state."""

    position: int | None = None  # or only as far as this, where it is to compute the prompt's end itself


class Discarded(RequestEvent, frozen=True):
    """The decode worker gave back the slots that it had set aside, some time before it releases the request."""


class Holds(RequestEvent, frozen=True):
    """The request has slots for its first `end` tokens, ahead of the steps that fill them, and keeps them all."""

    end: int


class Peak(RequestEvent, frozen=True):
    """The running request holds more of something, such as "states", than it has so far."""

    what: str
    count: int
    limit: int  # the most that its engine declares for one request


class InUse(Event, frozen=True):
    """What a pool cannot evict has changed. The pool would now be exactly full if the config's `key` were `amount`."""

    key: str
    amount: int
    unit: int = 1  # of the amount, in one slot of the pool
    least: int = 0  # the smallest size at which the engine says that it can serve the longest request


class Chunk(Struct, frozen=True):
    """One request's part of a forward pass: it took `num_slots`, rejected drafts included, and kept [start, end)."""

    request: str
    start: int
    end: int
    num_slots: int
    checkpoint: Literal["big", "small"] | None = None


class Planned(Event, frozen=True):
    """Under overlap scheduling: the chunks have their slots, and will run later. An `end` counts every draft."""

    phase: Literal["prefill", "decode"]
    chunks: list[Chunk]


class Ran(Event, frozen=True):
    phase: Literal["prefill", "decode"]
    chunks: list[Chunk]


class Cells(RequestEvent, frozen=True):
    """State as the request finds it in the cache: all of it on resuming, or what a forward pass has just written.

    Each component is [row, layer, word] in 32-bit words, and its last row is the last that exists after `end` tokens.
    After a forward pass, the component "logits" holds the model's output for the last positions, as one layer.
    """

    origin: Literal["resumed", "written", "held"]  # held: what it has between two forward passes
    end: int
    components: dict[str, NDArray[np.int32]]
    route: str = ""  # how it came by what it resumes from, such as "host-load". It tells one defect from another
    hazard: str = ""  # what the target saw happen to this memory. If a cell is wrong, the finding has that name

    def __reduce__(self) -> tuple[Any, ...]:
        """These are most of what crosses the pipe from a target, and NumPy is slow to pickle small arrays."""
        parts = [(name, each.shape, each.dtype.str, each.tobytes()) for name, each in self.components.items()]
        return _cells, (self.worker, self.request, self.origin, self.end, parts, self.route, self.hazard)


def _cells(worker: Role, request: str, origin: Any, end: int, parts: list[tuple[Any, ...]], *words: str) -> Cells:
    return Cells(worker, request, origin, end, {name: np.ndarray(*array) for name, *array in parts}, *words)


class DraftKV(RequestEvent, frozen=True):
    """The draft model's KV as the request finds it on resuming."""

    tokens: list[int | None]  # for each position, the one that its KV was made from. None where any will do
    lookahead_tokens: int  # how far beyond the position that should be
    route: str = ""  # as for Cells


class Held(RequestEvent, frozen=True):
    """What a tier holds for tokens [start, end) of the request, in any layout. `show_cache` sends these."""

    tier: Tier
    page_kind: str
    start: int
    end: int
    words: NDArray[np.int32]
    hazard: str = ""  # as for Cells


class Emitted(RequestEvent, frozen=True):
    """Tokens reached the client."""

    tokens: list[int]


class Paused(RequestEvent, frozen=True):
    """The request gave up its memory and kept its output."""


class Rewound(RequestEvent, frozen=True):
    """The request kept its first `position` tokens in place, and will compute the rest again. Its Cells follow."""

    position: int


class Retired(RequestEvent, frozen=True):
    """The request will run no more. Its offload starts, if it has one."""


class Finished(RequestEvent, frozen=True):
    """The request gave up its memory for good. `hits` is what the worker reports to its users."""

    reason: Reason
    hits: Hits
    cause: str = ""  # of an error, in a word or two. OVER_PROMISE and UNKEPT_PROMISE have checks of their own
    message: str = ""  # what the client was told


class Moved(RequestEvent, frozen=True):
    """A transfer ended. One between workers also says which page it carried."""

    link: Link
    ok: bool
    page_kind: str = ""
    start: int = 0
    end: int = 0
    ordinal: int = 0  # counts the request's transfers on a link to or from the host
    order: tuple[int, ...] = ()  # in which its host pages were let go, where the policy leaves that to chance


class Stored(RequestEvent, frozen=True):
    """The bytes of a page that was just written to a tier. Only sent when the plan asks for pages."""

    tier: Tier
    end: int
    content: bytes
    page_kind: str = ""  # if each kind of state has pages of its own


class Flushed(Event, frozen=True):
    """Everything unreferenced was dropped from a tier."""

    tier: Tier
    is_complete: bool = True  # if not, any of it may be left, as by a connector whose reset promises nothing


class Closed(Event, frozen=True):
    """A session keeps nothing from now on, because its client closed it or because a request needed the room."""

    session: str


class Evicted(Event, frozen=True):
    """The cache ran short of room. Only sent by targets whose audits do not list what is cached."""


class Announced(Event, frozen=True):
    """The blocks that a router learns of, and forgets, by one batch of the cache's KV events. `compare` reads these."""

    stored: list[str]
    removed: list[str]


class Damaged(Event, frozen=True):
    """A bit was flipped in every file of the storage tier."""


class Lost(Event, frozen=True):
    """Every file of the storage tier that held this component was deleted."""

    component: StoredComponent


class Omitted(Event, frozen=True):
    """The target ran without something that the plan has. The report lists it as not checked."""

    what: str
    reason: str


class Handled(Event, frozen=True):
    """The target caught an exception of its own and logged it. The runner adds these, under the first worker's name."""

    place: str
    message: str
    frames: tuple[str, ...]


class Pool(Struct, frozen=True):
    """Who holds each of a pool's slots 0..capacity-1. The free list is an owner too.

    Call a request's owner `request ID`, or all of theirs `requests`, so that what an ended one still holds is seen.
    """

    name: str
    capacity: int
    owners: dict[str, Any]  # sequences of slots
    # What each request, step in flight or copy is going to read. None of it may be `free` or `unused`.
    readers: dict[str, Any] = {}


class Tally(Struct, frozen=True):
    """A number that the cache maintains, such as a reference count, beside the same number counted afresh."""

    name: str
    recorded: int
    counted: int


class Entry(Struct, frozen=True):
    """Tokens [start, end) of `request`'s prompt are cached. Any request with that prefix will do as the name."""

    tier: Tier
    request: str
    start: int
    end: int
    resumable: bool = True
    page_kind: str = "kv"  # "swa" or "linear_att_state" for what is cached apart from its Full page


class WroteBack(Event, frozen=True):
    """Under a write-back policy, the device has evicted these while the host had room for all that it held."""

    evicted: list[Entry]
    on_host: list[Entry]  # afterwards


class Audit(Event, frozen=True):
    pools: list[Pool]
    tallies: list[Tally]
    entries: list[Entry]
