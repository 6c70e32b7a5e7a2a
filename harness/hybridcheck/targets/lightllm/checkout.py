"""Importing a checkout, and every name in it that has changed between versions."""

import json
import os
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from hybridcheck.core.errors import UsageError
from hybridcheck.targets.lightllm import stand_ins
from hybridcheck.targets.toolkit.kernel_bounds import check_kernel_bounds
from hybridcheck.targets.toolkit.placeholders import Anything, install_placeholders
from hybridcheck_reference.weights import VOCAB_SIZE

BACKENDS = "server.router.model_infer.mode_backend"

# Before and after the refactor that renamed "linear att" to "hybrid".
RENAMED = {
    "_linear_match_radix_cache": "_hybrid_match_radix_cache",
    "linear_att_token_hash_list": "hybrid_token_hash_list",
    "linear_att_len_to_big_page_id": "hybrid_len_to_big_page_id",
    "tail_linear_att_small_page_buffer_id": "tail_small_page_buffer_id",
    "linear_att_big_page_buffers": "big_page_buffers",
    "linear_att_small_page_buffers": "small_page_buffers",
}
PAGE_KINDS = {"att_state": "linear_att_state"}

# In bfloat16, these give rows and states of just the witness's sizes.
MODEL_CONFIG = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 4,
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 2,
    "linear_conv_kernel_dim": 4,
}


def spelling(owner: object, name: str) -> str:
    return name if hasattr(owner, name) else RENAMED[name]


def get(owner: object, name: str) -> Any:
    return getattr(owner, spelling(owner, name))


class Checkout:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if not (self.path / "lightllm/server").is_dir():
            raise UsageError(f"{path} has no lightllm/server folder; name the top of a LightLLM checkout")
        if not any(self.path.glob("lightllm/server/router/dynamic_prompt/*_att_radix_cache.py")):
            raise UsageError(
                f"{path} has no linear_att_radix_cache.py or hybrid_att_radix_cache.py; use a commit from June 2026 on"
            )
        self.has_pd = self._folder(f"{BACKENDS}.pd").is_dir()
        self.model_dir = tempfile.mkdtemp()
        Path(self.model_dir, "config.json").write_text(json.dumps(MODEL_CONFIG))
        try:
            self._import()
        except ModuleNotFoundError as error:
            if (error.name or "").startswith("lightllm"):
                raise self.unsupported(error) from None
            fix = f"install it, or hybridcheck's `lightllm` extra, for {sys.executable}"
            raise UsageError(f"importing LightLLM needs the package `{error.name}`; {fix}") from None
        except Exception as error:
            raise self.unsupported(error) from None

    def module(self, name: str) -> Any:
        return import_module(f"lightllm.{name}")

    def unsupported(self, error: BaseException) -> UsageError:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if "lightllm" in f.filename), frames[-1])
        cause = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {' '.join(str(error).split())}"
        return UsageError(
            f"the checkout at {self.path} cannot be driven ({cause}); see docs/lightllm.md for what is needed"
        )

    def _folder(self, package: str) -> Path:
        return self.path.joinpath("lightllm", *package.split("."))

    def _import(self) -> None:
        # Before the patches, which transformers' own look at torch must not see.
        import_module("transformers.configuration_utils")
        stand_ins.patch_libraries()
        check_kernel_bounds()
        sys.path.insert(0, str(self.path))
        # Models pull in torchvision and GPU libraries, and audio pulls in librosa.
        install_placeholders("lightllm.models", "librosa")
        os.environ["LIGHTLLM_UNIQUE_SERVICE_NAME_ID"] = "hybridcheck"
        os.environ.setdefault("LIGHTLLM_LOG_LEVEL", "error")
        for name in ("GLOBAL_RANK", "GLOBAL_DP_RANK", "DP_RANK_IN_NODE", "CURRENT_RANK_IN_DP", "CURRENT_RANK_IN_NODE"):
            os.environ[f"LIGHTLLM_{name}"] = os.environ["LIGHTLLM_CURRENT_DEVICE_ID"] = "0"
        for name in ("GLOBAL_WORLD_SIZE", "DP_WORLD_SIZE", "NODE_WORLD_SIZE", "DP_SIZE"):
            os.environ[f"LIGHTLLM_{name}"] = "1"

        # What the launcher derives. Each worker sets the rest on the parsed object, which LightLLM memoizes.
        arguments = vars(self.module("server.api_cli").make_argument_parser().parse_args([]))
        arguments |= {"model_dir": self.model_dir, "data_type": "bfloat16", "eos_id": [0], "enable_multimodal": False}
        arguments |= {"penalty_counter_mode": "cpu_counter", "cpu_kv_cache_shm_id": 0, "pd_node_id": 0}
        os.environ["LIGHTLLM_START_ARGS"] = json.dumps(arguments)
        self.module("utils.device_utils")
        stand_ins.patch_lightllm(stand_ins.lightllm_modules())
        self.module("common.basemodel")  # first, or a circular import fails

        # The package's initializer would import every backend.
        backends = sys.modules[f"lightllm.{BACKENDS}"] = ModuleType(f"lightllm.{BACKENDS}")
        backends.__path__ = [str(self._folder(BACKENDS))]
        self.backends = {"main": self._backend("chunked_prefill.impl")}
        if self.has_pd:
            self.backends["prefill"] = self._backend("pd.prefill_node_impl.prefill_impl")
            self.backends["decode"] = self._backend("pd.decode_node_impl.decode_impl")
        self.infer_batch = self.module("server.router.model_infer.infer_batch")
        self.host_manager = self.module("server.multi_level_kv_cache.manager").MultiLevelKVCacheManager
        states = (
            "state_cache_manager" if self._folder("common.state_cache_manager").is_dir() else "linear_att_cache_manager"
        )
        self.linear_config = self.module(f"common.{states}").LinearAttCacheConfig
        self.args = self.module("utils.envs_utils").get_env_start_args()

        # LightLLM imports these inside functions, too late for the patches.
        for path in self._folder("common.basemodel.triton_kernel").glob("*.py"):
            if path.stem == "kv_move" or path.stem.endswith("_cpu_cache_copy"):
                self.module(f"common.basemodel.triton_kernel.{path.stem}")
        stand_ins.patch_lightllm(stand_ins.lightllm_modules())
        self.module("common.kv_cache_mem_manager").MemoryManager.write_to_shm = Anything

    def _backend(self, name: str) -> Any:
        module = self.module(f"{BACKENDS}.{name}")
        classes = (value for value in vars(module).values() if isinstance(value, type))
        return next(value for value in classes if value.__module__ == module.__name__ and hasattr(value, "infer_loop"))
