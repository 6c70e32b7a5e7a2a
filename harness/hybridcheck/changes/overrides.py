"""A method that has not followed what it overrides, to a new name or new parameters, must run."""

from collections.abc import Iterator

from hybridcheck.changes.fates import Fates
from hybridcheck.changes.marks import Mark, position_of
from hybridcheck.changes.needs import NEVER_RAN, Need
from hybridcheck.changes.signatures import signatures_of


def stale_overrides(fates: Fates) -> Iterator[Need]:
    for name in sorted({*fates.renamed_in_part, *fates.signatures} - {"__init__"}):
        for source, method in fates.methods_named(name):
            above = fates.ancestors(method.owner) - {method.owner}
            own = signatures_of(source)[method.owner, name]
            changes = [(before, after) for owner, before, after in fates.signatures.get(name, ()) if owner in above]
            if above & fates.renamed_in_part.get(name, set()):
                change = "another name"
            elif not own.takes_any and any(own.extends(before) and not own.extends(after) for before, after in changes):
                change = "other parameters"
            else:
                continue
            proof = Mark(source.path, "call", position_of(method.node))
            shortfall = f"{NEVER_RAN}, although the method that it overrode has {change} now"
            yield Need("tree", source.path, method.node.lineno, (proof,), shortfall)
