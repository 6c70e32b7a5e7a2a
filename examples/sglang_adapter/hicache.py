"""HiCache's host and storage tiers, driven until each copy has ended so that a schedule replays exactly."""

import atexit
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.base_prefix_cache import InitLoadBackParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_parallel

from hybridcheck import DeepseekV4Config, Reuse, TargetFault
from hybridcheck.drivers.sglang.files import all_files, files_of
from hybridcheck_reference.events import StoredComponent

from .tree import EVERYTHING

# The other two race the clock, and agree with this one when storage is quick.
PREFETCH_POLICY = "wait_complete"
PATIENCE_SECONDS = 60
POLL_SECONDS = 0.0005


class HiCache:
    def __init__(self, config: DeepseekV4Config) -> None:
        self.cache: Any = None
        self._folder = tempfile.TemporaryDirectory(prefix="hybridcheck-")
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = self._folder.name
        self.options = {
            "enable_hierarchical_cache": True,
            # SGLang sizes each host pool from its device pool, and wants it larger.
            "hicache_ratio": max(1.1, config.host_pages * config.page_size / config.device_tokens),
            "hicache_io_backend": "direct",
            "hicache_mem_layout": "layer_first",
            "hicache_write_policy": config.hicache_write_policy,
            "hicache_storage_backend": config.hicache_storage_backend,
            "hicache_storage_backend_extra_config": json.dumps({"prefetch_threshold": config.prefetch_threshold}),
            "hicache_storage_prefetch_policy": PREFETCH_POLICY,
        }

    def attach(self, cache: Any, args: Any, params: Any) -> None:
        self.cache = cache
        with get_parallel().override(tp_rank=0, tp_size=1, pp_rank=0, pp_size=1):
            cache.init_hicache(args, params)

    def restore(self, req: Req) -> Reuse:
        """Prefetches to the host, matches again and loads to the device."""
        cache = self.cache
        self.settle()  # under `write_back`, it recomputes what lies below a node that another request is loading
        req.init_next_round_input(cache)
        promised = self._prefetch(req) if cache.enable_storage else 0
        fetched = cache.pop_prefetch_loaded_tokens(req.cache_request_handle)
        req.init_next_round_input(cache)
        device, loaded = req.prefix_len, 0
        if req.best_match_node != req.last_node:
            lock = cache.lock(req.last_node)
            loaded, req.last_node = cache.init_load_back(
                InitLoadBackParams(best_match_node=req.best_match_node, host_hit_length=req.host_hit_length, req=req)
            )
            cache.unlock(lock)
            req.prefix_len += loaded
            req.kv.protect_prefix(req.prefix_len)
            cache.ready_to_load_host_cache()
        storage = min(loaded, fetched)
        return Reuse(device, loaded - storage, storage, promised)

    def settle(self) -> None:
        self._wait("a copy", lambda: not self.cache.transfers_in_flight())

    def flush_host(self) -> None:
        type(self.cache).evict_host(self.cache, EVERYTHING, ComponentType.FULL)  # which is not a lack of room

    def files(self, component: StoredComponent | None) -> list[Path]:
        folder = Path(self._folder.name)
        return files_of(folder, component) if component else all_files(folder)

    def close(self) -> None:
        if self.cache:
            threading.Thread(target=self.cache.shutdown).start()  # its idle threads take a second to notice
            atexit.unregister(self.cache.shutdown)
        self._folder.cleanup()

    def _prefetch(self, req: Req) -> int:
        """Returns what storage says that it can add, which is the L3 term of a decode worker's promise."""
        cache, node, tokens = self.cache, req.last_host_node, req.full_untruncated_fill_ids
        if not (cache.is_backuped(node) or cache.is_root(node)):
            return 0
        matched = req.prefix_len + req.host_hit_length
        query = (node, tokens[matched:-1], cache.get_last_hash_value(node))
        context = {"matched_prefix_tokens": tokens[:matched], "extra_key": req.extra_key}
        promised = int(cache.query_storage_hit_length(*query, **context))
        cache.prefetch_from_storage(req.cache_request_handle, *query, **context)
        self._wait("a prefetch", lambda: cache.check_prefetch_progress(req.cache_request_handle))
        return promised

    def _wait(self, what: str, is_done: Callable[[], bool]) -> None:
        """Storage is served by SGLang's own threads."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self.cache.flush_pending_backups()
            self.cache.check_hicache_events()
            if is_done():
                return
            if time.monotonic() > deadline:
                raise TargetFault("stuck-transfer", f"{what} has not ended after {PATIENCE_SECONDS} s")
            time.sleep(POLL_SECONDS)
