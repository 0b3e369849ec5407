import signal

from safelaunch.multinode.between_attempts import ManyNodes
from safelaunch.multinode.coordinator import Coordinator
from safelaunch.multinode.policy.agreement import lost_node


def test_a_further_ctrl_c_ends_the_wait_for_node_0():
    class SilentLine:
        polls = 0

        def receive(self, timeout_s):
            self.polls += 1
            assert self.polls <= 3
            if self.polls == 3:
                signal.raise_signal(signal.SIGINT)
            return []

    coordinator = Coordinator(line := SilentLine(), node=1, nodes=3)
    coordinator.left = lost_node(2, "it fell silent")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        signal.raise_signal(signal.SIGINT)  # the one that ended the launch
        ManyNodes(line, coordinator, speaks=False).part(lambda: None)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert line.polls == 3
