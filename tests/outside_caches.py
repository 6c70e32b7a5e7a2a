"""Targets that tests load as `module:factory`, in a child process."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
from block_adapter import BlockAdapter


class Stalling(BlockAdapter):
    """Fails its first run in a way of its own. In the second it says which process it is, and waits for ever."""

    has_failed = False

    def match(self, request, tokens, namespace):
        if not self.has_failed:
            self.has_failed = True
            raise type(f"Error{os.getpid()}", (Exception,), {})
        os.write(os.open(os.environ["STALL_PIPE"], os.O_WRONLY), f"{os.getpid()}\n".encode())
        threading.Event().wait()


class StallingAtOnce(Stalling):
    has_failed = True


class Forgetful(BlockAdapter):
    def commit(self, request, tokens):
        pass


class Unchained(BlockAdapter):
    """Hashes a block without its prefix."""

    def reset(self, *arguments):
        super().reset(*arguments)
        size = self.manager.block_size
        self.manager._hashes = lambda tokens, salt: [
            repr(tokens[end - size : end]).encode() for end in range(size, len(tokens) + 1, size)
        ]


class Saltless(BlockAdapter):
    def match(self, request, tokens, namespace):
        return super().match(request, tokens, "")


class Greedy(BlockAdapter):
    def match(self, request, tokens, namespace):
        return super().match(request, [*tokens, 0], namespace)


class Leaky(BlockAdapter):
    def release(self, request):
        del self.manager.tables[request]


class Short(BlockAdapter):
    def read(self, request, end):
        return super().read(request, end - 1)


class Dying(BlockAdapter):
    def flush(self):
        print("last words")
        os.kill(os.getpid(), signal.SIGSEGV)


class FillsItsDisk(BlockAdapter):
    def flush(self):
        Path("/dev/full").write_text("a page")


class LosesItsScratchFolder(BlockAdapter):
    """As if someone had cleaned the temporary folder. It then fails as an engine would that had files there."""

    def match(self, request, tokens, namespace):
        scratch = Path(os.environ["TMPDIR"])
        assert (scratch / "options.json").exists()  # so it is the one that was made for this process
        shutil.rmtree(scratch)
        (scratch / "page").touch()


class Leaving(BlockAdapter):
    def match(self, request, tokens, namespace):
        threading.Thread(target=threading.Event().wait).start()
        sys.exit(0)


class Loud(BlockAdapter):
    def match(self, request, tokens, namespace):
        print("x" * 30_000_000, "::error::planted", "a ##[error]planted", sep="\n")
        os._exit(5)


class Stuck(BlockAdapter):
    def flush(self):
        threading.Event().wait()


class Hybrid(BlockAdapter):
    """Keeps a recurrent state for every cached block."""

    family = "linear_full"

    def reset(self, config, row_bytes, state_bytes):
        super().reset(config, row_bytes, state_bytes)
        self.size, self.live, self.saved, self.zeros = config.page_tokens, {}, {}, np.zeros(state_bytes, np.uint8)

    def match(self, request, tokens, namespace):
        hit = super().match(request, tokens, namespace)
        self.live[request] = self.saved[tuple(tokens[:hit])] if hit else self.zeros
        return hit

    def cut(self, request, start, end):
        return min(end, start // self.size * self.size + self.size)

    def commit(self, request, tokens):
        super().commit(request, tokens)
        self.saved[tuple(tokens)] = self.live[request]

    def read_state(self, request):
        return self.live[request]

    def write_state(self, request, state):
        self.live[request] = state


class Stateless(BlockAdapter):
    family = "linear_full"


class StaleHybrid(Hybrid):
    def match(self, request, tokens, namespace):
        hit = super().match(request, tokens, namespace)
        self.live[request] = self.saved.get(tuple(tokens[: max(0, hit - self.size)]), self.zeros)
        return hit


def altered(owner=None, name=None, replacement=None):
    from hybridcheck.targets.bundled import Bundled

    if owner:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: replacement(original, *arguments))
    return Bundled()


def other_slots():
    from hybridcheck_engine.memory import SlotAllocator

    def reverse(original, allocator, *arguments):
        original(allocator, *arguments)
        allocator._free = allocator._free[::-1]

    return altered(SlotAllocator, "__init__", reverse)


def other_victims():
    from hybridcheck_engine.tree import PageTree

    return altered(PageTree, "pop_leaf", lambda original, tree, _: original(tree, lambda node: -node.last_used))


def other_layout():
    from hybridcheck_engine.kinds.full_kv import FullKV

    def layer_first(original, kv, page):
        return page.view(kv.layout.kv_layers, -1, kv.layout.kv_words).transpose(0, 1)

    return altered(FullKV, "_by_token", layer_first)


def other_page_order():
    from hybridcheck_engine.pd.workers import PrefillWorker

    return altered(PrefillWorker, "take_pages", lambda original, worker: original(worker)[::-1])


def other_checkpoints():
    from hybridcheck_engine.kinds.recurrent import Recurrent

    return altered(Recurrent, "_find_small_slot", lambda *arguments: False)
