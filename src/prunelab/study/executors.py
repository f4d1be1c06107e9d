"""Where cells run: in this process, in local worker processes, or on a Ray cluster."""

import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from typing import Any, Protocol

import loky
import torch

from prunelab.api.seeding import choose_device
from prunelab.study.work import CellRequest, Outcome, run_cell
from prunelab.support.console import warn
from prunelab.support.errors import explained, from_extra

# Ray queues what it has no room for, and its autoscaler grows the cluster by that queue.
MOST_CELLS_ON_RAY = 256


class Executor(Protocol):
    """A place that runs up to `slots` cells at once. A future fails only if its worker was lost."""

    slots: int

    def submit(self, request: CellRequest) -> "Future[Outcome]": ...


class Inline:
    slots = 1

    def __init__(self, threads: int | None, device: str | None) -> None:
        self._settings = threads or torch.get_num_threads(), device

    def submit(self, request: CellRequest) -> "Future[Outcome]":
        future: Future[Outcome] = Future()
        future.set_result(run_cell(request, *self._settings))
        return future


class LocalWorkers:
    """Worker processes. Each is a pool of its own, so that one's death takes no other cell with it."""

    def __init__(self, workers: int | None, threads: int | None, device: str | None) -> None:
        kind = choose_device(device).type
        gpus = torch.cuda.device_count() if kind == "cuda" and device in (None, "cuda") else 0
        threads = threads or torch.get_num_threads()
        self.slots = workers or (threads if kind == "cpu" else max(gpus, 1))
        self._threads = max(1, threads // self.slots)
        self._devices = [f"cuda:{slot % gpus}" if gpus else device for slot in range(self.slots)]
        self._pools: dict[int, Any] = {}
        self._latest: dict[int, Future[Outcome]] = {}

    def submit(self, request: CellRequest) -> "Future[Outcome]":
        slot = next(slot for slot in range(self.slots) if slot not in self._latest or self._latest[slot].done())
        arguments = run_cell, request, self._threads, self._devices[slot]
        try:
            self._latest[slot] = self._pools[slot].submit(*arguments)
        except (KeyError, loky.BrokenProcessPool):
            self._start(slot)
            self._latest[slot] = self._pools[slot].submit(*arguments)
        return self._latest[slot]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)

    def _start(self, slot: int) -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(self._threads))
        self._pools[slot] = loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),), env=limits)


def _end_with(driver: int) -> None:
    """End this worker when the driver's process ends. It would otherwise outlive a driver that is killed."""

    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


class RayCluster:
    slots = MOST_CELLS_ON_RAY

    def __init__(self, address: str, threads: int | None, gpus: float | None, device: str | None) -> None:
        self._ray = ray = from_extra("ray", "ray")
        self._own_connection = not ray.is_initialized()
        with explained(f"Cannot connect to Ray at {address}", "Give the head node's HOST:PORT."):
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if host:
                # Ray itself would go on trying for many minutes.
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            if self._own_connection:
                ray.init(address, log_to_driver=False, logging_level="error")
        if gpus is None:
            wants_gpu = device.startswith("cuda") if device else bool(ray.cluster_resources().get("GPU"))
            gpus = float(wants_gpu)
        cpus = threads or 1
        self._settings = cpus, device or ("cuda" if gpus else "cpu")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            # Ray does not say whether a cluster can grow, and its autoscaler adds a node only once cells are waiting.
            warn(
                f"No node at {address} has the {cpus} CPUs and {gpus:g} GPUs that a cell asks for, so the "
                "cells wait for one. If the cluster cannot grow, stop and change `--threads` or `--gpus-per-cell`."
            )
        self._run = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(run_cell)

    def submit(self, request: CellRequest) -> "Future[Outcome]":
        future: Future[Outcome] = self._run.remote(request, *self._settings).future()
        return future

    def close(self) -> None:
        if self._own_connection:
            self._ray.shutdown()


@contextmanager
def executor_for(
    workers: int | None, ray: str | None, gpus_per_cell: float | None, threads: int | None, device: str | None
) -> Iterator[Executor]:
    if workers == 0:
        yield Inline(threads, device)
        return
    executor = RayCluster(ray, threads, gpus_per_cell, device) if ray else LocalWorkers(workers, threads, device)
    try:
        # Ray prints its notices on stdout, which is for results. loky warns of a leak when it renews a grown worker.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A worker was restarted", module="loky")
            yield executor
    finally:
        executor.close()
