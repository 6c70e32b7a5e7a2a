"""The paths through a cache that a run can be seen to take. A cache that always misses gives perfect tokens too."""

# Each path, with the features, mode, kind of state or trait of a policy that it needs.
PATHS: dict[str, set[str]] = {
    "cold": set(),
    "device hit": set(),
    "big-page hit": {"recurrent", "big pages", "policy"},
    "small-page hit": {"recurrent", "big pages", "policy"},
    "host restore": {"host"},
    "disk restore": {"storage"},
    "concurrency": set(),
    "pause": set(),
    "abort": set(),
    "draft rejection": {"mtp"},
    "device eviction": {"policy"},
    "host eviction": {"host", "policy"},
    "slot steal": {"recurrent", "big pages", "policy"},
    "tail fallback": {"recurrent", "big pages", "policy"},
    "window eviction": {"windowed", "policy"},
    "branch point": {"windowed", "rules"},
    "tombstone revived": {"windowed", "rules"},
    "damaged file": {"storage", "policy"},
    "failed transfer": {"lost-page"},
    "reordered pages": {"pd", "delay"},
    "decode-side hit": {"pd"},
    "decode-side host restore": {"pd", "hicache", "host"},
    "decode-side disk restore": {"pd", "hicache", "storage"},
    "cache hit": {"http"},
    "hit against a cold run": {"http"},
    "slot restore": {"http"},
    "broken promise": {"pd", "hicache", "storage", "policy"},
}
# A search that never took one of these has not done its job.
REQUIRED = list(PATHS)[: list(PATHS).index("draft rejection") + 1]
