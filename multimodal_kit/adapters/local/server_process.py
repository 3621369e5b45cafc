"""The child process that runs llama.cpp. It is run as a script, and lives until its input closes.

It reads one line of JSON settings and answers with one line that describes the running server.
"""

import json
import os
import sys
import threading
import urllib.request
from typing import Any


def serve(settings: dict[str, Any]) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = settings["model"]
    params.mmproj.path = settings["projector"]
    params.model_alias = {"local"}
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [settings["api_key"]]
    params.offline = True
    params.ui = False
    params.warmup = False
    # Fitting loads the model an extra time, to find how many of its layers a GPU has room for.
    params.fit_params = any(device["name"] != "CPU" for device in xllamacpp.get_device_info())
    params.verbosity = 1  # errors only
    params.n_ctx = settings["context_tokens"]
    params.cache_ram_mib = 512  # of earlier prompts, so that their pictures are not encoded again
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    return xllamacpp.Server(params)


def describe(address: str, api_key: str) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Authorization", f"Bearer {api_key}")]
    with direct.open(f"{address}/props") as reply:
        props = json.load(reply)
    with direct.open(f"{address}/v1/models") as reply:
        meta = json.load(reply)["data"][0]["meta"]
    template = props["chat_template_caps"]
    return {
        "address": address,
        "vision": props["modalities"]["vision"],
        "native_tools": template["supports_tools"] and template["supports_tool_calls"],
        "context_tokens": props["default_generation_settings"]["n_ctx"],
        "parameters": meta["n_params"],
    }


def exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # what llama.cpp prints goes to the log
        server = serve(settings)
        print(json.dumps(describe(server.listening_address, settings["api_key"])), file=answer)
    threading.Event().wait()
