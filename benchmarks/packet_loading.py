"""Loading a packet table of ACI-IoT-2023's size, beside pandas with per-row hex decoding.

The table is the iot-devices one, repeated. Each load runs in a new process; imports are not timed.
"""

import gzip
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.harness import data_folder, print_table

ROWS = 631_486


def with_pandas(path: Path) -> Callable[[], int]:
    import numpy as np
    import pandas as pd

    def load() -> int:
        table = pd.read_csv(path, dtype={"payload": str})
        payloads = np.zeros((len(table), 1500), np.uint8)
        for row, text in enumerate(table["payload"]):
            content = bytes.fromhex(text)[:1500]
            payloads[row, : len(content)] = np.frombuffer(content, np.uint8)
        addresses = [table[name].str.split(".", expand=True).astype(np.uint8) for name in ("srcip", "dstip")]
        numbers = table[["sport", "dsport", "sttl", "total_len"]]
        headers = pd.concat([numbers, *addresses, pd.get_dummies(table["protocol_m"])], axis=1).to_numpy(np.uint16)
        return min(len(headers), len(pd.factorize(table["label"])[0]))

    return load


def with_prunelab(path: Path, **options: str) -> Callable[[], int]:
    from prunelab import load_data

    return lambda: len(load_data(path, **options).main)


def measured(prepare: Callable[..., Callable[[], int]], path: Path, options: dict[str, str]) -> tuple[float, ...]:
    load = prepare(path, **options)
    started = time.perf_counter()
    rows = load()
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, rows


def in_new_process(prepare: Callable[..., Callable[[], int]], path: Path, **options: str) -> tuple[float, ...]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, prepare, path, options).result()


def repeated(target: Path, rows: int) -> Path:
    header, *lines = gzip.decompress((data_folder() / "packets/iot-devices.csv.gz").read_bytes()).splitlines(True)
    with target.open("wb") as stream:
        stream.writelines([header, *islice(cycle(lines), rows)])
    return target


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        table = repeated(Path(scratch, "table.csv"), ROWS)
        turns = [(in_new_process(with_pandas, table), in_new_process(with_prunelab, table)) for _ in range(3)]
        theirs, ours = ([median(values) for values in zip(*runs, strict=True)] for runs in zip(*turns, strict=True))
        results = [("pandas", ROWS, theirs), ("prunelab", ROWS, ours)]
        for rows in (ROWS, 10 * ROWS):
            sampled = in_new_process(with_prunelab, repeated(table, rows), undersample="1000")
            results.append(("prunelab, --undersample 1000", rows, sampled))
    print_table(
        ["Reader", "Rows read", "Rows kept", "Seconds", "Speed, pandas = 1", "Peak memory (GB)"],
        [
            [name, f"{rows:,}", f"{kept:,}", f"{time:.2f}", f"{theirs[0] / ROWS * rows / time:.2f}", f"{memory:.2f}"]
            for name, rows, (time, memory, kept) in results
        ],
    )


if __name__ == "__main__":
    main()
