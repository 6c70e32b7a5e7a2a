import pytest

from hybridcheck.simulator.world import Process


class ScriptedNode:
    """Gives each transfer the steps and the failure that the test has set."""

    num_steps, failure = 3, None

    def on_transfer(self, transfer):
        transfer.num_steps, transfer.failure = self.num_steps, self.failure


@pytest.fixture
def node(world):
    process = Process({})
    process.owner = ScriptedNode()
    with process:
        yield process.owner


@pytest.fixture
def finish(world):
    def finish():
        while world.is_busy:
            world.tick()

    return finish
