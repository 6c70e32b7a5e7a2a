"""An engine is imported once for each tree. Jobs, restarts after a crash and mutants are forks of that process.

An adapter has no template. It may have started threads or CUDA, which a fork would not inherit.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec
from msgspec.structs import replace

from hybridcheck.core.child_process import ChildProcess
from hybridcheck.targets.child_options import VARIABLE, ChildOptions
from hybridcheck.targets.spec import TargetSpec

Key = tuple[str, str, bytes]
_shared: dict[Key, ChildProcess | None] = {}


def child_process(spec: TargetSpec, python: str, options: ChildOptions) -> ChildProcess:
    child = ChildProcess(python, "hybridcheck.targets.serve", str(spec), "msgspec, numpy, xxhash and torch")
    child.variables[VARIABLE] = child.leave_file("options.json", msgspec.json.encode(options))
    child.imports, child.working_folder = [*options.imports], options.folder
    return child


@contextmanager
def template_of(spec: TargetSpec, python: str, options: ChildOptions) -> Iterator[ChildProcess | None]:
    """The one that is being shared, or a new one. Its import goes on meanwhile."""
    if (key := _key(spec, python, options)) in _shared or not spec.kind.engine:
        yield _shared.get(key)
        return
    with closing(child_process(spec, python, replace(options, is_template=True))) as template:
        template.launch()
        yield template


@contextmanager
def sharing(spec: TargetSpec, python: str, options: ChildOptions) -> Iterator[None]:
    """Each such target that is opened meanwhile, here or in a job that is started from here, has one template."""
    if (key := _key(spec, python, options)) in _shared:
        yield
        return
    with template_of(spec, python, options) as _shared[key]:
        try:
            yield
        finally:
            del _shared[key]


def _key(spec: TargetSpec, python: str, options: ChildOptions) -> Key:
    """Without the options that a fork can take on, or else declines."""
    return str(spec), python, msgspec.json.encode(replace(options, mutation=None, always_traces=False), order="sorted")
