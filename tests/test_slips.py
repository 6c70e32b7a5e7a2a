"""The one-line slips that are planted in changed code."""

import ast

from changed_trees import POOL
from hybridcheck.changes.slips import slips_in
from hybridcheck.changes.statements import Module


def test_each_slip_is_valid_and_differs():
    source = POOL + "        logger.info('é', 1 + 2)\n        a = ('é', b * 2 - 1)\n"
    module = Module(ast.parse(source))
    slips = [*slips_in("pool.py", source, module, {*module.statements()})]
    assert {slip.line for slip in slips} == {3, 6, 9, 12}
    for slip in slips:
        assert ast.dump(ast.parse(source.replace(slip.before, slip.after))) != ast.dump(module.tree)
