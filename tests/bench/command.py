"""How long the command takes to start: its help, and a first reply from a server on loopback.

python -m tests.bench.command [--runs N]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

COMMAND = Path(sys.executable).with_name("multimodal-kit")
PHOTO = Path(__file__).parents[2] / "examples" / "media" / "landscape.jpg"
ANSWER = {"choices": [{"delta": {"content": "Hello."}, "finish_reason": "stop"}]}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(ANSWER)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *arguments):
        pass


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run(command, expected, env):
    """Seconds to the first output and to the exit, and of CPU."""
    cpu, start = children_cpu(), time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **pipes) as process:
        output = process.stdout.read(1)
        first = time.perf_counter() - start
        output += process.stdout.read()
        assert (process.wait(), expected in output) == (0, True), process.stderr.read()
    return first, time.perf_counter() - start, children_cpu() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=11)
    runs = parser.parse_args().runs
    with HTTPServer(("127.0.0.1", 0), Model) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {**os.environ, "VLLM_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        chat = [COMMAND, "chat", "--model", "vllm:any", "Hi"]
        cases = {
            "Python alone": ([sys.executable, "-c", "print('ready')"], b"ready"),
            "--help": ([COMMAND, "--help"], b"usage"),
            "chat": (chat, b"Hello."),
            "chat --store": ([*chat, "--store", folder], b"Hello."),
            "chat -a PHOTO": ([*chat, "-a", PHOTO], b"Hello."),
        }
        print(f"{'medians, in ms':16}{'first output':>14}{'exit':>8}{'CPU':>8}")
        for name, case in cases.items():
            run(*case, env)  # compiles the modules
            times = zip(*(run(*case, env) for _ in range(runs)), strict=True)
            first, end, cpu = (1000 * statistics.median(column) for column in times)
            print(f"{name:16}{first:14.0f}{end:8.0f}{cpu:8.0f}")
        server.shutdown()


if __name__ == "__main__":
    main()
