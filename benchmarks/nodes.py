"""What agreement adds to a restart, and how the store's traffic grows with the number of nodes."""

import os
import queue
import socket
import stat
import statistics
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.verdicts import conclude
from safelaunch.causes import Cause
from safelaunch.multinode.channel import Meeting
from safelaunch.multinode.coordinator import Coordinator
from safelaunch.multinode.policy import agreement
from safelaunch.multinode.store import Endpoint, allow_many_sockets
from safelaunch.sizes import KIB, MIB
from tests import harness
from tests.e2e.nodes import start_nodes

KILLS = 7
ROUNDS = 5
MOST_ADDED_S = 2
MOST_SPREAD = 1.1  # of the traffic for each node, from 2 nodes to 64
_BYTES_RECEIVED_OFFSET = 128  # in the kernel's struct tcp_info
JOB = """
import os, time
attempt, node = int(os.environ["SAFELAUNCH_ATTEMPT"]), os.environ.get("RANK", "0")
with open(f"starts-{node}", "a") as file:
    print(time.time(), file=file)
if attempt == 1:
    time.sleep(1)
    if int(node) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        with open("killed", "w") as file:
            print(time.time(), file=file)
        os.kill(os.getpid(), 9)
    time.sleep(600)
"""


def restart_s(nodes):
    """From a rank's death until every node runs the next attempt; and the store process's size."""
    with tempfile.TemporaryDirectory() as name:
        folder, job = Path(name), ["-c", JOB]
        if nodes == 1:
            running = [harness.start_safelaunch(["--launcher=none", "python", *job], folder)]
        else:
            running = start_nodes([folder] * nodes, job)
        running[0].wait_for(folder / "starts-0")
        stores = [x for x in running[0].processes() if "safelaunch.multinode.store" in x.cmdline()]
        store_bytes = sum(x.memory_info().rss - x.memory_info().shared for x in stores)
        for each in running:
            each.finish().ok()
        began_s = max(float(path.read_text().split()[1]) for path in folder.glob("starts-*"))
        return began_s - float((folder / "killed").read_text()), store_bytes


class SimulatedLine:
    """A store process's work, done in threads of this one."""

    def __init__(self, meeting):
        self._events = queue.SimpleQueue()
        self.endpoint = Endpoint(meeting, self._events.put)
        self.send = self.endpoint.send

    def receive(self, timeout_s):
        with suppress(queue.Empty):
            return [self._events.get(timeout=timeout_s)]
        return []


def tcp_bytes():
    """Received by this process's sockets, so that each byte counts once."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):  # fromfd would leak its duplicate
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, _BYTES_RECEIVED_OFFSET)[0]
    return total


def one_save_and_restart(coordinator, attempt):
    """The rounds that a supervisor takes part in."""
    mark = (attempt, 0, 500, 0)
    for topic, offer in [
        ((attempt,), agreement.Start(attempt, {"prefetch": 1})),
        (("ranks", attempt), agreement.Ready()),
        (("call", attempt, 0), agreement.Same("0123456789abcdef")),
        (("began", *mark), agreement.Flag()),
        (mark, agreement.Written(took_part=True, shares_disk=True)),
        (mark, agreement.Verified(None)),
        (("alarm", attempt), agreement.Flag()),
        ((attempt,), agreement.Ended(coordinator.node, Cause.KILLED, text="rank 9 got a SIGKILL")),
        (("settled", attempt), agreement.Ready()),
        ((attempt,), agreement.Newest({0: mark}, frozenset())),
        ((attempt,), agreement.Next(retry=True)),
    ]:
        coordinator.agree(topic, offer)


def traffic(nodes):
    """Bytes and seconds for one save and one restart."""
    port = harness.free_port()
    meetings = [
        Meeting("127.0.0.1", port, n, nodes, "job", "secret", [], 600) for n in range(nodes)
    ]
    lines = [SimulatedLine(meeting) for meeting in meetings]
    councils = [Coordinator(line, node, nodes) for node, line in enumerate(lines)]
    with ThreadPoolExecutor(nodes) as pool:
        list(pool.map(lambda coordinator: coordinator.agree(("met",), agreement.Ready()), councils))
        before_bytes, began_s = tcp_bytes(), time.monotonic()
        for attempt in range(ROUNDS):
            list(pool.map(one_save_and_restart, councils, [attempt] * nodes))
        return (tcp_bytes() - before_bytes) / ROUNDS, (time.monotonic() - began_s) / ROUNDS


def main():
    pairs = [(restart_s(1), restart_s(2)) for _ in range(KILLS)]
    one_s, two_s = (statistics.median(pair[index][0] for pair in pairs) for index in (0, 1))
    restart = (
        f"from a rank's death to the next attempt: {one_s:.2f} s on one node, {two_s:.2f} s on two "
        f"(worst {max(pair[1][0] for pair in pairs):.2f}); agreement adds {two_s - one_s:.2f} s"
    )
    print(f"the store process holds {pairs[0][1][1] / MIB:.0f} MiB of private memory")
    allow_many_sockets()
    each_bytes = []
    for nodes in (2, 4, 8, 16, 32, 64):
        size_bytes, time_s = traffic(nodes)
        each_bytes.append(size_bytes / (nodes - 1))
        print(
            f"{nodes:2} supervisors: {size_bytes / KIB:6.1f} KiB and {time_s:.3f} s for a save and "
            f"a restart; {each_bytes[-1] / KIB:.2f} KiB for each beside node 0",
            flush=True,
        )
    spread = max(each_bytes) / min(each_bytes)
    linear = f"the traffic for each node varies by x{spread:.2f} (at most {MOST_SPREAD})"
    status = conclude([(two_s - one_s <= MOST_ADDED_S, restart), (spread <= MOST_SPREAD, linear)])
    os._exit(status)  # the simulated nodes' threads are blocked in the store


if __name__ == "__main__":
    main()
