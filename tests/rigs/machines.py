"""Another machine, as far as a process can tell: its own host name, boot id and pids."""

import shlex

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def machine(host, *, is_same_kernel=False, has_own_pids=False):
    """Put this before a command. Needs root."""
    steps = [f"echo {shlex.quote(host)} > /proc/sys/kernel/hostname"]
    if not is_same_kernel:
        steps += [
            'id=$(mktemp); cat /proc/sys/kernel/random/uuid > "$id"',
            f'mount --bind "$id" {_BOOT_ID}',
        ]
    pids = ["--pid", "--fork", "--kill-child", "--mount-proc"] * has_own_pids
    script = "; ".join([*steps, 'exec "$@"'])
    return ["unshare", "--uts", "--mount", *pids, "sh", "-ec", script, "sh"]
