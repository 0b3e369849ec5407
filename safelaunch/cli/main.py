"""The entry point: picks the command, and turns expected failures into lines."""

import atexit
import gc
import os
import shutil
import signal
import sys
from collections.abc import Sequence

from safelaunch.cli import console
from safelaunch.errors import SafelaunchError, UsageError
from safelaunch.job.split import HelpWanted
from safelaunch.settings import FIELDS, flag_of, resolve_settings

_USAGE = """\
usage: safelaunch [launch] [FLAGS] SCRIPT [SCRIPT ARGS]       run, in place of `accelerate launch`
       safelaunch plan [--json] [FLAGS] SCRIPT [SCRIPT ARGS]  say whether the job fits in host RAM
       safelaunch status [--json] [--all] [RUN]               say what the runs here are doing
       safelaunch save [RUN]                                  save now, and go on
       safelaunch stop [RUN]                                  save and stop, to continue later
       safelaunch clean [--dry-run] [RUN]                     free what is kept for finished runs
       safelaunch checkpoints [--json] [--deep] DIR           say which checkpoints are good
       safelaunch report [--json | --html FILE] [RUN]         say what happened in a run
       safelaunch doctor [--json] [--quick | --self-test]     check this machine, or resumes on it

FLAGS are the launcher's own (see `accelerate launch --help`), mixed with these. Each of these can
also be a SAFELAUNCH_* variable, or a line in the settings file.
"""


def _help() -> str:
    rows = [
        (f"{flag_of(name)} {about['value_name']}", about["about"]) for name, about in FIELDS.items()
    ]
    width = max(len(flag) for flag, _ in rows)
    return "\n".join([_USAGE, *(f"  {flag:<{width}}  {about}" for flag, about in rows)])


def _launch(argv: Sequence[str]) -> int:
    if sys.platform != "linux":
        from safelaunch.cli.pass_through import pass_through

        return pass_through(argv)
    from safelaunch.cli.launch import launch
    from safelaunch.cli.request import read_request

    request = read_request(argv)
    if request.settings.swap_file:
        from safelaunch.memory.swap import check_swap_file

        check_swap_file(request.settings)  # before the launch is in any journal
    return launch(request)


def _is_a_script(name: str) -> bool:
    """Whether `safelaunch NAME` has something to launch. Python runs a folder by its `__main__`."""
    mains = (os.path.join(name, each) for each in ("__main__.py", "__main__.pyc"))
    is_script = any(map(os.path.isfile, mains)) if os.path.isdir(name) else os.path.exists(name)
    is_program = shutil.which(name) is not None
    if is_script == is_program:
        return is_script
    return is_program if resolve_settings({}, os.environ).launcher == "none" else is_script


def _run(argv: Sequence[str]) -> int:
    match argv:
        case ["status" | "save" | "stop" | "clean" as name, *_] if _is_a_script(name):
            return _launch(argv)
        case ["status", *rest]:
            from safelaunch.cli.status import show_status

            return show_status(rest)
        case ["save", *rest]:
            from safelaunch.cli.save import save

            return save(rest)
        case ["stop", *rest]:
            from safelaunch.cli.stop import stop

            return stop(rest)
        case ["clean", *rest]:
            from safelaunch.cli.clean import clean

            return clean(rest)
        case ["checkpoints", *rest]:
            from safelaunch.cli.checkpoints import show_checkpoints

            return show_checkpoints(rest)
        case ["report", *rest]:
            from safelaunch.cli.report import show_report

            return show_report(rest)
        case ["doctor", *rest]:
            from safelaunch.cli.doctor import show_doctor

            return show_doctor(rest)
        case ["--version"]:
            from importlib.metadata import version

            print(f"safelaunch {version('safelaunch')}")
            return 0
        case ["plan", *rest]:
            from safelaunch.cli.plan import plan_command

            return plan_command(rest)
        case ["launch", *rest]:
            return _launch(rest)
    return _launch(argv)


def main() -> int:
    gc.set_threshold(50_000)  # start-up makes many objects and no garbage
    atexit.register(gc.freeze)  # nor is a last collection worth its time
    try:
        try:
            os.getcwd()
        except OSError as error:
            raise UsageError("the working directory no longer exists") from error
        return _run(sys.argv[1:])
    except HelpWanted:
        print(_help())
        return 0
    except SafelaunchError as error:
        console.write(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `safelaunch plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + 13
