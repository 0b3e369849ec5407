"""An emulated machine with cgroup v2, where a test may add swap and change what it likes.

The guest sees the host's files. What it writes stays in its own RAM, except under `/exchange` and
on the optional ext4 disk at `/scratch`. It has no network but loopback. Python runs about ten times
slower there, so put several scenarios in one boot.
"""

import compileall
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from safelaunch.host.files import read_text
from safelaunch.sizes import MIB
from tests.harness import ROOT
from tests.rigs.guest_image import SEARCH_PATH, ImageError, image_folder, tool

_SYSTEMD = "/lib/systemd/systemd"
_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "cpio": "cpio",
    "depmod": "kmod",
    "mkfs.ext4": "e2fsprogs",
    "apt-get": "apt",
}
_SYSTEMD_FILES = {
    _SYSTEMD: "systemd",
    "/usr/bin/dbus-daemon": "dbus",
    "/usr/lib/systemd/user/dbus.socket": "dbus-user-session",
}
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 cryptomgr.notests"

# systemd with none of the host's units: a bus, a journal, and the test as a service.
_START_SYSTEMD = f"""\
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
units=/etc/systemd/system
for folder in $units /lib/systemd/system/*.target.wants; do mount -t tmpfs -o mode=0755 none $folder
done
rm -f /.dockerenv /etc/fstab
tr -d - < /proc/sys/kernel/random/uuid > /etc/machine-id
for name in basic sockets sysinit; do
  printf '%s\\n' '[Unit]' DefaultDependencies=no > $units/$name.target
done
needs='dbus.socket systemd-journald.service'
printf '%s\\n' '[Unit]' DefaultDependencies=no "Wants=$needs" "After=$needs" \\
  '[Service]' OOMPolicy=continue 'ExecStart=/bin/sh /exchange/command' > $units/test.service
exec {_SYSTEMD} --unit=test.service --log-level=warning --show-status=false
"""


@dataclass(frozen=True)
class GuestResult:
    status: int | None  # None if the guest hung or crashed
    output: str  # stdout and stderr together
    console: str  # the kernel's messages

    def ok(self):
        assert self.status == 0, f"{self.output[-8000:]}\n--- console:\n{self.console[-2000:]}"
        return self


def require_guest(systemd=False, can_share=False):
    """The image's folder. Skips the test where this machine lacks something."""
    missing = [name for each, name in _PACKAGES.items() if not shutil.which(each, path=SEARCH_PATH)]
    if systemd:
        missing += [name for path, name in _SYSTEMD_FILES.items() if not Path(path).exists()]
    if missing:
        pytest.skip(f"the guest needs Debian on x86-64, and: apt-get install {' '.join(missing)}")
    try:
        return image_folder(can_share)
    except ImageError as error:
        pytest.skip(f"the guest needs Debian's kernel package; try apt-get update. {error}")


def _command_script(argv, cwd, env):
    python = Path(sys.executable)
    environ = {
        "PATH": f"{python.parent}:/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": Path.home(),
        "LANG": "C.UTF-8",
        "IN_GUEST": 1,
    } | env
    # An ordinary user must reach a Python or a clone that lies under root's home.
    closed = {
        str(folder)
        for path in (python, python.resolve(), ROOT / "tests")
        for folder in path.parents
        if folder.stat().st_mode & 0o005 != 0o005
    }
    command = shlex.join(["env", "-i", *(f"{k}={v}" for k, v in environ.items()), *map(str, argv)])
    return "\n".join(
        [
            "export PATH=/usr/bin:/bin",
            *(f"chmod o+rx {shlex.quote(folder)}" for folder in sorted(closed)),
            f"(cd {shlex.quote(str(cwd))} && {command}) </dev/null >>/exchange/output 2>&1",
            "echo $? > /exchange/status",
            "echo b > /proc/sysrq-trigger\n",
        ]
    )


def run_in_guest(
    argv,
    cwd=ROOT,
    *,
    env=None,
    memory_mib=1024,
    cpus=1,
    disk_mib=0,
    systemd=False,
    can_share=False,
    timeout_s=1800,
):
    """Boot, run the command as root with IN_GUEST=1 and this Python first on PATH, and stop.

    With `can_share` it can serve and mount NFS, once it has unpacked what is in GUEST_PACKAGES.
    """
    image = require_guest(systemd, can_share)
    env = (env or {}) | {"GUEST_PACKAGES": image / "packages"}
    compileall.compile_dir(ROOT / "safelaunch", quiet=2)  # far slower in the guest
    with tempfile.TemporaryDirectory(prefix="guest-") as name:
        exchange, disk, console = (Path(name, each) for each in ("exchange", "disk", "console"))
        exchange.mkdir()
        (exchange / "command").write_text(_command_script(argv, cwd, env))
        (exchange / "start").write_text(_START_SYSTEMD if systemd else ". /exchange/command\n")
        share = "local,security_model=none,multidevs=remap"
        qemu = [
            *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"),
            *("-accel", "tcg,tb-size=256", "-cpu", "Nehalem", "-smp", cpus, "-m", memory_mib),
            *("-kernel", image / "kernel", "-initrd", image / "initramfs"),
            *("-append", _KERNEL_OPTIONS, "-serial", f"file:{console}", "-nic", "none"),
            *("-virtfs", f"{share},mount_tag=root,path=/,readonly=on"),
            *("-virtfs", f"{share},mount_tag=exchange,path={exchange}"),
        ]
        if disk_mib:
            with open(disk, "wb") as file:
                file.truncate(disk_mib * MIB)
            tool("mkfs.ext4", "-q", "-m", 0, "-O", "^has_journal", disk)
            qemu += ["-drive", f"if=virtio,format=raw,cache=unsafe,file={disk}"]
        try:
            tool(*qemu, stdin=subprocess.DEVNULL, timeout=timeout_s)
            ending = ""
        except subprocess.TimeoutExpired:
            ending = f"\nstopped after {timeout_s} s"
        status = read_text(exchange / "status").strip()
        output = read_text(exchange / "output")
        return GuestResult(int(status) if status else None, output, read_text(console) + ending)
