"""Stands where LightLLM's server would, with its flags and routes. Its model runs in a second process."""

import argparse
import json
import multiprocessing
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.qwen import Qwen


def serve_model(folder, pipe):
    from transformers import AutoTokenizer

    model, tokenizer = Qwen(LinearFullConfig()), AutoTokenizer.from_pretrained(folder)
    pipe.send("ready")
    while request := pipe.recv():
        tokens, answer = tokenizer.encode(request["inputs"], add_special_tokens=False), []
        num_given = len(tokens)
        for _ in range(request["parameters"]["max_new_tokens"]):
            logits = model.logits(model.run(np.array(tokens)).final)[-1, 0]
            tokens.append(int(logits.argmax()))
            logprob = float(logits.max() - np.logaddexp.reduce(logits))
            answer.append({"id": tokens[-1], "text": "", "logprob": logprob, "prompt_cache_len": 0})
        pipe.send({"tokens": answer, "prompt_tokens": num_given})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"dynamic_max_load": 0})

    def do_POST(self):
        self.server.pipe.send(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(self.server.pipe.recv())

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def leave_things_behind():
    """Notes them beside this file."""
    memory = SharedMemory(create=True, size=64)
    multiprocessing.resource_tracker.unregister(memory._name, "shared_memory")
    with socket.socket() as metrics:
        metrics.bind(("", 0))
        notes = {"memory": memory.name, "metrics": metrics.getsockname()[0], "model": worker.pid}
    Path(__file__).with_name("notes.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--host", "--port", "--model_dir"):
        parser.add_argument(flag, required=True)
    options, _ = parser.parse_known_args()
    own, other = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(target=serve_model, args=(options.model_dir, other))
    worker.start()
    own.recv()
    leave_things_behind()
    server = HTTPServer((options.host, int(options.port)), Handler)
    server.pipe = own
    server.serve_forever()
