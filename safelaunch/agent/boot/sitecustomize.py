"""The agent's way into an interpreter that lacks our .pth file. Any Python may run this."""

import os
import sys


def _start_agent(package_folder: str) -> None:
    import importlib.util

    if "safelaunch" not in sys.modules:
        # By path: our site-packages must not come onto another environment's sys.path.
        init_file = os.path.join(package_folder, "__init__.py")
        spec = importlib.util.spec_from_file_location("safelaunch", init_file)
        if spec is None:
            return
        sys.modules["safelaunch"] = importlib.util.module_from_spec(spec)
    from safelaunch.agent.start import start

    start()


def _chain_to_users_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
try:
    if sys.hexversion >= 0x030A0000 and "SAFELAUNCH_RUNTIME_DIR" in os.environ:
        _start_agent(os.path.dirname(os.path.dirname(_folder)))
finally:
    _chain_to_users_sitecustomize()
