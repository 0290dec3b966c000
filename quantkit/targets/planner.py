"""Apply a target to a graph."""

from quantkit.graph.network import Network
from quantkit.targets.floats import Exempt, mark_floats
from quantkit.targets.fusion import fuse
from quantkit.targets.plan import Plan
from quantkit.targets.sharing import share
from quantkit.targets.target import Target


def make_plan(network: Network, target: Target, exempt: Exempt) -> Plan:
    steps = mark_floats(network, fuse(network, target), target, exempt)
    return Plan(steps, share(network, steps, target))
