"""Watching an engine's calls. A hook names the parameters that it wants, so it outlives most changes of a signature.

A hook on a class or a module hears only of its own node's calls, and is taken off as the run ends. Its `instance` is
the method's `self`. A frame called `passed_on` is nobody's when an exception is blamed.
"""

import inspect
import sys
from collections.abc import Callable, Generator
from functools import wraps
from types import ModuleType
from typing import Any

from hybridcheck.session.renames import spelling
from hybridcheck.simulator.world import world

Wrapper = Generator[None, Any, Any]
Picker = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]

replaced: list[tuple[str, str]] = []  # the file and the name of each function that a stand-in has taken the place of


class HookErrors(list[Exception]):
    """An engine may catch what a hook raises, and say nothing."""


def before(owner: Any, name: str, hook: Callable[..., object]) -> None:
    def wrapper(**arguments: Any) -> Wrapper:
        hook(**arguments)
        return (yield)

    _install(owner, name, wrapper, hook)


def after(owner: Any, name: str, hook: Callable[..., object]) -> None:
    """The hook may also ask for the `result`."""
    wants_result = "result" in inspect.signature(hook).parameters

    def wrapper(**arguments: Any) -> Wrapper:
        result = yield
        if wants_result:
            arguments["result"] = result
        hook(**arguments)
        return result

    _install(owner, name, wrapper, hook)


def wrap(owner: Any, name: str, hook: Callable[..., Wrapper]) -> None:
    """As in pytest, `result = yield` makes the call, and raises what that does. An earlier return skips the call."""
    _install(owner, name, hook, hook)


def module_of(definition: Any) -> Any:
    return sys.modules[definition.__module__]


def replace_everywhere(original: Any, stand_in: object, is_wrapped: bool = False) -> None:
    """For good: a method in its class, and anything else in every module of its package that has imported it."""
    package, (*owners, own) = original.__module__.partition(".")[0], getattr(original, "__qualname__", "").split(".")
    if owners and owners[-1] != "<locals>":
        setattr(getattr(module_of(original), owners[-1]), own, stand_in)
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] == package:
            vars(module).update({key: stand_in for key, value in vars(module).items() if value is original})
    if own and not is_wrapped:
        replaced.append((str(module_of(original).__file__), own))


def _install(owner: Any, name: str, wrapper: Callable[..., Wrapper], hook: Callable[..., object]) -> None:
    method = getattr(owner, name := spelling(owner, name))
    pick, is_shared = _picker(method, hook), isinstance(owner, type | ModuleType)
    node = world.process.owner if is_shared else None

    @wraps(method)
    def passed_on(*arguments: Any, **keywords: Any) -> Any:
        if node and world.process.owner is not node:
            return method(*arguments, **keywords)
        steps = wrapper(**pick(arguments, keywords))
        is_over, result = _advance(steps, None)
        if is_over:
            return result
        try:
            result = method(*arguments, **keywords)
        except Exception as error:
            is_handled, result = _throw(steps, error)
            if is_handled:
                return result
            raise
        else:
            return _advance(steps, result)[1]
        finally:
            steps.close()

    own = inspect.getattr_static(owner, name, None)
    setattr(owner, name, staticmethod(passed_on) if is_shared and isinstance(own, staticmethod) else passed_on)
    if node:
        world.at_end.callback(setattr, owner, name, own)


def _advance(steps: Wrapper, value: object) -> tuple[bool, Any]:
    try:
        steps.send(value)
    except StopIteration as stop:
        return True, stop.value
    except Exception as error:
        world.shared(HookErrors).append(error)
        raise
    return False, None


def _throw(steps: Wrapper, error: Exception) -> tuple[bool, Any]:
    """An error that the hook lets through is left without the hook's frame, so that it is still the engine's."""
    trace = error.__traceback__
    try:
        steps.throw(error)
    except StopIteration as stop:
        return True, stop.value
    except Exception as raised:
        # Python turns a StopIteration that leaves a generator into a RuntimeError.
        if raised is not error and not (isinstance(error, StopIteration) and raised.__cause__ is error):
            world.shared(HookErrors).append(raised)
            raise
    error.__traceback__ = trace
    return False, None


def _picker(method: Callable[..., Any], hook: Callable[..., object]) -> Picker:
    own = inspect.signature(hook).parameters.values()
    wanted = [each.name for each in own if each.name != "result" and each.default is each.empty]
    parameters = inspect.signature(method).parameters if wanted else {}
    places = []
    for name in wanted:
        if (upstream := "self" if name == "instance" else spelling(parameters, name)) not in parameters:
            raise TypeError(f"{method.__qualname__} has no parameter `{name}`")
        parameter = parameters[upstream]
        index = sys.maxsize if parameter.kind is parameter.KEYWORD_ONLY else [*parameters].index(upstream)
        places.append((name, index, upstream, parameter.default))

    def pick(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        picked = {}
        for name, index, upstream, default in places:
            picked[name] = arguments[index] if index < len(arguments) else keywords.get(upstream, default)
        return picked

    def passed_on(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        picked = pick(arguments, keywords)
        if any(value is inspect.Parameter.empty for value in picked.values()):
            method(*arguments, **keywords)  # which raises, since its caller has left an argument out
        return picked

    return passed_on
