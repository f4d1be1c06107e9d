"""From labelled captures to a pruned model in C, which must give `predict`'s classes on the host and on a Cortex-M4.

Needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import prunelab
from benchmarks.harness import data_folder, print_table
from prunelab.intrusion.captures import capture_files, frames
from prunelab.intrusion.frames import ETHERNET

HERE = Path(__file__).parent
STRICT = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-pedantic"]
ARM = ["arm-none-eabi-gcc", *STRICT, "-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"]
QEMU = ["qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting", "-kernel"]


def on_the_host(folder: Path, captured: list[bytes]) -> list[str]:
    lines = "".join(f"{frame.hex()}\n" for frame in captured)
    return subprocess.check_output([folder / "classify", "--frames", "--names"], input=lines, text=True).splitlines()


def write_frames(folder: Path, captured: list[bytes]) -> None:
    (folder / "frames.h").write_text(
        f"static const unsigned char frames[] = {{{','.join(map(str, b''.join(captured)))}}};\n"
        f"static const unsigned short lengths[] = {{{','.join(str(len(frame)) for frame in captured)}}};\n"
    )


def on_the_board(folder: Path, captured: list[bytes]) -> list[str]:
    write_frames(folder, captured)
    files = [HERE / "firmware.c", folder / "model.o", "-T", HERE / "board.ld", "-o", folder / "firmware.elf"]
    subprocess.run([*ARM, "-nostartfiles", "-I", folder, *files], check=True)
    done = subprocess.run([*QEMU, folder / "firmware.elf"], capture_output=True, text=True, check=True, timeout=300)
    return [line for line in done.stderr.splitlines() if not line.startswith("qemu-system-arm:")]


def main(folder: Path) -> bool:
    captures = data_folder() / "packets/pcaps"
    trained = prunelab.train("ids-small", prunelab.load_data(captures, use="addresses"), epochs=5, quiet=True)
    pruned = prunelab.prune(trained.artifact, captures, keep="flash=32KB", precision="float32", epochs=10, quiet=True)
    stated = prunelab.export(pruned.artifact, folder, quiet=True)
    subprocess.run(["cc", *STRICT, folder / "model.c", folder / "main.c", "-o", folder / "classify"], check=True)
    subprocess.run([*ARM, "-c", folder / "model.c", "-o", folder / "model.o"], check=True)
    flash = int(subprocess.check_output(["arm-none-eabi-size", folder / "model.o"]).split()[6])
    print(
        f"{pruned.pruned.params:,} parameters, macro-F1 {pruned.original.macro_f1:.3f} to {pruned.pruned.macro_f1:.3f}"
    )
    print(f"Flash: {stated.flash_bytes:,} bytes stated, {flash:,} compiled. RAM: {stated.ram_bytes:,} stated.\n")
    rows = []
    for file in capture_files(captures):
        links, captured = map(list, zip(*frames(file), strict=True))
        assert set(links) == {ETHERNET}
        predicted = {each.row: each.label for each in prunelab.predict(pruned.artifact, file)}
        expected = [predicted.get(number, "-") for number in range(1, len(captured) + 1)]
        found = (run(folder, captured) for run in (on_the_host, on_the_board))
        same = (sum(a == b for a, b in zip(classes, expected, strict=True)) for classes in found)
        rows.append([file.name, len(captured), len(captured) - len(predicted), *same])
    print_table(["Capture", "Frames", "Unreadable", "Same on the host", "Same on the Cortex-M4"], rows)
    return all(row[1] == row[3] == row[4] for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
