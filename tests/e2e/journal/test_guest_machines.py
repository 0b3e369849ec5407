"""A real group kill and a real NFS. The scenarios, with their checks, run inside the guest."""

import shutil

from tests import harness
from tests.rigs.guest import run_in_guest
from tests.rigs.guest_image import SEARCH_PATH


def run_scenarios(*which, **options):
    argv = ["python", harness.JOBS / "guest_machines.py", *which]
    run = run_in_guest(argv, env={"PYTHONPATH": harness.ROOT}, disk_mib=100, **options).ok()
    print(run.output)
    return run.output


def test_a_pod_that_is_killed_whole_resumes_under_another_host_name_and_boot_id():
    assert "passed: " in run_scenarios()


def test_two_clients_of_a_real_nfs_server():
    harness.require(shutil.which("ip", path=SEARCH_PATH), "iproute2")
    assert run_scenarios("further", can_share=True).count("passed: ") == 3
