"""Each family's two reference models."""

from functools import lru_cache

from hybridcheck_reference.config import Config, DeepseekV4Config, MlaConfig, ModelName
from hybridcheck_reference.deepseek_v4 import DeepseekV4
from hybridcheck_reference.mla import Mla
from hybridcheck_reference.model import Model
from hybridcheck_reference.qwen import Qwen
from hybridcheck_reference.witness import V4Witness, Witness


@lru_cache(maxsize=8)
def reference_model(config: Config, name: ModelName) -> Model:
    if isinstance(config, DeepseekV4Config):
        return V4Witness(config) if name == "witness" else DeepseekV4(config)
    if name == "witness":
        return Witness(config)
    return Mla() if isinstance(config, MlaConfig) else Qwen(config)
