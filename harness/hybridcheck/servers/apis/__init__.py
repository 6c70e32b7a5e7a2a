"""One module for each server's API."""

from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.servers.apis.base import Api
from hybridcheck.servers.apis.lightllm import LightLLM
from hybridcheck.servers.apis.llama import LlamaServer
from hybridcheck.servers.apis.sglang import SGLang
from hybridcheck.servers.apis.vllm import Vllm
from hybridcheck.servers.http import Http

APIS: dict[str, type[Api]] = {api.name: api for api in (LightLLM, SGLang, Vllm, LlamaServer)}


def named(name: str) -> type[Api]:
    if name not in APIS:
        raise UsageError(f"the API `{name}` is not known; {suggest(name, APIS)}")
    return APIS[name]


async def detect(http: Http) -> type[Api]:
    """By who the server says owns its model. LightLLM lets users change that, so its options are asked for too."""
    match await http.get_if_there("/v1/models"):
        case {"data": [{"owned_by": str(owner)}, *_]} if found := [api for api in APIS.values() if api.owner == owner]:
            return found[0]
    match await http.get_if_there("/get_server_info") or await http.get_if_there("/server_info"):
        case {"run_mode": _}:
            return LightLLM
        case {"model_path": _} | {"router_manager": _}:
            return SGLang
    raise UsageError(f"{http.url} does not say which server it is; name its API with --api {'|'.join(APIS)}")
