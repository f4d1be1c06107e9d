"""Every method, task and command on a GPU beside the CPU: their figures and their times.

    python -m benchmarks.gpu [--device cuda] [FLOW ...]

It downloads nothing. The exit status is 1 if a flow fails, or if its figure on the GPU is far from the CPU's.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable

import torch

import prunelab
from benchmarks.harness import print_table
from tests.device_flows import FLOWS, originals
from tests.networks import fitted, tinted

STEPS = 60
# The devices round differently, and a GPU trains in bfloat16, so short runs end a few points apart.
TOLERANCE = 0.05


def resnet18(device: str, steps: int) -> float:
    """A model that is large enough for a GPU to pay."""
    import torchvision

    torch.manual_seed(0)
    data = tinted(count=1000, side=96)
    model = fitted(torchvision.models.resnet18(num_classes=4), data, steps=20)
    return prunelab.prune(model, data, keep="flops=50%", steps=steps, device=device, quiet=True).pruned.accuracy


def timed(flow: Callable[[str, int], float], device: str) -> tuple[float, float]:
    started = time.perf_counter()
    try:
        figure = flow(device, STEPS)
    except Exception:
        traceback.print_exc()
        figure = float("nan")
    return figure, time.perf_counter() - started


def main() -> None:
    flows = FLOWS | {"auto on ResNet-18": resnet18}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("flows", nargs="*", help=f"By default all of: {', '.join(flows)}.")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True))
    asked = parser.parse_args()
    if asked.device is None:
        sys.exit("There is no GPU here.")
    originals()
    # The first run on each device pays for imports and for loading kernels.
    for device in ("cpu", str(asked.device)):
        timed(flows["auto"], device)
    failed = []

    def rows():
        for name in asked.flows or flows:
            cpu, cpu_seconds = timed(flows[name], "cpu")
            gpu, gpu_seconds = timed(flows[name], str(asked.device))
            agree = abs(cpu - gpu) <= TOLERANCE
            if not agree:
                failed.append(name)
            yield name, f"{cpu:.3f}", f"{gpu:.3f}", "yes" if agree else "NO", f"{cpu_seconds:.1f}", f"{gpu_seconds:.1f}"

    print_table(["Flow", "CPU", "GPU", "Agree", "CPU seconds", "GPU seconds"], rows())
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
