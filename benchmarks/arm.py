"""Start an ARM Python under qemu-user. `make arm` unpacks it; QUANTKIT_ARM names another folder."""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(os.environ.get("QUANTKIT_ARM", Path.home() / ".cache/quantkit/arm"))


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str  # Debian's name
    emulator: str
    version: int
    part: int
    features: str

    def python(self):
        """Return the command that starts Python on this CPU. It holds until the next call."""
        root = FOLDER / self.architecture
        if not (shutil.which(self.emulator) and root.is_dir()):
            raise SystemExit("This needs Debian's qemu-user, and `make arm`.")
        # LiteRT chooses its kernels by this file, and crashes on the host's.
        (root / "proc").mkdir(exist_ok=True)
        (root / "proc/cpuinfo").write_text("".join(map(self.info, range(os.cpu_count()))))
        libraries = [*root.glob("usr/lib/*/blas"), *root.glob("usr/lib/*/lapack")]
        settings = {
            "PYTHONHOME": root / "usr",
            "PYTHONPATH": root / "usr/lib/python3/dist-packages",
            "PYTHONDONTWRITEBYTECODE": "",
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "OMP_NUM_THREADS": 1,
        }
        options = [word for key, value in settings.items() for word in ("-E", f"{key}={value}")]
        return [self.emulator, "-cpu", self.name, "-L", root, *options, root / "usr/bin/python3.11"]

    def info(self, number):
        facts = {
            "processor": number,
            "Features": self.features,
            "CPU implementer": "0x41",
            "CPU architecture": self.version,
            "CPU variant": "0x0",
            "CPU part": hex(self.part),
            "CPU revision": 0,
        }
        return "".join(f"{key}\t: {value}\n" for key, value in facts.items()) + "\n"


class Host:
    name = platform.machine()

    def python(self):
        return [sys.executable]


HOST = Host()
ARMV8 = "fp asimd evtstrm crc32 cpuid"
ARMV8_2 = f"{ARMV8} aes pmull sha1 sha2 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
A7 = Cpu("cortex-a7", "armhf", "qemu-arm", 7, 0xC07, "half thumb vfp edsp neon vfpv3 vfpv4 idiva")
A53 = Cpu("cortex-a53", "arm64", "qemu-aarch64", 8, 0xD03, ARMV8)
A76 = Cpu("cortex-a76", "arm64", "qemu-aarch64", 8, 0xD0B, ARMV8_2)
