"""Runs that move between machines: a pod that is killed whole, and two clients of a real NFS."""

import signal
from contextlib import contextmanager
from pathlib import Path

from guest_support import KERNEL_KILLS, RETRYING, Launch, cgroup, job, run_all, sh, wait_until

from tests.rigs.machines import machine

EXPORT = Path("/scratch/export")
# Nothing is imitated here: the wrapper only shortens the heartbeat's waits.
WRAPPER = Path(__file__).with_name("on_shared_disk.py")
WAITS = [*RETRYING, "--launcher", "none", "python", Path(__file__).with_name("waiting_job.py")]
POD = """umount /sys/fs/cgroup; mount -t cgroup2 -o nsdelegate none /sys/fs/cgroup
mount -o remount,bind,ro /sys/fs/cgroup; mount -t tmpfs none /run; export TMPDIR=/run
cd /scratch/volume; exec "$@" """


def a_pod_that_is_killed_whole_comes_back_as_another_machine():
    sh("mkdir /scratch/volume")

    def pod(name, status):
        through = [*machine(name, has_own_pids=True), "unshare", "--cgroup", "sh", "-ec", POD, "sh"]
        env = KERNEL_KILLS | {"TEST_BEAT_EVERY_S": "0.5"}
        with cgroup(name, {"max": "120M", "oom.group": 1}) as group:
            args = [WRAPPER, *RETRYING, *job("leak")]
            run = Launch(args, group, env=env, through=through, program="python").finish(status)
            wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "its end")
            return run, (group / "memory.events").read_text()

    killed, events = pod("pod-a", -signal.SIGKILL)
    assert "oom_group_kill 1" in events
    assert "ran out of host RAM" not in killed.said  # the supervisor died with the job
    back, _ = pod("pod-b", 0)
    assert "may still be running on pod-a" in back.said
    assert "continuing the last run of this command" in back.said
    assert "attempt 2 is offered out/step_1.pkl" in back.said
    assert "resumed" in back.printed


def serve_nfs():
    if EXPORT.exists():
        return
    sh(f"""
    for package in "$GUEST_PACKAGES"/*.deb; do
      dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C /
    done
    mkdir -p {EXPORT} /var/lib/nfs/v4recovery /run/rpcbind /mnt/nfs
    touch /var/lib/nfs/etab /etc/exports
    grep -q ^_rpc: /etc/passwd || echo _rpc:x:199:199::/run/rpcbind:/bin/false >> /etc/passwd
    mount -t nfsd none /proc/fs/nfsd
    for each in nfsv4leasetime nfsv4gracetime; do echo 10 > /proc/fs/nfsd/$each; done
    echo 1 > /proc/sys/fs/nfs/nlm_grace_period
    for n in 1 2; do
      ip netns add client-$n
      ip link add wire-$n type veth peer name eth0 netns client-$n
      ip address add 10.0.$n.1/24 dev wire-$n; ip link set wire-$n up
      ip -n client-$n address add 10.0.$n.2/24 dev eth0
      ip -n client-$n link set eth0 up; ip -n client-$n link set lo up
    done
    exec >&2
    rpcbind; rpc.mountd; exportfs -o rw,no_root_squash,no_subtree_check,fsid=0 '*:{EXPORT}'
    rpc.nfsd 4""")


@contextmanager
def nfs_clients(version, cache_s=None):
    """Each has a network namespace, and so caches of its own. Version 3 has node-local locks."""
    serve_nfs()
    project = EXPORT / f"project-{len(list(EXPORT.iterdir()))}"
    project.mkdir()
    source, options = (EXPORT, "vers=3,nolock") if version == 3 else ("/", "vers=4.2")

    options += ",timeo=20" + f",actimeo={cache_s}" * bool(cache_s)
    (project / "tmp").mkdir()

    def launch(number, argv=(WRAPPER, *WAITS), beat_s=2):
        mount = f"mount -t nfs -o {options} 10.0.{number}.1:{source} /mnt/nfs"
        script = f'{mount}; cd /mnt/nfs/{project.name}; export TMPDIR=$PWD/tmp; exec "$@"'
        network = ["nsenter", f"--net=/run/netns/client-{number}"]
        through = [*network, *machine(f"node-{number}"), "sh", "-ec", script, "sh"]
        env = {"TEST_BEAT_EVERY_S": str(beat_s)}
        return Launch(argv, env=env, through=through, program="python")

    yield project, launch


def launches_in(project):
    journals = sorted(project.glob(".safelaunch/runs/*/journal.jsonl"))
    return [path.read_text().count('"launched"') for path in journals]


def on_nfs_a_live_run_is_left_alone():
    for version in (3, 4):
        with nfs_clients(version) as (project, launch):
            first = launch(1).wait_for((project / "waiting").exists, "the job")
            (runtime_folder,) = project.glob("tmp/safelaunch-*")
            second = launch(2).finish(is_last=False)
            assert "continuing" not in second.said
            assert (runtime_folder / "board").exists()
            (project / "go").touch()
            first.finish()
            assert launches_in(project) == [1, 1]


def on_nfs_a_node_that_was_cut_off_gives_way_when_it_is_back():
    for version in (3, 4):
        with nfs_clients(version) as (project, launch):
            first = launch(1, beat_s=0.5).wait_for((project / "waiting").exists, "the job")
            sh("ip link set wire-1 down")
            second = launch(2).finish(is_last=False)
            assert "may still be running on node-1" in second.said
            assert (project / "starts").read_text().split() == ["anew", "resumed"]
            (journal,) = project.glob(".safelaunch/runs/*/journal.jsonl")
            before = journal.read_bytes()
            assert first.process.poll() is None
            sh("ip link set wire-1 up")
            assert "a launch on node-2 has taken over" in first.finish(status=75).said
            assert journal.read_bytes() == before


def on_nfs_a_checkpoint_is_judged_as_it_is_now():
    for version in (3, 4):
        with nfs_clients(version, cache_s=600) as (project, launch):
            launch(1, [WRAPPER.with_name("nfs_caches.py"), project]).finish()


run_all(
    a_pod_that_is_killed_whole_comes_back_as_another_machine,
    further=(
        on_nfs_a_checkpoint_is_judged_as_it_is_now,
        on_nfs_a_live_run_is_left_alone,
        on_nfs_a_node_that_was_cut_off_gives_way_when_it_is_back,
    ),
)
