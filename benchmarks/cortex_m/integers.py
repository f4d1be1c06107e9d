"""The 5,000-parameter packet model in int8, built for a Cortex-M0; and five models' stated and linked flash.

    python -m benchmarks.cortex_m.integers FOLDER

FOLDER keeps the artifacts and their C. Any other export in FOLDER/c is counted too. QEMU's board has a Cortex-M3,
which runs the M0's instructions.
"""

import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import prunelab
from benchmarks.cortex_m.__main__ import HERE, write_frames
from benchmarks.harness import data_folder, print_table
from prunelab.intrusion.captures import capture_files, frames

GCC = ["arm-none-eabi-gcc", "-std=c99", "-mthumb", "-ffunction-sections", "-fdata-sections", "-nostartfiles"]
M0, M4 = ["-mcpu=cortex-m0"], ["-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"]
QEMU = ["qemu-system-arm", "-machine", "mps2-an385", "-display", "none", "-nic", "none", "-semihosting"]
# An instruction then takes 2^5 ns, and the board's clock ticks every 40.
ICOUNT, INSTRUCTIONS_PER_TICK = ["-icount", "shift=5"], 40 / 32
FLOAT_ROUTINE = re.compile(r"__aeabi_(?:[fd]\w+|u?[il]2[fd])|__\w+[sd]f\d")


def on_the_m0(folder: Path, captured: list[bytes]) -> tuple[list[str], list[float]]:
    """Each frame's class, and the instructions for each that could be read."""
    write_frames(folder, captured)
    files = [HERE / "counting.c", folder / "model.c", "-T", HERE / "board.ld", "-o", folder / "firmware.elf"]
    subprocess.run([*GCC, *M0, "-O2", "-I", folder, *files], check=True)
    done = subprocess.run(
        [*QEMU, *ICOUNT, "-kernel", folder / "firmware.elf"], capture_output=True, text=True, check=True
    )
    answers = re.findall(r"^([0-9a-f]{6}) (.*)$", done.stderr, re.MULTILINE)
    return [name for _, name in answers], [INSTRUCTIONS_PER_TICK * int(n, 16) for n, name in answers if name != "-"]


def linked(folder: Path, core: list[str], entries: str) -> int:
    """The flash of a program that keeps the class names, and the entry points that match."""
    names = re.findall(rf"\b(model_{entries})\(", (folder / "model.h").read_text())
    kept = [f"-Wl,--undefined={name}" for name in (*names, "model_class_names")]
    command = [*GCC, *core, "-Os", "--specs=nano.specs", "-Wl,--gc-sections,--entry=0", *kept, "model.c", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return sum(map(int, subprocess.check_output(["arm-none-eabi-size", "a.out"], cwd=folder).split()[6:8]))


def instructions(folder: Path) -> None:
    table = prunelab.load_data(data_folder() / "packets/iot-devices.csv.gz", use="addresses")
    trained = prunelab.train("ids-small", table, epochs=20)
    pruned = prunelab.prune(trained.artifact, table, keep="params=5000", epochs=60)
    results = {"float32": pruned, "int8": prunelab.prune(pruned.artifact, table, target="c", precision="int8", steps=0)}
    for name, result in results.items():
        result.save(folder / name, force=True)
        prunelab.export(result.artifact, folder / "c" / name, force=True)
        print(f"{name}: {result.pruned.params:,} parameters, macro-F1 {result.pruned.macro_f1:.4f}")
    files, rows = capture_files(data_folder() / "packets/pcaps"), []
    for code in sorted((folder / "c").iterdir()):
        same, counts = [], []
        for file in files:
            captured = [frame for _, frame in frames(file)]
            predicted = {
                each.row: each.label
                for each in prunelab.predict(results.get(code.name, results["int8"]).artifact, file)
            }
            found, own = on_the_m0(code, captured)
            same += [
                predicted.get(row, "-") == label for row, label in zip(range(1, len(captured) + 1), found, strict=True)
            ]
            counts += own
        routines = FLOAT_ROUTINE.findall(
            subprocess.check_output(["arm-none-eabi-nm", code / "firmware.elf"], text=True)
        )
        rows.append([code.name, len(routines), f"{fmean(counts):,.0f}", f"{sum(same):,} of {len(same):,}"])
    print_table(["C", "Floating-point routines", "Instructions a frame", "Python's verdict"], rows)


def flash(folder: Path) -> None:
    tiny = prunelab.train("mlp:8", "digits", epochs=10).artifact
    models = {
        "The packet model, int8": prunelab.load(folder / "int8"),
        "The packet model, float32": prunelab.load(folder / "float32"),
        "`mlp:8` on the digits, int8": prunelab.prune(tiny, "digits", target="c", precision="int8", steps=0).artifact,
        "`mlp:8` on the digits, float32": tiny,
        "ResNet-20 on the digits": prunelab.train("resnet20", "digits", epochs=1).artifact,
    }
    rows = []
    for name, artifact in models.items():
        stated = prunelab.export(artifact, code := folder / "sized", force=True).flash_bytes
        sizes = [linked(code, M0 if artifact.precision == "int8" else M4, each) for each in (r"predict\w*", "predict")]
        rows.append([name, f"{stated:,}", *(f"{size:,} ({stated / size - 1:+.1%})" for size in sizes)])
    print_table(["Model", "Stated", "Linked", "With only `model_predict`"], rows)


if __name__ == "__main__":
    instructions(Path(sys.argv[1]))
    flash(Path(sys.argv[1]))
