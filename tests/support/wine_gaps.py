"""Works around what Wine 8 lacks. `run.py wine` makes this its Python's `sitecustomize`."""

import _winapi
import errno
import os
import shutil
import sys

sys.modules["_wmi"] = None  # Wine aborts in it, and without it `platform` asks another way
del _winapi.CopyFile2  # the same goes for this and `shutil`


def copy_folder(target, link):
    left_out = shutil.ignore_patterns(".*", "node_modules", "build")
    shutil.copytree(target, link, ignore=left_out)


def refuse_link(target, link, *_, **__):
    raise OSError(errno.EINVAL, "A required privilege is not held by the client", link, 1314)


_winapi.CreateJunction = copy_folder  # Wine has no junctions
os.symlink = refuse_link  # as for an ordinary user, while Wine would report success and do nothing
