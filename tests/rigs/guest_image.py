"""The guest's kernel and initramfs, made once from Debian's packages without installing them."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.harness import CACHE

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_INIT = Path(__file__).with_name("guest_init.sh")
_MODULES = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "overlay", "crc32c_generic", "ext4")
# For servers and clients of shared file systems. The packages are left in the image's `packages`.
_SHARING_MODULES = ("veth", "nfsd", "nfsv3", "nfsv4")
_SHARING_PACKAGES = ("nfs-kernel-server", "nfs-common", "rpcbind", "libwrap0", "libnfsidmap1")
_XZ_MAGIC = b"\xfd7zXZ\0"


class ImageError(Exception):
    pass


def tool(*argv, **options):
    """The output of a command that must succeed."""
    environ = os.environ | {"PATH": SEARCH_PATH, "LC_ALL": "C"}
    done = subprocess.run(list(map(str, argv)), env=environ, capture_output=True, **options)
    if done.returncode:
        raise ImageError(f"{argv[0]} failed: {done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def _unpack_packages(work):
    package = re.search(rb"linux-image-\d\S+", tool("apt-cache", "depends", "linux-image-amd64"))
    if not package:
        raise ImageError("apt knows no linux-image-amd64")
    tool("apt-get", "download", package[0].decode(), "busybox-static", cwd=work)
    for archive in work.glob("*.deb"):
        tool("dpkg-deb", "--extract", archive, work / "files")
    files = work / "files"
    if not (files / "lib").exists():  # newer packages keep everything under /usr
        (files / "lib").symlink_to("usr/lib")
    return files


def _kernel(files):
    """Decompressed here, where it takes a fraction of the emulator's time."""
    (compressed,) = files.glob("boot/vmlinuz-*")
    _, magic, rest = compressed.read_bytes().partition(_XZ_MAGIC)
    return lzma.LZMADecompressor().decompress(magic + rest) if magic else compressed.read_bytes()


def _initramfs(files, tree, wanted):
    (version,) = os.listdir(files / "lib/modules")
    tool("depmod", "--basedir", files, version)
    steps = tool("modprobe", "-d", files, "-S", version, "--show-depends", "--all", *wanted)
    modules = dict.fromkeys(re.findall(r"^insmod (\S+)", steps.decode(), re.MULTILINE))
    (tree / "modules").mkdir(parents=True)
    for position, module in enumerate(modules):  # the shell's glob gives them back in this order
        shutil.copy(module, tree / "modules" / f"{position:02}-{Path(module).name}")
    shutil.copy(next(files.glob("**/bin/busybox")), tree)
    shutil.copy(_INIT, tree / "init")
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    return tool("cpio", "--create", "--format=newc", input=names.encode(), cwd=tree)


def image_folder(can_share=False):
    """Holds `kernel` and `initramfs`. Raises ImageError where they cannot be made."""
    modules = _MODULES + _SHARING_MODULES * can_share
    packages = _SHARING_PACKAGES * can_share
    recipe = hashlib.sha256(_INIT.read_bytes() + repr(modules + packages).encode()).hexdigest()
    folder = CACHE / f"guest-{recipe[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "guest.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as name:
                work = Path(name)
                files = _unpack_packages(work)
                (work / "image").mkdir()
                (work / "image/kernel").write_bytes(_kernel(files))
                (work / "image/initramfs").write_bytes(_initramfs(files, work / "tree", modules))
                if packages:
                    (work / "image/packages").mkdir()
                    tool("apt-get", "download", *packages, cwd=work / "image/packages")
                (work / "image").rename(folder)
    return folder
