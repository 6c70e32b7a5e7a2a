"""The child's side of `hybridcheck serve`."""

import sys

import msgspec

from hybridcheck.core.errors import UsageError
from hybridcheck.execution.order import Order
from hybridcheck.session.loading import importing, load_driver, part
from hybridcheck.targets.engines import find_engine
from hybridcheck.targets.spec import parse_target


def serve(order: Order) -> None:
    tree, folder = find_engine(parse_target(order.target))
    load_driver(folder, tree)
    with importing(tree, folder):
        run = part("server").prepare(order, tree)
    run()


if __name__ == "__main__":
    try:
        serve(msgspec.json.decode(sys.argv[1], type=Order))
    except UsageError as error:
        sys.exit("\n".join([str(error), *error.details]))
