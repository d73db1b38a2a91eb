"""Mounts a FUSE file system that answers nothing, until its input ends.

A process that waits for it can be killed. With `unkillable` it takes each request, and then the process cannot.
With `dead` every call fails at once, as when its server has crashed.
"""

import ctypes
import os
import select
import struct
import sys

folder, unkillable = sys.argv[1].encode(), sys.argv[2:] == ["unkillable"]
device = os.open("/dev/fuse", os.O_RDWR)
libc = ctypes.CDLL(None)
if libc.mount(b"hung", folder, b"fuse", 0, f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()):
    sys.exit("cannot mount")
if unkillable:
    (unique,) = struct.unpack_from("Q", os.read(device, 1 << 20), 8)
    greeting = struct.pack("IIIIHHI", 7, 22, 0, 0, 0, 0, 4096)
    os.write(device, struct.pack("IiQ", 16 + len(greeting), 0, unique) + greeting)
if sys.argv[2:] == ["dead"]:
    os.close(device)
print("mounted", flush=True)
while 0 not in select.select([0, device] if unkillable else [0], [], [])[0]:
    os.read(device, 1 << 20)
    print("taken", flush=True)
libc.umount2(folder, 2)
