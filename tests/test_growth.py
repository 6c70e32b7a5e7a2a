"""What a long run keeps of its audits, which name every slot at every step."""

import pickle
from contextlib import closing

from hybridcheck.targets import open_target
from support import make_full_case, play, submit


def test_a_step_from_a_child_process_costs_far_less_than_its_pool(outside_code):
    num_slots = 1 << 16
    with closing(open_target("outside_caches:altered")) as target:
        runs = [
            play(make_full_case(submit("a", 100, max_new_tokens=count), device_tokens=num_slots), target=target)
            for count in (10, 30)
        ]
    short, long = (len(pickle.dumps(run.events)) for run in runs)
    assert 0 < (long - short) / 20 < num_slots / 16
