"""How long the command takes to start: its help, and a first reply from a server on loopback.

python -m tests.bench.command [--runs N] [--beside CHECKOUT]

With --beside, it times the README's question to the real local model, here and in another checkout
by turns. Run `uv sync` in that checkout first.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median

COMMAND = Path(sys.executable).with_name("multimodal-kit")
MEDIA = Path(__file__).parents[2] / "examples" / "media"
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
    """It includes a model's server, because the command waits for that to end."""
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


def compare(cases, runs, **variables):
    """Run the cases by turns, print their medians, and return those of the time to the exit."""
    env = os.environ | variables
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    # The first round compiles the modules and fills the caches, so it does not count.
    rounds = [[run(*case, env) for case in cases.values()] for _ in range(runs + 1)][1:]
    print(f"{'medians, in ms':16}{'first output':>14}{'exit':>8}{'CPU':>8}  range of exit")
    exits = []
    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        first, end, cpu = ([1000 * t for t in column] for column in zip(*times, strict=True))
        medians = f"{median(first):14.0f}{median(end):8.0f}{median(cpu):8.0f}"
        print(f"{name:16}{medians}  {min(end):.0f} to {max(end):.0f}")
        exits.append(median(end))
    return exits


def start_up(runs):
    with HTTPServer(("127.0.0.1", 0), Model) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        chat = [COMMAND, "chat", "--model", "vllm:any", "Hi"]
        cases = {
            "Python alone": ([sys.executable, "-c", "print('ready')"], b"ready"),
            "--help": ([COMMAND, "--help"], b"usage"),
            "chat": (chat, b"Hello."),
            "chat --store": ([*chat, "--store", folder], b"Hello."),
            "chat -a PHOTO": ([*chat, "-a", MEDIA / "landscape.jpg"], b"Hello."),
        }
        compare(cases, runs, VLLM_BASE_URL=f"http://127.0.0.1:{server.server_port}/v1")
        server.shutdown()


def first_answer(other, runs):
    question = ["chat", "-a", MEDIA / "receipt.jpg", "What is the total?"]
    commands = {"the other": other, "this checkout": COMMAND}
    cases = {name: ([command, *question], b"36.72") for name, command in commands.items()}
    theirs, ours = compare(cases, runs)
    print(f"This checkout is {theirs / ours:.2f} times as fast.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, help="default: 11, or 5 with --beside")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    arguments = parser.parse_args()
    if not arguments.beside:
        start_up(arguments.runs or 11)
    elif (other := arguments.beside / ".venv" / "bin" / COMMAND.name).exists():
        first_answer(other, arguments.runs or 5)
    else:
        parser.error(f"There is no {other}. Run `uv sync` in {arguments.beside}.")


if __name__ == "__main__":
    main()
