"""Prints how much its cgroup's figure grows with pages that the kernel holds for it.

A pipe's are charged as a GPU driver's are for a paged optimizer: in no itemised counter.
"""

import fcntl
import os

from safelaunch.memory.cgroups.reading import own_cgroup
from safelaunch.sizes import MIB

before_bytes = own_cgroup().used_bytes()
for _ in range(300):
    _, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, MIB)
    os.write(writer, bytes(MIB))
print((own_cgroup().used_bytes() - before_bytes) // MIB)
