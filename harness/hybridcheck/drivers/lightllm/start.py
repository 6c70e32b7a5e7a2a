"""Starting a plan's servers, with as many KV slots free as the case says, whatever LightLLM reserves for itself."""

from hybridcheck.core.errors import Undrivable
from hybridcheck.drivers.lightllm.checkout import Checkout
from hybridcheck.drivers.lightllm.pd import Pair
from hybridcheck.drivers.lightllm.worker import Worker
from hybridcheck.execution.blame import Blame, Stopped
from hybridcheck.execution.trace import Plan
from hybridcheck.simulator.threads import world
from hybridcheck_reference.events import Role

AMPLE_SLOTS = 1 << 16


def start(checkout: Checkout, plan: Plan) -> Worker | Pair:
    try:
        session = _start(checkout, plan, dict.fromkeys(plan.roles, 0))
    except Stopped as error:
        # It may only have asked for more than a tiny pool has. If not, it fails in the same way again.
        session = _start_again(checkout, plan, dict.fromkeys(plan.roles, AMPLE_SLOTS))
        if not any(_reserved(session).values()):
            raise Undrivable("it starts only with a larger KV pool than the case has") from error
    reserved = _reserved(session)
    return _start_again(checkout, plan, reserved) if any(reserved.values()) else session


def _start(checkout: Checkout, plan: Plan, extra_slots: dict[Role, int]) -> Worker | Pair:
    with Blame(0, checkout.sources):
        if plan.mode == "pd":
            return Pair(checkout, plan, extra_slots)
        return Worker(checkout, plan, "main", extra_slots["main"], {})


def _start_again(checkout: Checkout, plan: Plan, extra_slots: dict[Role, int]) -> Worker | Pair:
    world.end()
    return _start(checkout, plan, extra_slots)


def _reserved(session: Worker | Pair) -> dict[Role, int]:
    workers = (session.prefill, session.decode) if isinstance(session, Pair) else (session,)
    allocators = {worker.role: worker.node.ranks[0].allocator for worker in workers}
    return {role: max(0, int(each.size - each.can_use_mem_size)) for role, each in allocators.items()}
