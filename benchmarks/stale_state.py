"""How often a recurrent state that is one token stale, 256 tokens before the prompt's end, is caught on llama-server.

    python benchmarks/stale_state.py "llama-server -m MODEL --host 127.0.0.1 --port {port} --slot-save-path {dir}"

The model is that of tests/llama/tiny_gguf.py. The fault is planted in a slot file between its save and its restore.
"""

import sys
from contextlib import closing
from pathlib import Path

import msgspec

from hybridcheck.schedule.case import Case
from hybridcheck.servers.apis.llama import LlamaServer
from hybridcheck.servers.deployment import load_deployment
from hybridcheck.servers.launch import Launch
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.server import Server
from hybridcheck.servers.subjects import SingleServer

CACHED_TOKENS, SUFFIX_TOKENS = 200, 256
STATE_BYTES = 2 * (12 + 4 * 32 * 32 * 4)  # a slot file ends with each recurrent layer's header and matrices


def count_catches(command, num_runs, is_stale):
    """Returns how many runs had a finding, and in how many of them a token differed."""
    with closing(Server(Launch(load_deployment(command), print), ServerOptions(), lambda message: None)) as server:

        class Tampering(LlamaServer):
            async def move_slot(self, action, slot, number):
                if action == "restore" and is_stale:
                    stale, right = (Path(server.launch.scratch, f"hybridcheck-{each}.bin") for each in (0, 1))
                    right.write_bytes(right.read_bytes()[:-STATE_BYTES] + stale.read_bytes()[-STATE_BYTES:])
                await super().move_slot(action, slot, number)

        server.api_type = Tampering
        checker = SingleServer(server)
        results = [next(checker.check(_case(f"run {run}"), "real", ())) for run in range(num_runs)]
    assert all(result.answers[-1].hits.device == CACHED_TOKENS for result in results)
    kinds = [{finding.kind for finding in result.findings} for result in results]
    return sum(map(bool, kinds)), sum("token" in each for each in kinds)


def _case(stream):
    def submit(length, count):
        return {"submit": {"id": str(length), "prompt": [[stream, length]], "max_new_tokens": count}}

    steps = [submit(CACHED_TOKENS - 1, 1), {"save_slot": "stale"}, submit(CACHED_TOKENS, 1), {"save_slot": "right"}]
    steps += [{"restore_slot": "right"}, submit(CACHED_TOKENS + SUFFIX_TOKENS, 16)]
    return msgspec.convert({"format": 1, "family": "server", "steps": steps}, Case)


if __name__ == "__main__":
    for is_stale in (True, False):
        caught, by_tokens = count_catches(sys.argv[1], 30, is_stale)
        print(
            f"{'stale' if is_stale else 'healthy'}: a finding in {caught} of 30 runs, a different token in {by_tokens}"
        )
