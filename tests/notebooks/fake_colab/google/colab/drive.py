"""Drive is the folder `drive`, which outlives a runtime. A mount is a link to it."""

import errno
import fcntl
import os
import sys
from pathlib import Path

from google.colab import home, note

_mounts = []


def mount(mountpoint):
    if mountpoint in _mounts:
        return
    note("mount")
    if os.path.lexists(mountpoint):
        raise ValueError("Something was written below the mount point while it was not mounted.")
    (home() / "drive/MyDrive").mkdir(parents=True, exist_ok=True)
    os.symlink(home() / "drive", mountpoint)
    _mounts.append(mountpoint)


def flush_and_unmount():
    note("flush")
    os.unlink(_mounts.pop())


def withdraw_locks_and_links():
    """Makes Drive as poor as a FUSE mount can be, for the rest of this process."""

    def refuse(event, arguments):
        if event == "fcntl.flock" and arguments[1] != fcntl.LOCK_UN:
            place = f"/proc/self/fd/{arguments[0]}"
        elif event in ("os.link", "os.symlink"):
            place = arguments[1]
        else:
            return
        if Path(place).resolve().is_relative_to((home() / "drive").resolve()):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    sys.addaudithook(refuse)
