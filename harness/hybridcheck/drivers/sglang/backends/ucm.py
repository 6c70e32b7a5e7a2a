"""UCM's own HiCache backend and native stores, in the run's scratch folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from select import select
from typing import Any
from unittest import mock

from hybridcheck.session import Connector, LibraryError, TargetFault, events
from hybridcheck.simulator import ucm_stores
from hybridcheck.simulator.ucm_stores import CACHE_POSIX

from ..files import POOL_NAMES, all_files

POLL_SECONDS, MAX_POLLS = 0.001, 30_000
_FAILED = object()


class StoreError(LibraryError, RuntimeError):
    pass


def before_start(connector: Connector) -> None:
    from ucm.store.factory_v1 import UcmConnectorFactoryV1 as Factory

    connector.options.setdefault("interface_v1", 1)
    own = connector.options.setdefault("kv_connector_extra_config", {})
    own.setdefault("ucm_connector_name", "UcmPipelineStore")
    # Its health check would open for a time after a failed copy, and time here is counted in steps.
    config = {**ucm_stores.DEFAULTS, "store_health": {"enabled": False}, **own.get("ucm_connector_config", {})}
    own["ucm_connector_config"] = config | {"storage_backends": str(connector.folder)}
    connector.retains = "as the engine's own tier"
    connector.files_of = partial(_files_of, connector.folder)
    if connector.role != "decode":  # which finds it in place
        create = partial(_create_store, Factory.create_connector, config["store_pipeline"], connector)
        connector.at_end.enter_context(mock.patch.object(Factory, "create_connector", create))


def _create_store(
    create: Callable[..., Any], pipeline: str, connector: Connector, name: str, config: dict[str, Any], *others: Any
) -> Any:
    """The released connector asks for `Posix` whatever its options say, so the pipeline is chosen here."""
    if CACHE_POSIX not in (pipeline, config["store_pipeline"]):
        store = create(name, config, *others)
    else:
        sizes = config.get("tensor_size_list") or [config["tensor_size"]] * (
            config["shard_size"] // config["tensor_size"]
        )
        store = create(name, ucm_stores.with_cache_stage(config, sizes), *others)
        store.dump_data = partial(_dump_through, store.dump_data, Path(config["storage_backends"][0]))
        store.wait = partial(_wait, store.wait)
    connector.at_end.callback(vars(store).clear)  # which ends its threads
    return store


def _dump_through(dump: Callable[..., Any], folder: Path, ids: list[bytes], *others: Any) -> Any:
    """The Cache stage writes its files in a thread of its own. A run waits for that, so that it can be replayed."""
    if not folder.is_dir():  # the schedule fails this copy, and nothing would tell when the write had failed
        return _FAILED
    task = dump(ids, *others)
    for _ in range(MAX_POLLS):
        if all(ucm_stores.has_file(folder, each) for each in ids):
            return task
        select([], [], [], POLL_SECONDS)  # `time.sleep` is simulated
    raise TargetFault("lost-write", "a dump through the Cache stage never reached its files")


def _wait(wait: Callable[[Any], None], task: object) -> None:
    if task is _FAILED:
        raise StoreError("store", "the schedule makes this dump fail")
    wait(task)


def _files_of(folder: Path, component: events.StoredComponent) -> list[Path]:
    """Each pool has a folder that is named after it and its sizes."""
    pools = folder.glob(f"sglang_v2/{POOL_NAMES[component]}_[0-9]*")
    return [path for pool in pools for path in all_files(pool)]
