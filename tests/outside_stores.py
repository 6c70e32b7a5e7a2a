"""Stores that tests load as `module:factory`: a plain sound one, and a copy of it with each planted fault."""

import hashlib
import os
import signal
import threading
import uuid
from dataclasses import replace
from pathlib import Path

from hybridcheck_engine.store import HostPoolStore
from hybridcheck_reference.store import Promises


class Plain:
    def __init__(self, spec):
        self.spec = spec

    def path(self, key):
        name = repr((key, replace(self.spec, options={})))
        return Path(self.spec.folder, hashlib.sha256(name.encode()).hexdigest())

    def lookup(self, keys):
        return [self.path(key).exists() for key in keys]

    def dump(self, shards):
        for key, _, tensors in shards:
            content = b"".join(tensors)
            self.write(self.path(key), content + hashlib.md5(content).digest())

    def write(self, path, content):
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(content)
        draft.replace(path)

    def load(self, shards):
        for key, _, tensors in shards:
            file = self.path(key).read_bytes()
            if hashlib.md5(content := file[:-16]).digest() != file[-16:]:
                self.refuse(key)
            self.fill(tensors, content)

    def refuse(self, key):
        self.path(key).unlink(missing_ok=True)
        raise OSError("damaged")

    def fill(self, tensors, content):
        for tensor in tensors:
            tensor[:], content = content[: len(tensor)], content[len(tensor) :]

    def close(self):
        pass


class TakesWhatItShouldRefuse(Plain):
    @staticmethod
    def promises(options):
        return Promises(refuses=({"use_gdr": True},))


class FillsOneTensor(Plain):
    def fill(self, tensors, content):
        super().fill(tensors[:1], content)


class ClearsItsSource(Plain):
    def dump(self, shards):
        super().dump(shards)
        shards[0].tensors[0][:8] = bytes(8)


class Overruns(Plain):
    def fill(self, tensors, content):
        super().fill(tensors, content)
        tensors[0].obj[0] = 0


class CountsAllHits(Plain):
    def count_leading(self, keys):
        return sum(self.lookup(keys))


class RemembersFailedLoads(Plain):
    def __init__(self, spec):
        super().__init__(spec)
        self.asked = set()

    def lookup(self, keys):
        return [hit or key in self.asked for key, hit in zip(keys, super().lookup(keys), strict=True)]

    def load(self, shards):
        self.asked.update(shard.key for shard in shards)
        super().load(shards)


class WritesInPlace(Plain):
    def write(self, path, content):
        if not path.exists():
            path.write_bytes(content)


class SwallowsErrors(Plain):
    def write(self, path, content):
        try:
            super().write(path, content)
        except OSError:
            return


class NoChecksum(Plain):
    def refuse(self, key):
        if self.path(key).stat().st_size != sum(self.spec.tensor_size_list) + 16:
            super().refuse(key)


class AdmitsNoChecksum(NoChecksum):
    @staticmethod
    def promises(options):
        return Promises(detects_corruption=False)


class KeepsDamagedFiles(Plain):
    def refuse(self, key):
        raise OSError("damaged")


class IgnoresLayout(Plain):
    def __init__(self, spec):
        super().__init__(replace(spec, layout=""))


class IgnoresRankAndReverses(Plain):
    def __init__(self, spec):
        super().__init__(replace(spec, tp_rank=0))

    def fill(self, tensors, content):
        super().fill(tensors, content[::-1])


class NamesFilesByOptions(Plain):
    @staticmethod
    def promises(options):
        return Promises(variants=({"threads": 1}, {"threads": 2}))

    def path(self, key):
        return super().path(key).with_suffix(f".{self.spec.options.get('threads')}")


class WritesLate(Plain):
    last = None

    def fill(self, tensors, content):
        super().fill(tensors, content)
        self.last = tensors, content

    def close(self):
        if self.last:
            super().fill(*self.last)


class TakesTheLeastOfEachPool(Plain):
    def hybrid_hit(self, keys, pools):
        ends = range(sum(self.lookup(keys)) + 1)
        return min(max(end for end in ends if set(keys[:end][-trailing:]) <= set(has)) for trailing, has in pools)


class Dies(Plain):
    def refuse(self, key):
        os.kill(os.getpid(), signal.SIGSEGV)


class DiesInAFork(Dies):
    num_started = 0

    def __init__(self, spec):
        super().__init__(spec)
        DiesInAFork.num_started += 1

    @classmethod
    def wants_new_process(cls):
        return cls.num_started > 0


class StartsOnlyWhenEmpty(Plain):
    def __init__(self, spec):
        super().__init__(spec)
        if any(Path(spec.folder).iterdir()):
            raise OSError("the folder is in use")


class FailsToClose(Plain):
    def close(self):
        raise OSError("busy")


class InterruptsItsSecondCase(ClearsItsSource):
    has_started = False

    def __init__(self, spec):
        super().__init__(spec)
        if InterruptsItsSecondCase.has_started:
            Path("pid").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGTERM)
            signal.pause()
        InterruptsItsSecondCase.has_started = True


class HasNoMethods:
    def __init__(self, spec):
        pass


class OneCallAtATime(Plain):
    lock = threading.Lock()

    def load(self, shards):
        with self.lock:
            super().load(shards)


class CommitsOnTheLastShard(HostPoolStore):
    def __init__(self, spec):
        super().__init__(spec)
        posix = getattr(self.stage, "backend", self.stage)
        posix._completes = lambda block_id, draft, shards: spec.num_shards - 1 in shards
