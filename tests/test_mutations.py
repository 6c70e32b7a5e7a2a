"""The one-line mutants that are planted in changed code."""

import ast

from changed_trees import POOL
from hybridcheck.changes.mutations import mutations_in
from hybridcheck.changes.statements import Module


def test_each_mutant_is_valid_and_differs():
    source = POOL + "        logger.info('é', 1 + 2)\n        a = ('é', b * 2 - 1)\n"
    module = Module(ast.parse(source))
    mutations = [*mutations_in("pool.py", source, module, {*module.statements()})]
    assert {mutation.line for mutation in mutations} == {3, 6, 9, 12}
    for mutation in mutations:
        assert ast.dump(ast.parse(source.replace(mutation.before, mutation.after))) != ast.dump(module.tree)
