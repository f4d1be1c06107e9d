"""A made-up table of flows, in which attacks overlap with benign traffic and sizes have a heavy tail."""

import numpy as np

from tests.packets import write_lines

CENTRES = {"Benign": (0, 0), "SYN Flood": (2, 0), "UDP Flood": (2, 1), "Scan": (0, 2.5)}


def flow_lines(count, seed=0, benign="Benign"):
    draw = np.random.RandomState(seed)
    lines = ["bytes,rate,port,proto,noise,label"]
    for name in draw.choice(list(CENTRES), count, p=[0.7, 0.1, 0.1, 0.1]):
        size, rate = CENTRES[name] + draw.randn(2)
        port, proto = draw.choice([22, 80, 443] if name == "Scan" else [80, 443]), draw.choice(["tcp", "udp"])
        label = benign if name == "Benign" else name
        lines.append(f"{100 * np.exp(2 * size):.6g},{rate:.5f},{port},{proto},{draw.rand():.5f},{label}")
    return lines


def write_flows(path, count, seed=0, benign="Benign"):
    return write_lines(path, flow_lines(count, seed, benign))
