"""Test doubles of LightLLM, SGLang and vLLM: their routes and JSON over real HTTP, with the bundled engine behind them.

Each refuses or mishandles what its original does, so that an adapter that falls into a trap fails a test.
Run as a script, it serves one of them: doubles.py NAME PORT [HOST].
"""

import json
import os
import re
import signal
import sys
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace

import numpy as np

from hybridcheck_engine.pd.master import Master
from hybridcheck_engine.pd.workers import DecodeWorker, PrefillWorker
from hybridcheck_engine.stack import Options
from hybridcheck_engine.worker import Worker
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.events import Cells, Emitted, Finished, Request
from hybridcheck_reference.weights import VOCAB_SIZE

CONTEXT, PAGE, CAPACITY = 800, 32, 2048
CONFIG = {"linear_att_hash_page_size": PAGE, "linear_att_page_block_num": 4, "chunked_prefill_size": 256}
LINE_BREAKS = "\x85\u2028"  # to Unicode, and not to an event stream. A token may be either


class Refusal(Exception):
    """Its arguments are the status and the body."""


class Double:
    host_pages, is_pd = 32, False

    def __init__(self):
        options = Options(LinearFullConfig(**CONFIG, device_tokens=CAPACITY, host_pages=self.host_pages), "real")
        self.engine = Master(PrefillWorker(options), DecodeWorker(options)) if self.is_pd else Worker(options)
        self.lock, self.numbers, self.jobs = threading.Lock(), count(), {}
        self.paths = []  # of every call
        self.key = None
        self.mishap = lambda job: None  # may return "500", "400", "503", "cut" or "stall"
        self.num_busy_flushes = 0  # so many will be refused, as while a copy holds memory
        self.released = threading.Event()

    def start(self, prompt, num_tokens, namespace=""):
        if max(prompt) >= VOCAB_SIZE or len(prompt) + num_tokens > CONTEXT:
            raise Refusal(400, {"error": "bad prompt"})
        job = SimpleNamespace(
            id=str(next(self.numbers)), prompt=prompt, tokens=[], logprobs=[], hits=None, is_done=False
        )
        with self.lock:
            self.jobs[job.id] = job
            self.engine.submit(Request(job.id, np.array(prompt), num_tokens, namespace))
        return job

    def finish(self, job):
        while not job.is_done:
            with self.lock:
                self.engine.step()
                for event in self.engine.take_events():
                    self._see(event)
        return job

    def _see(self, event):
        job = self.jobs.get(getattr(event, "request", None))
        if isinstance(event, Cells) and "logits" in event.components and event.end >= len(job.prompt):
            logits = event.components["logits"].view(np.float32)[-1, 0].astype(float)
            job.logprobs[event.end - len(job.prompt) :] = [logits - np.logaddexp.reduce(logits)]
        elif isinstance(event, Emitted):
            job.tokens += event.tokens
        elif isinstance(event, Finished):
            job.hits = job.hits or event.hits
            job.is_done = event.worker != "prefill"

    def flush(self, *tiers):
        if self.num_busy_flushes:
            self.num_busy_flushes -= 1
            return False
        with self.lock:
            for tier in tiers:
                self.engine.evict(tier)
        return True

    def error(self, status, message):
        raise Refusal(status, {"error": message})


def top(logprobs, k):
    return [(int(token), float(logprobs[token])) for token in np.argsort(-logprobs)[:k]]


def total(hits):
    return hits.device + hits.host + hits.storage


def models(owner):
    return {"object": "list", "data": [{"id": "tiny", "owned_by": owner, "max_model_len": CONTEXT}]}


class LightLLM(Double):
    log = None

    def route(self, path, body, headers):
        match path:
            case "/v1/models":
                return models("somebody")
            case "/get_server_info":
                mode = "pd_master" if self.is_pd else "normal"
                options = {"max_total_token_num": CAPACITY, "enable_cpu_cache": self.host_pages > 0, "enable_rl": True}
                return {"run_mode": mode, **CONFIG, **options}
            case "/tokens":
                return {"ntokens": len(self.encode(body["text"], body["parameters"]))}
            case "/flush_cache" if not self.is_pd:
                self.flush("device")
                return {"success": True, "message": ""}
            case "/generate" | "/generate_stream":
                return self.generate(path, body["inputs"], body["parameters"], headers.get("X-Request-Id", ""))

    def encode(self, text, parameters):
        """A word is a token, except a long one."""
        words = [part for word in text.split() for part in ([word] if len(word) < 6 else [word[:3], word[3:]])]
        ids = [int(word[1:]) if word[1:].isdigit() else zlib.crc32(word.encode()) % VOCAB_SIZE for word in words]
        return [1] * parameters.get("add_special_tokens", True) + ids

    def generate(self, path, inputs, parameters, request_id):
        greedy = {
            "do_sample": False,
            "ignore_eos": True,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
        }
        assert greedy.items() <= parameters.items()
        if self.is_pd and (not isinstance(inputs, str) or parameters["disable_prompt_cache"]):
            raise Refusal(417, {"message": "not on a PD master"})
        prompt = self.encode(inputs, parameters) if isinstance(inputs, str) else inputs
        is_cold = parameters["disable_prompt_cache"] and not self.host_pages
        job = self.finish(self.start(prompt, parameters["max_new_tokens"], os.urandom(8).hex() if is_cold else ""))
        self.write_log(job, request_id)
        tokens = [
            {"id": token, "logprob": float(logprobs[token]), "text": f" w{token}", "special": False}
            for token, logprobs in zip(job.tokens, job.logprobs, strict=True)
        ]
        if path == "/generate_stream":
            return job, [{"token": token, "finished": token is tokens[-1]} for token in tokens]
        details = {"tokens": [token | {"prompt_cache_len": total(job.hits)} for token in tokens]}
        return job, {"prompt_tokens": len(prompt), "finish_reason": "length"} | (
            details if parameters["return_details"] else {}
        )

    def write_log(self, job, request_id):
        number, hits = 8 * int(job.id), job.hits
        tiers = (
            f"gpu_prompt_cache_len:{hits.device} cpu_prompt_cache_len:{hits.host} disk_prompt_cache_len:{hits.storage}"
        )
        lines = [f"X-Request-Id:{request_id} X-Session-Id: lightllm_req_id:{number} prompt_token_num:1 {tiers} "]
        if self.is_pd:
            lines = [
                f"received req X-Request-Id:{request_id} X-Session-Id: lightllm_req_id:{number} ",
                f"pd log gen sub req id {number + 1} for main req id {number}",
                f"X-Request-Id: X-Session-Id: lightllm_req_id:{number + 1} prompt_token_num:1 {tiers} ",
            ]
        if self.log:
            print(*lines, sep="\n", file=self.log, flush=True)


class LightLLMWithoutHost(LightLLM):
    host_pages = 0


class LightLLMMaster(LightLLM):
    is_pd = True


class SGLang(Double):
    is_incremental, page_size = False, PAGE

    def route(self, path, body, headers):
        match path:
            case "/v1/models":
                return models("sglang")
            case "/server_info" | "/get_server_info":
                sizes = {"page_size": self.page_size, "chunked_prefill_size": 256, "max_total_num_tokens": CAPACITY}
                return sizes | {"version": "0.0", "enable_hierarchical_cache": True, "api_key": self.key}
            case "/model_info" | "/get_model_info":
                return {"model_path": "tiny", "is_generation": True}
            case "/flush_cache" | "/flush_cache?timeout=30":
                if not self.flush("device", "host"):
                    raise Refusal(400, "Flush cache failed.")
                return "Cache flushed."
            case "/generate":
                return self.generate(body)

    def error(self, status, message):
        """The stream has begun, so the status is 200. The scheduler aborts, and the HTTP layer sends an error."""
        if status == 400:
            return [{"error": {"message": message, "type": "invalid_request_error", "code": status}}, "[DONE]"]
        reason = {"type": "abort", "status_code": status, "message": message}
        return [{"text": "", "meta_info": {"finish_reason": reason, "completion_tokens": 0}}, "[DONE]"]

    def generate(self, body):
        sampling = body["sampling_params"]
        assert (sampling["temperature"], sampling["ignore_eos"], body["return_logprob"], body["stream"]) == (0, 1, 1, 1)
        namespace = os.urandom(8).hex() if body["logprob_start_len"] >= 0 else body["extra_key"]
        job = self.finish(self.start(body["input_ids"], sampling["max_new_tokens"], namespace))
        tops = [[[value, token, None] for token, value in top(step, body["top_logprobs_num"])] for step in job.logprobs]
        events, ends = [], [*range(2, len(tops), 2), len(tops)]
        for start, end in zip([0, *ends], ends, strict=False):
            # An event shares the request's own lists, which may have grown by the time that it is sent.
            part = slice(start, end) if self.is_incremental else slice(end + 1)
            meta = {
                "finish_reason": {"type": "length", "length": end} if end == len(tops) else None,
                "prompt_tokens": len(job.prompt),
                "completion_tokens": end,
                "cached_tokens": total(job.hits),
                "cached_tokens_details": {"device": job.hits.device, "host": job.hits.host}
                if total(job.hits)
                else None,
                "output_token_logprobs": [step[0] for step in tops[part]],
                "output_top_logprobs": tops[part],
            }
            events.append({"text": "", "output_ids": job.tokens[part], "meta_info": meta})
        return job, [*events, "[DONE]"]


class IncrementalSGLang(SGLang):
    is_incremental = True


class SGLangWithPagesOfOne(SGLang):
    """As for Qwen3.5, whose hits still fall on checkpoints."""

    page_size = 1


class SglRouter(SGLang):
    """SGLang's own router gives a prefill worker's facts as its own."""

    def route(self, path, body, headers):
        match path:
            case "/v1/models":
                return {"object": "list", "data": [{"id": "tiny", "object": "model", "owned_by": "sglang"}]}
            case "/server_info":
                sizes = {"disaggregation_mode": "prefill", "max_req_input_len": CONTEXT - 6}
                return super().route(path, body, headers) | sizes
        return super().route(path, body, headers)


class Vllm(Double):
    gives_details = True

    def route(self, path, body, headers):
        match path:
            case "/v1/models":
                return models("vllm")
            case "/version" | "/is_sleeping":
                return {"version": "0.0", "is_sleeping": False}
            case "/metrics":
                return f'# HELP\nvllm:cache_config_info{{block_size="16",kv_cache_size_tokens="{CAPACITY}"}} 1.0\n'
            case "/reset_prefix_cache" | "/reset_prefix_cache?reset_external=true":
                tiers = ["device", "host"] if "?" in path else ["device"]
                return {"success": self.flush(*tiers)}
            case "/v1/completions":
                return self.generate(body)

    def generate(self, body):
        assert (body["model"], body["temperature"], body["ignore_eos"], body["stream"]) == ("tiny", 0, True, True)
        # One that is left out comes from the model's generation config.
        assert [body[f"{name}_penalty"] for name in ("repetition", "presence", "frequency")] == [1, 0, 0]
        is_salt = re.fullmatch(r"[^@/\\\0]{1,128}", body["cache_salt"])
        if body["logprobs"] > 20 or not body["return_tokens_as_token_ids"] or not is_salt:
            raise Refusal(400, {"error": {"message": "bad parameter"}})
        job = self.finish(self.start(body["prompt"], body["max_tokens"], body["cache_salt"]))
        events = []
        for token, step in zip(job.tokens, job.logprobs, strict=True):
            logprobs = {"top_logprobs": [{f"token_id:{other}": value for other, value in top(step, body["logprobs"])}]}
            ids = [token] if body["return_token_ids"] else None
            events.append(
                {"choices": [{"index": 0, "text": LINE_BREAKS, "token_ids": ids, "logprobs": logprobs}], "usage": None}
            )
        details = {"cached_tokens": total(job.hits)} if self.gives_details else None
        usage = {"choices": [], "usage": {"prompt_tokens": len(job.prompt), "prompt_tokens_details": details}}
        return job, [*events, *[usage] * body["stream_options"]["include_usage"], "[DONE]"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        double = self.server.double
        double.paths.append(self.path)
        length = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(length)) if length else None
        try:
            if double.key and self.headers.get("Authorization") != f"Bearer {double.key}":
                raise Refusal(401, {"error": f"wrong key: {self.headers.get('Authorization')}"})
            answer = "" if self.path == "/health" else double.route(self.path, body, self.headers)
            if answer is None:
                raise Refusal(404, {"detail": "Not Found"})
            job, answer = answer if isinstance(answer, tuple) else (None, answer)
            mishap = job and double.mishap(job)
            if mishap and mishap.isdigit():
                answer = double.error(int(mishap), f"planted, with {self.headers.get('Authorization')}")
        except Refusal as refusal:
            return self.send(*refusal.args)
        if mishap == "stall":
            return double.released.wait()
        return self.send(200, answer, mishap)

    do_POST = do_GET

    def send(self, status, answer, mishap=None):
        events = answer if isinstance(answer, list) else []
        parts = [f"data: {e if isinstance(e, str) else json.dumps(e, ensure_ascii=False)}\n\n" for e in events]
        content = ("".join(parts) or (answer if isinstance(answer, str) else json.dumps(answer))).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if mishap == "cut" else content)
        except ConnectionError:
            return

    def log_message(self, *arguments):
        pass


class HttpServer(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(double, port=0, host="127.0.0.1"):
    server = HttpServer((host, port), Handler)
    server.double, double.server, double.url = double, server, f"http://{host}:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield double
    finally:
        double.released.set()
        server.shutdown()
        server.server_close()


def as_a_script(job):
    """A hit on a prompt of 77 tokens ends this process, and one of 78 interrupts the harness that started it."""
    if job.hits.device and len(job.prompt) == 77:
        os._exit(7)
    if job.hits.device and len(job.prompt) == 78:
        os.kill(os.getppid(), signal.SIGTERM)
        return "stall"
    return None


if __name__ == "__main__":
    with serving(globals()[sys.argv[1]](), int(sys.argv[2]), *sys.argv[3:]) as served:
        served.mishap = as_a_script
        print("pid", os.getpid(), flush=True)
        served.released.wait()
