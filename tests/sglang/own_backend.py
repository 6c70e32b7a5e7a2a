"""A HiCache storage backend such as a user would write. It keeps its pages in memory, and has no `clear`."""

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage


class InMemory(HiCacheStorage):
    def __init__(self, storage_config, keywords):
        self.pages = {}

    def exists(self, key):
        return key in self.pages

    def get(self, key, target_location=None, target_sizes=None):
        return self.pages.get(key)

    def batch_get(self, keys, target_locations=None, target_sizes=None):
        return [*map(self.get, keys)]

    def set(self, key, value=None, target_location=None, target_sizes=None):
        self.pages[key] = value.clone()
        return True

    def batch_set(self, keys, values=None, target_locations=None, target_sizes=None):
        return all(map(self.set, keys, values))


class Reversing(InMemory):
    def batch_get(self, keys, *others, **keywords):
        return super().batch_get(keys[::-1])


class FalselyCleared(InMemory):
    def clear(self):
        return True


class OnlyDirect(InMemory):
    def register_mem_pool_host(self, pool):
        raise ValueError("it needs page_first_direct")
