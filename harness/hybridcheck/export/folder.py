"""The files of an export."""

import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Capabilities
from hybridcheck.export.engines import ENGINES
from hybridcheck.export.script import requests_of, steps_of
from hybridcheck.export.sizes import POOL_KEYS, TOKEN_KEYS
from hybridcheck.export.study import Study
from hybridcheck.schedule.files import format_case
from hybridcheck.subjects.records import Record
from hybridcheck_reference.config import Config, Windowed
from hybridcheck_reference.families import MLA

LOOPBACK = "127.0.0.1"
PORTS = {"main": 30000, "router": 30000, "prefill": 30001, "decode": 30002}
NUM_ATTEMPTS = 20  # of a script whose requests overlap, since it cannot choose the step in which each arrives
SIZE_KEYS = (*TOKEN_KEYS, "num_gpu_blocks_override", "max_mamba_cache_size", "linear_att_page_block_num")
POOL_SIZE_KEYS = (*POOL_KEYS, "num_gpu_blocks_override", "window_tokens", "max_mamba_cache_size")


def needs_small_pools(study: Study, engine: str) -> bool:
    """If not, the server is left to size them."""
    has_filler = any(step[0] == "fill_cache" for step in steps_of(study.case, ENGINES[engine]))
    return has_filler or not study.needed_options.keys().isdisjoint(POOL_SIZE_KEYS)


def files_of(
    study: Study, engine: str, options: Mapping[str, Mapping[str, Any]], target: Capabilities, record: Record | None
) -> dict[str, str]:
    """`options` are each node's, by role."""
    case, own = study.case, ENGINES[engine]
    finding = next(each for each in study.result.findings if each.signature == study.signature)
    model, steps = _model(case.settings()), [*steps_of(case, own)]
    verbs = [step[0] for step in steps]
    has_overlap = any(verb == "send" and following != "wait_for_all" for verb, following in pairwise(verbs))
    return {
        "serve.sh": render(
            "serve.sh",
            model=model,
            environment={**own.environment, **own.pause_variables(case)},
            commands=[*_commands(engine, options)],
        ),
        "reproduce.py": render(
            "reproduce.py",
            engine=engine,
            requests=requests_of(study.result),
            steps=steps,
            attempts=NUM_ATTEMPTS if has_overlap else 1,
            urls=_urls(engine, study, "post" in verbs),
        ),
        "report.md": render(
            "report.md",
            title=_title(engine, finding, record),
            version=f"{engine} {target.release or '(a checkout; add its commit)'}",
            message="\n".join([finding.message, *finding.details]),
            record=record,
            model=model,
            conditions=[*conditions_of(study, engine)],
            description=target.description,
            untested=target.untested,
        ),
        "case.yaml": format_case(msgspec.structs.replace(case, models=("witness",), modes=(study.result.mode,))),
    }


def conditions_of(study: Study, engine: str) -> Iterator[str]:
    """What the failure needs, in sentences."""
    needed = {key: f"`{key}: {msgspec.json.encode(value).decode()}`" for key, value in study.needed_options.items()}
    sizes = [text for key, text in needed.items() if key in (*SIZE_KEYS, ENGINES[engine].page_key)]
    if sizes:
        yield f"It needs other sizes than {engine}'s defaults: {', '.join(sizes)}."
    else:
        yield f"It survives at {engine}'s default sizes."
    others = [text for text in needed.values() if text not in sizes]
    if any(submit.priority for submit in study.case.submits().values()):
        others.insert(0, "priority scheduling")
    if study.result.mode == "pd":
        others.insert(0, "prefill/decode disaggregation")
    yield f"Other options that it needs: {', '.join(others) or 'none'}."
    if study.unforceable:
        yield f"It needs what reproduce.py cannot force: {'; '.join(study.unforceable)}. So the script may well pass."
    if study.needs_exact_step:
        yield "It needs a timing that no client can force: the step in which a request arrives. The script tries often."
    if not study.is_visible:
        yield "No client can see it, since it changes no token and no reported hit. So reproduce.py will pass."
    if study.result.mode == "pd" and study.needed_options.keys() & {"pd_connector", "nixl_mode"}:
        yield "reproduce.py hands a request over as NIXL's proxy does in pull mode. This connector needs its own."


def render(name: str, /, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    templates = jinja2.Environment(loader=loader, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"python": ascii, "fenced": _fenced}
    return templates.get_template(f"{name}.j2").render(values)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _title(engine: str, finding: Finding, record: Record | None) -> str:
    if record:
        return f"{engine}: {record.summary.removesuffix('.')}"
    return f"{engine}: {finding.signature}"


def _model(config: Config) -> str:
    if config.family.is_compressed:
        return "DeepSeek-V4's architecture"
    layers = ["MLA layers" if config.family is MLA else "full-attention layers"]
    if config.recurrent:
        layers.append("linear-attention or Mamba layers")
    if isinstance(config, Windowed):
        layers.append(f"a sliding window of {config.sliding_window} tokens")
    return " and ".join(layers)


def _url(role: str) -> str:
    return f"http://{LOOPBACK}:{PORTS[role]}"


def _urls(engine: str, study: Study, has_posts: bool) -> dict[str, str]:
    urls = {"front": _url("main"), "prefill": "", "decode": ""}
    if study.result.mode == "normal":
        return urls
    if not ENGINES[engine].router:
        return urls | {"front": _url("decode"), "prefill": _url("prefill")}
    return urls | {"decode": _url("decode")} if has_posts else urls


def _commands(engine: str, options: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    own, first_gpu = ENGINES[engine], 0
    for role, given in options.items():
        flags = own.flags({"host": LOOPBACK, "port": PORTS[role], **given})
        prefix = ""
        if len(options) > 1:
            num_gpus = max(given.get(name, 1) for name in ("tensor_parallel_size", "tp_size", "tp"))
            gpus, first_gpu = range(first_gpu, first_gpu + num_gpus), first_gpu + num_gpus
            prefix = f"CUDA_VISIBLE_DEVICES={','.join(map(str, gpus))} "
            if not own.router:
                prefix += f"VLLM_NIXL_SIDE_CHANNEL_PORT={5600 + gpus.start} "
        yield " \\\n  ".join([prefix + own.command, *map(shlex.join, flags)])
    if len(options) > 1 and own.router:
        router = own.router.format(prefill=_url("prefill"), decode=_url("decode"))
        yield f"{router} \\\n  --host {LOOPBACK} --port {PORTS['router']}"
