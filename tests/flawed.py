"""The examples and the bundled engine, each with one flaw that the harness could miss, lose or blame on itself."""

from contextlib import contextmanager

from block_adapter import BlockAdapter
from hybrid_adapter import HybridAdapter
from msgspec.structs import replace

from hybridcheck import Pool, Retains, Tally, Target, TargetFault, events
from hybridcheck.targets import open_target


class WrongOnce(BlockAdapter):
    """A race: one read in the life of the process returns a flipped bit."""

    num_reads = 0

    def is_wrong(self):
        return self.num_reads == 500

    def read(self, request, end):
        rows = super().read(request, end)
        self.num_reads += 1
        rows[0, 0] ^= self.is_wrong()
        return rows


class WrongEveryOtherRun(WrongOnce):
    num_runs = 0

    def reset(self, *arguments):
        super().reset(*arguments)
        self.num_runs += 1

    def is_wrong(self):
        return self.num_runs % 2


class SmallPagesOnly(WrongOnce):
    def is_wrong(self):
        return self.manager.block_size < 16


class Miscounts(BlockAdapter):
    def audit(self):
        return [*super().audit(), Tally("free blocks", 1, 0)]


class MiscountsYield(Miscounts):
    def audit(self):
        yield from super().audit()


class MiscountsDict(Miscounts):
    def audit(self):
        return {item.name: item for item in super().audit()}


class NestedAudit(BlockAdapter):
    def audit(self):
        return [super().audit()]


class EmptyAudit(BlockAdapter):
    def audit(self):
        return []


class AdmitsEmptyAudit(EmptyAudit):
    not_shown = {"slots": "the allocator is in C"}  # noqa: RUF012


class OwnersAreSets(BlockAdapter):
    def audit(self):
        pool, *tallies = super().audit()
        return [Pool(pool.name, pool.capacity, {name: set(slots) for name, slots in pool.owners.items()}), *tallies]


class NeverReleases(BlockAdapter):
    """Its books agree with each other, and an ended request is still in them."""

    def release(self, request):
        pass


class NeverReleasesById(NeverReleases):
    def audit(self):
        blocks = {block.id: name for name, table in self.manager.tables.items() for block in table.blocks}
        owners = {name: [block for block in blocks if blocks[block] == name] for name in self.manager.tables}
        return [Pool("blocks", len(self.manager.blocks), owners | {"free": [b.id for b in self.manager.free]})]


class RenamedOwner(NeverReleases):
    def audit(self):
        pool, *tallies = super().audit()
        return [replace(pool, owners=dict(zip(("free", "busy"), pool.owners.values(), strict=True))), *tallies]


class NativeFlush(BlockAdapter):
    flush = {}.popitem  # it raises, and has no frame


class CrashesOnceAndMiscounts(Miscounts):
    has_crashed = False

    def close(self):
        if not self.has_crashed:
            self.has_crashed = True
            raise RuntimeError


class Dead(BlockAdapter):
    def reset(self, *arguments):
        raise RuntimeError("no device")


class CloseRaises(BlockAdapter):
    def close(self):
        raise RuntimeError("a thread is still running")


class MatchesNothing(BlockAdapter):
    def match(self, *arguments):
        super().match(*arguments)


class ReadsNothing(BlockAdapter):
    def read(self, request, end):
        pass


class TakesTooFew(BlockAdapter):
    def match(self, request, tokens):
        return 0


class Accuses(BlockAdapter):
    def flush(self):
        raise TargetFault("ring", "the free list is a ring")


class NoFlush(HybridAdapter):
    def flush(self):
        pass


class NoLookup(HybridAdapter):
    def reset(self, *arguments):
        super().reset(*arguments)
        self.cache.find_checkpoint = lambda key: None


class Undeclared(HybridAdapter):
    def retains(self, config):
        return ()


class NoRoom(HybridAdapter):
    def retains(self, config):
        return replace(super().retains(config), capacity_points=0)


class EveryZero(HybridAdapter):
    def retains(self, config):
        return Retains(every_tokens=0)


class Engine(Target):
    """The bundled engine as somebody else's, whose events pass through `edit`."""

    def __init__(self, edit=lambda event: event, name="bundled", **capabilities):
        self.inner, self.edit = open_target(name), edit
        self.capabilities = replace(self.inner.capabilities, **capabilities)

    @contextmanager
    def open(self, plan):
        with self.inner.open(plan) as session:
            take = session.take_events
            session.take_events = lambda: [*filter(None, map(self.edit, take()))]
            yield session


def without(*kinds):
    return lambda event: None if isinstance(event, kinds) else event


def leaks():
    return Engine(name="fault:abort-leaks-big-checkpoints")


def leaks_quietly():
    return Engine(without(events.Audit, events.Cells), "fault:abort-leaks-big-checkpoints")
