"""What is done once for all engines, and all that a driver imports beside the simulator. See docs/drivers.md."""

from hybridcheck.core.errors import TargetFault, Undrivable, UsageError
from hybridcheck.execution.blame import Blame, LibraryError, Stopped
from hybridcheck.execution.damage import Damage
from hybridcheck.execution.declarations import declarations
from hybridcheck.execution.order import Order
from hybridcheck.execution.target import Capabilities
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import Feature
from hybridcheck.session.connector import Connector, prepare_connector, scratch_folder, with_folder
from hybridcheck.session.deployment import Deployment
from hybridcheck.session.driver import Driver
from hybridcheck.session.hooks import Wrapper, after, before, module_of, replace_everywhere, wrap
from hybridcheck.session.kv_events import Subscriber
from hybridcheck.session.misfits import cause_of
from hybridcheck.session.node import Node, Probe, current_node, current_rank
from hybridcheck.session.renames import spelling
from hybridcheck.session.requests import Tracked
from hybridcheck.session.tree import Tree
from hybridcheck.session.variations import variations_of
from hybridcheck.session.witness import Components, Row, State, Witness, Words, model_folder, one_hot_logits, stride_of
from hybridcheck_reference import events

__all__ = [
    "Blame",
    "Capabilities",
    "Components",
    "Connector",
    "Damage",
    "Deployment",
    "Driver",
    "Feature",
    "LibraryError",
    "Node",
    "Order",
    "Plan",
    "Probe",
    "Row",
    "State",
    "Stopped",
    "Subscriber",
    "TargetFault",
    "Tracked",
    "Tree",
    "Undrivable",
    "UsageError",
    "Witness",
    "Words",
    "Wrapper",
    "after",
    "before",
    "cause_of",
    "current_node",
    "current_rank",
    "declarations",
    "events",
    "model_folder",
    "module_of",
    "one_hot_logits",
    "prepare_connector",
    "replace_everywhere",
    "scratch_folder",
    "spelling",
    "stride_of",
    "variations_of",
    "with_folder",
    "wrap",
]  # fmt: skip
