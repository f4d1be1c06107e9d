"""The flash that the C takes on a Cortex-M, from Arm's cross-compiler."""

import math
import re
import shutil
import subprocess
from functools import lru_cache

from prunelab.artifact.quantization import NumberFormat
from prunelab.support.files import scratch_folder

COMPILER, SIZE = "arm-none-eabi-gcc", "arm-none-eabi-size"
# Integers are for a core without an FPU, and floats for one with.
CORES = {
    NumberFormat.INT8: ["-mcpu=cortex-m0"],
    NumberFormat.FLOAT32: ["-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"],
}
FLAGS = ["-std=c99", "-Os", "-mthumb", "-ffunction-sections", "-fdata-sections", "--specs=nano.specs", "-nostartfiles"]
# A margin for another core or another version of the compiler: a share of the size, up to so many bytes.
ROOM, MOST_ROOM = 0.02, 768


def linked_bytes(header: str, source: str, precision: NumberFormat) -> int | None:
    """Return the size with all entry points, the class names and the C library's part, or None without a compiler."""
    return _linked(header, source, precision) if shutil.which(COMPILER) else None


@lru_cache(maxsize=16)
def _linked(header: str, source: str, precision: NumberFormat) -> int | None:
    declared = re.findall(r"^(?:int|extern const .*) (\w+)[(\[]", header, re.MULTILINE)
    kept = [f"-Wl,-u,{name}" for name in declared]
    with scratch_folder() as folder:
        for name, text in (("model.h", header), ("model.c", source)):
            (folder / name).write_text(text, encoding="ascii")
        linking = ["-Wl,--gc-sections,-e,0", *kept, "model.c", "-lm", "-o", "model.elf"]
        command = [COMPILER, *FLAGS, *CORES[precision], *linking]
        # A compiler may have been installed without its C library.
        if subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode:
            return None
        text, data = subprocess.check_output([SIZE, "model.elf"], cwd=folder, text=True).split()[6:8]
    size = int(text) + int(data)
    return size + min(math.ceil(ROOM * size), MOST_ROOM)
