"""`--target sglang:scheduler[:PATH]`."""

import atexit
import concurrent.futures
import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from gc import collect as collect_garbage
from typing import Any

from hybridcheck.drivers.sglang import drafts, network, stand_ins
from hybridcheck.drivers.sglang.deployment import Deployment
from hybridcheck.drivers.sglang.options import REAL_GEOMETRY, is_recent
from hybridcheck.drivers.sglang.pd import Pair
from hybridcheck.drivers.sglang.source import Source, their
from hybridcheck.execution.blame import Blame
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import Feature
from hybridcheck.session.driving import driving, importing
from hybridcheck.session.hooks import after, around, replace_everywhere
from hybridcheck.simulator import concurrency
from hybridcheck.simulator.cpu_torch import patch
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.simulator.threads import world
from hybridcheck.targets.spec import SGLANG_FAMILIES as FAMILIES

FEATURES: frozenset[Feature] = frozenset((
    "host", "storage", "pause", "namespace", "delay", "lost-page", "failed-disk", "failed-load", "overlap", "lora",
    "stop", "flush", "priority", "sessions", "sglang-options",
))  # fmt: skip
REPLACED = {"_pull_raw_reqs", "_run_server", "_cuda_host_register", "_cuda_host_unregister"}
OLD_ORDER = "_get_decode_retraction_order"  # before 1.0
UNTESTED = "SGLang's attention kernels and CUDA graphs, V4's compressor plans, TP, and EAGLE or MTP draft models"
NOT_SHOWN = {
    "steps_in_flight": "SGLang leaves that to the order of its streams, and here a forward pass ends as it is launched",
    "reported_tiers": "SGLang counts all that it fetched as storage's, so only the total of a reported hit is checked",
    "reported_hits_after_retraction": "on a decode node they are not checked once a request is retracted or aborted",
}


class SGLang(Target):
    def __init__(self, folder: str) -> None:
        self.source = source = Source(folder)
        with importing(source.title, source.package):
            _import(source)
        has_drafts = is_recent()  # before, NGRAM needs other kernels, and fails in PD
        self.capabilities = Capabilities(
            f"the scheduler of {source.title}, on CPU",
            FAMILIES[not source.names.has("snapshots") :],  # before 0.5.22, the Mamba cache insists on a GPU
            ("witness",),
            ("normal", "pd"),
            FEATURES | {"kv-events"} if is_recent() and source.names.has("events") else FEATURES,
            follows_policy=False,
            untested=UNTESTED,
            family_features={
                family: frozenset({"mtp"}) for family in FAMILIES if has_drafts and family not in REAL_GEOMETRY
            },
            policies=dict.fromkeys(FAMILIES, "sglang"),
            sources=(source.package,),
            not_shown=NOT_SHOWN,
            lists_cache=source.lists_cache,
            page_layout="sglang",
            replaced=(*source.names.places(REPLACED), *source.definitions(drafts.KERNELS)),
            renamed=source.names.renamed,
            fixed=REAL_GEOMETRY,
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        kind = Deployment if plan.mode == "normal" else Pair
        try:
            with driving(self.source.title, "sglang", plan), closing(kind(self.source, plan)) as deployment:
                with Blame(0, self.capabilities.sources):
                    deployment.start()
                yield deployment
        finally:
            world.end()
            collect_garbage()  # a node's pools are large, and its objects all refer to each other


def _callback(name: str) -> Any:
    """For a hook on a class or a module, which the nodes share."""
    return lambda *arguments: world.task.process.callbacks[name](*arguments)


def _sleep(seconds: float) -> None:
    """Only watchdogs sleep for long. A scheduler that sleeps is waiting for a copy, so time goes on."""
    if seconds >= 1:
        concurrency.Event().wait(seconds)
    elif seconds:
        _callback("tick")()
    else:
        world.give_way()


def _import(source: Source) -> None:
    stand_ins.before_import()
    world.main.process.environ = dict(os.environ)
    concurrency.install_threads()
    patch(threading, Condition=concurrency.Condition)
    patch(concurrent.futures, ThreadPoolExecutor=concurrency.InlineExecutor)
    patch(time, sleep=_sleep)
    network.install()
    source.load()
    stand_ins.build_extensions(source)
    stand_ins.after_import(source, _callback("carry"))
    drafts.install()

    def order(real: Any, reqs: list[Any], *more: object) -> Any:
        return _callback("victims")(real(reqs, *more), reqs)

    if real := vars(their).get("decode_retraction_order"):
        replace_everywhere("sglang", their, {"decode_retraction_order": partial(order, real)})
    elif real := getattr(their.ScheduleBatch, OLD_ORDER, None):
        setattr(their.ScheduleBatch, OLD_ORDER, staticmethod(partial(order, real)))
    patch(their.CommonKVBootstrapServer, _run_server=Anything)
    around(their.SchedulerRequestReceiver, "_pull_raw_reqs", lambda *_, **__: _callback("pull")())
    after(their.Req, "reset_for_retract", _callback("retracted"))
    after(their.FastQueue, "get", _callback("dequeued"))
    # A node collects several times as it starts, and would be kept alive by its exit hooks.
    gc.freeze()
    patch(gc, collect=lambda *_: 0, freeze=Anything)
    patch(atexit, register=lambda function, *_, **__: function)
