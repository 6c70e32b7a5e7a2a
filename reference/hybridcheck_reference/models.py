"""Each family's two reference models."""

from functools import lru_cache

from hybridcheck_reference.config import Compressed, Config, DeepseekV4Config, MlaConfig, ModelName
from hybridcheck_reference.deepseek_v4 import DeepseekV4
from hybridcheck_reference.mla import Mla
from hybridcheck_reference.model import Model
from hybridcheck_reference.qwen import Qwen
from hybridcheck_reference.witness import V4Witness, Witness


@lru_cache(maxsize=8)
def reference_model(config: Config, name: ModelName) -> Model:
    if name == "witness":
        return V4Witness(config) if isinstance(config, Compressed) else Witness(config)
    if isinstance(config, DeepseekV4Config):
        return DeepseekV4(config)
    return Mla() if isinstance(config, MlaConfig) else Qwen(config)
