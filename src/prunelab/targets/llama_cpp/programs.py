"""llama.cpp's programs, found on the PATH: `llama-quantize`, `llama-bench` and `llama-server`."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch

from prunelab.artifact.quantization import NumberFormat
from prunelab.support.errors import PrunelabError, explained, listing
from prunelab.targets.text import Lengths

PROGRAMS = ("llama-quantize", "llama-bench", "llama-server")
HOW_TO_INSTALL = (
    "Install it with one of: conda install -c conda-forge llama.cpp; brew install llama.cpp; winget install llama.cpp"
)
# The server answers so many prompts at once, if they fit in its cache. From 32 on, a build with BLAS uses that.
SLOTS, CACHED_TOKENS = 48, 8192
LOOPBACK = "127.0.0.1"


def require_installed() -> None:
    missing = [each for each in PROGRAMS if shutil.which(each) is None]
    if missing:
        raise PrunelabError(f"llama.cpp is not installed: the PATH has no {listing(missing)}. {HOW_TO_INSTALL}")


def quantise(source: Path, destination: Path, precision: NumberFormat) -> None:
    _run("llama-quantize", source, destination, precision.value.upper(), torch.get_num_threads())


def bench(file: Path, lengths: Lengths, threads: int, runs: int) -> tuple[float, float]:
    """Return the seconds that reading a prompt takes, and those that writing its answer then takes."""
    tests = ["--n-prompt", lengths.prompt, "--n-gen", 0, "-pg", f"{lengths.prompt},{lengths.answer}"]
    printed = _run(
        "llama-bench", "--model", file, *tests, "--threads", threads, "--repetitions", runs, "--output", "json"
    )
    with explained("Cannot read what llama-bench printed"):
        reading, whole = (median(each["samples_ns"]) / 1e9 for each in json.loads(printed))
    return reading, max(whole - reading, 0.0)


class Server:
    """A running `llama-server`. Only this machine reaches it, and only with a key that was made for it."""

    def __init__(self, port: int, key: str) -> None:
        self._port, self._key = port, key

    def ask(self, path: str, request: dict[str, Any] | None = None) -> Any:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        with (
            explained("llama-server does not answer"),
            closing(http.client.HTTPConnection(LOOPBACK, self._port)) as link,
        ):
            link.request("POST" if request else "GET", path, json.dumps(request) if request else None, headers)
            response = link.getresponse()
            answer = json.loads(response.read().decode(errors="replace"))
        if response.status != http.client.OK:
            raise PrunelabError(f"llama-server failed: {answer['error']['message']}")
        return answer


@contextmanager
def serving(file: Path, tokens: int, gives_states: bool = False) -> Iterator[Server]:
    """Serve the file for texts of up to so many tokens: its answers, or else each token's last hidden state."""
    with socket.socket() as free:
        free.bind((LOOPBACK, 0))
        port, key = free.getsockname()[1], secrets.token_hex(16)
    # The slots share one cache, which holds all their texts, or fewer if they are long.
    slots = max(min(SLOTS, CACHED_TOKENS // tokens), 1)
    flags: list[object] = ["--model", file, "--host", LOOPBACK, "--port", port, "--threads", torch.get_num_threads()]
    flags += ["--parallel", slots, "--kv-unified", "--ctx-size", slots * (tokens + 1), "--cache-ram", 0]
    flags += ["--offline", "--no-webui", "--no-slots", "--no-warmup"]
    if gives_states:
        size = max(tokens, 512)
        flags += ["--embeddings", "--pooling", "none", "--batch-size", size, "--ubatch-size", size]
    with tempfile.TemporaryFile() as log:
        command, environment = ["llama-server", *map(str, flags)], _environment() | {"LLAMA_API_KEY": key}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            server = Server(port, key)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise _failure("llama-server", log.read())
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def _is_ready(server: Server) -> bool:
    try:
        return bool(server.ask("/health"))
    except PrunelabError:
        return False


def _run(program: str, *arguments: object) -> str:
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=_environment(), check=False)
    if done.returncode:
        raise _failure(program, done.stderr)
    return done.stdout.decode(errors="replace")


def _environment() -> dict[str, str]:
    """Leave out the variables that llama.cpp takes for flags. They could name another model, or open the server up."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def _failure(program: str, log: bytes) -> PrunelabError:
    lines = log.decode(errors="replace").strip().splitlines() or ["it printed nothing"]
    cause = next((line for line in lines if "error" in line.lower() or "GGML_ASSERT" in line), lines[-1])
    return PrunelabError(f"{program} failed: {cause.strip()}")
