"""Counts the tree nodes that a request's inserts visit on a decode worker, from its anchor and from the root."""

import numpy as np

from hybridcheck_engine.pd.master import Master
from hybridcheck_engine.pd.workers import DecodeWorker, PrefillWorker
from hybridcheck_engine.stack import Options
from hybridcheck_reference.config import DeepseekV4Config
from hybridcheck_reference.events import Request

PAGE_TOKENS, SUFFIX_PAGES = 256, 4


def visits(prefix_pages, walk):
    """Those of the match at admission, which finds the anchor, and those of everything after it."""
    config = DeepseekV4Config(device_tokens=(prefix_pages + 4 * SUFFIX_PAGES) * PAGE_TOKENS, anchored_walk=walk)
    master = Master(PrefillWorker(Options(config, "witness")), DecodeWorker(Options(config, "witness")))
    tree = master.decode.cache.tree
    for last_token in (1, 2):
        prompt = np.repeat([0, last_token], [prefix_pages * PAGE_TOKENS, SUFFIX_PAGES * PAGE_TOKENS])
        before = tree.num_visits
        master.submit(Request(str(last_token), prompt, 8))
        master.step()
        matched = tree.num_visits
        while not master.is_idle():
            master.step()
    return matched - before, tree.num_visits - matched


if __name__ == "__main__":
    print("prefix pages  first match  later, anchored  later, from the root")
    for pages in (4, 16, 64, 256, 1024):
        (match, anchored), (_, from_root) = visits(pages, "decode"), visits(pages, "never")
        print(f"{pages:12}  {match:11}  {anchored:15}  {from_root:20}")
