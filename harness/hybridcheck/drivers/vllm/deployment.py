"""The session of one run: its nodes, and the clock by which their copies end."""

from collections import Counter
from importlib import import_module
from typing import Any

from hybridcheck.drivers.vllm.executor import Step
from hybridcheck.drivers.vllm.host import Piece
from hybridcheck.drivers.vllm.layout import Layout
from hybridcheck.drivers.vllm.node import Node
from hybridcheck.drivers.vllm.options import PACKAGE
from hybridcheck.drivers.vllm.plain_runner import PlainRunner
from hybridcheck.drivers.vllm.source import Source
from hybridcheck.execution.runner import IDLE_STEPS
from hybridcheck.execution.trace import Plan
from hybridcheck.session.event_queue import EventQueue
from hybridcheck_reference.events import Link, Moved, Request, Role, Tier

AGENT = "kv_transfer_state.py", "_KV_CONNECTOR_AGENT"


class Deployment(EventQueue):
    def __init__(self, source: Source, plan: Plan) -> None:
        super().__init__()
        self.source, self.plan, self.layout, self.now = source, plan, Layout(plan.config), 0
        self.numbers = {name: number for number, name in enumerate(plan.requests, 1)}
        # The CPU runner refuses drafts.
        self.has_runner = source.depth == "GPU runner" or (source.depth == "CPU runner" and not plan.config.mtp_step)
        self.runner_class = import_module(f"{PACKAGE}.runner").RealRunner if self.has_runner else PlainRunner
        self.nodes: list[Node] = []
        names = source.names
        self._agent = (vars(names.module(AGENT[0])), names.spelled(*AGENT)) if AGENT[0] in names.found else ({}, "")
        self._ordinals = Counter[tuple[str, Link]]()
        self._owners: dict[tuple[Role, int], Request] = {}  # of the offloading connector's jobs

    def start(self) -> None:
        self.nodes.append(Node(self, "main"))

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    def submit(self, request: Request) -> None:
        self.nodes[0].submit(request, request.max_new_tokens)

    def abort(self, request_id: str) -> None:
        for node in self.nodes:
            node.abort(str(self.numbers[request_id]))

    def pause(self, request_id: str) -> None:
        for node in self.nodes:
            node.pause(str(self.numbers[request_id]))

    def flush(self) -> None:
        for node in self.nodes:
            node.flush()

    def evict(self, tier: Tier) -> None:
        """With no request left, the copies that are under way are let end first."""
        for _ in range(IDLE_STEPS):
            if self.is_idle() or any(node.live for node in self.nodes):
                break
            self.step()
        for node in self.nodes:
            node.evict(tier)

    def damage_storage(self, bit: int) -> None:
        raise NotImplementedError

    def step(self) -> None:
        self.now += 1
        for node in self.nodes:
            node.step()

    def is_idle(self) -> bool:
        return all(node.is_idle() for node in self.nodes)

    def audit(self) -> None:
        for node in self.nodes:
            node.audit()

    def show_cache(self) -> None:
        self.events += [page for node in self.nodes for page in node.auditor.cached()]

    def draw(self, request: Request, link: Link) -> tuple[int, bool]:
        """The step at which its next copy ends, and whether that fails. A case has no delays of a load's own."""
        ordinal, delays = self._ordinals[request.id, link], request.delay.get("prefetch" if link == "load" else link)
        self._ordinals[request.id, link] += 1
        return self.now + (delays[ordinal % len(delays)] if delays else 0), request.fail.get(link) == ordinal

    def on_submit(self, node: Node, step: Step) -> None:
        for metadata in step.connectors:
            for job_id, job in (getattr(metadata, "load_jobs", {}) | getattr(metadata, "store_jobs", {})).items():
                self._owners[node.role, job_id] = node.known[job.req_id].request
                if node.host and job_id in metadata.store_jobs:
                    node.host.begin_store(job_id, job)

    def start_job(self, job_id: int, link: Link) -> tuple[int, bool]:
        return self.draw(self._owners[self._running.role, job_id], link)

    def end_job(self, job_id: int, link: Link, is_done: bool, stored: list[Piece]) -> None:
        node = self._running
        node.tell(Moved(node.role, self._owners[node.role, job_id].id, link, is_done, ordinal=job_id))
        if node.host and link == "offload":
            pages = [*node.host.end_store(job_id, stored, is_done)]
            if self.plan.with_pages:
                self.events += pages

    def enter(self, node: Node, connector: Any) -> None:
        """vLLM has one worker in a process, so what it reaches through globals is put in place for each step."""
        self._running = node
        self.swap_connector(connector)
        if self.plan.config.host_pages:
            import_module(f"{PACKAGE}.offload").Copier.timing = self
        if self.source.depth == "GPU runner":
            import_module(f"{PACKAGE}.drafter").Drafter.watcher = node.recorder

    def swap_connector(self, connector: Any) -> Any:
        variables, name = self._agent
        before, variables[name] = variables.get(name), connector
        return before
