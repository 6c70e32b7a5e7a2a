"""vLLM's MooncakeStoreConnector, over the simulator's Mooncake store."""

import json
import os

from hybridcheck.session import Connector
from hybridcheck.simulator import mooncake_store

from ..layout import WORD_BYTES, Layout


def before_start(connector: Connector) -> None:
    mooncake_store.install()
    layout, folder = Layout(connector.config), connector.folder / connector.role
    folder.mkdir(exist_ok=True)
    # Each rank adds a segment to the pool.
    config = {"global_segment_size": layout.host_chunks * layout.page_words * WORD_BYTES, "protocol": "tcp"}
    (folder / "mooncake.json").write_text(json.dumps(config))
    os.environ.update(MOONCAKE_CONFIG_PATH=str(folder / "mooncake.json"), VLLM_RPC_BASE_PATH=str(folder))
    connector.options.setdefault("save_decode_cache", not connector.config.offload_prompt_only)
    connector.is_emptied_by_reset = connector.role == "main"  # or the other node may be storing meanwhile
