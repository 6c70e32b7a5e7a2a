"""Which prefix of which request each of LightLLM's hashes stands for."""

from hybridcheck.session import TargetFault


class Prefixes(dict[int, tuple[str, int]]):
    def of(self, key: int, holder: str) -> tuple[str, int]:
        if key not in self:
            raise TargetFault("unknown-hash", f"{holder} is kept under a hash that no prompt has")
        return self[key]
