"""`--target vllm[:PATH]`, at any depth."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module

from hybridcheck.drivers.vllm.deployment import Deployment
from hybridcheck.drivers.vllm.options import PACKAGE, has_option, known
from hybridcheck.drivers.vllm.pd import Pair
from hybridcheck.drivers.vllm.source import Source, their
from hybridcheck.drivers.vllm.stand_ins import OPERATORS
from hybridcheck.execution.blame import Blame
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import Feature
from hybridcheck.session.driving import driving
from hybridcheck.targets.spec import VLLM_FAMILIES as FAMILIES

ALWAYS: frozenset[Feature] = frozenset((
    "mtp", "pause", "namespace", "delay", "overlap", "lora", "media", "stop", "flush", "priority", "state-shapes",
))  # fmt: skip
WITH_RUNNERS: frozenset[Feature] = frozenset(
    ("host", "tiny-host-pages", "failed-copy", "failed-load", "inner-checkpoints", "vllm-options")
)
DEPTHS = {
    "scheduler": "the engine core and scheduler of {}, with a stand-in for its runner",
    "CPU runner": "the engine core and CPU runner of {}; with drafts, scheduler depth",
    "GPU runner": "the engine core and GPU runner of {}, with its Triton kernels interpreted on CPU",
}
UNTESTED = "vLLM's attention and GDN kernels, CUDA graphs, NIXL's workers, TP, PP, DP, and real draft models"
NO_STATS = "this release does not report them by tier"
RECOUNTED = "vLLM then reports the request's last start, and not its first"
IN_FLIGHT = (
    "vLLM frees the blocks of a step in flight on purpose. Such a step runs late here, and its cells are checked"
)


class Vllm(Target):
    def __init__(self, source: Source) -> None:
        self.source, names = source, source.names
        if source.depth != "scheduler":
            import_module(f"{PACKAGE}.runner")
        if source.depth == "GPU runner":
            import_module(f"{PACKAGE}.drafter")
        has: dict[Feature, object] = {
            "partial-hits": has_option("prefix_match_unit"),
            "retention": has_option("prefix_cache_retention_interval"),
            "connector-drafts": source.depth == "GPU runner",
            "kv-events": names.has("runners") and names.has("events"),
            "lost-page": known(their.KVConnectorOutput, failed_recving=None),
        }
        features = ALWAYS.union(WITH_RUNNERS if names.has("runners") else (), (each for each in has if has[each]))
        has_pd = source.names.sources.mentions("def get_sw_clipped_blocks") or names.has("pairing")  # for hybrids
        not_shown = {"steps_in_flight": IN_FLIGHT, "reported_hits_after_failed_loads": RECOUNTED}
        if not names.has("stats"):
            not_shown["reported_hits"] = NO_STATS
        self.capabilities = Capabilities(
            DEPTHS[source.depth].format(source.title),
            FAMILIES,
            ("witness",),
            ("normal", "pd") if has_pd else ("normal",),
            features,
            follows_policy=False,
            untested=UNTESTED + ", nor its GPU runner" * (source.depth != "GPU runner"),
            policies=dict.fromkeys(FAMILIES, "vllm"),
            sources=(source.package,),
            not_shown=not_shown,
            lists_cache=True,
            page_layout="vllm",
            replaced=tuple(names.places({*OPERATORS})),
            renamed=names.renamed,
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        kind = Deployment if plan.mode == "normal" else Pair
        with driving(self.source.title, "vllm", plan), closing(kind(self.source, plan)) as deployment:
            with Blame(0, self.capabilities.sources):
                deployment.start()
            yield deployment
