"""An engine that a script sets up itself, of which only its flags and its calls give a sign.

A guessed engine never leads to a refusal, and the plan does not say that such a job fits.
"""

import re

from safelaunch.job.options import Options
from safelaunch.job.policy import Engine
from safelaunch.job.script import Script

_ENGINE_WORD = re.compile(r"deepspeed|fsdp|(?<![a-z])zero_?(\d|stage|opt)|offload")
# Their values name a preset, as in `--strategy deepspeed_stage_3_offload`.
_CHOOSING_FLAG = re.compile(r"deepspeed$|strategy$|backend$|plugin$|engine$")
_STAGE = re.compile(r"(?:zero|deepspeed|ds)\w*?_?([0-3])(?!\d)")
_OFFLOAD = re.compile(r"(adam|optim\w*|cpu|\d)_?offload|offload(?:_optim|_adam|$)")
_PARAMETER_OFFLOAD = re.compile(r"param\w*_offload|offload_param")
_OFF = ("no", "none", "false", "null", "0")


def _signs_in_flags(options: Options) -> dict[str, str]:
    """Each as the user would write it, and as one word: `--zero_stage 3` is `zero_stage_3`."""
    signs = {}
    for key in options.names():
        value = options.word(key)
        if value is None or value in _OFF or (options.is_default(key) and not value.isdecimal()):
            continue
        word = key if value in ("yes", "true") else f"{key}_{value}".replace("-", "_")
        if _ENGINE_WORD.search(word if _CHOOSING_FLAG.search(key) else key):
            signs[f"--{key}" if word == key else f"--{key} {value}"] = word
    return signs


def _suggested(words: list[str], source: str) -> Engine:
    stage = next((int(found[1]) for word in words if (found := _STAGE.search(word))), 0)
    offload = "cpu" if any(map(_OFFLOAD.search, words)) else None
    if not stage:
        return Engine()
    offloads_parameters = stage == 3 and any(map(_PARAMETER_OFFLOAD.search, words))
    return Engine(
        name="deepspeed",
        source=source,
        zero_stage=stage,
        optimizer_offload=offload,
        parameter_offload="cpu" if offloads_parameters else None,
        loads_sharded=None if stage == 3 else False,
        is_guess=True,
    )


def guess_engine(
    options: Options, script: Script, launcher: str, script_name: str
) -> tuple[Engine, str | None]:
    """For a job with no engine that we could read: the likeliest one, and the admission."""
    flags = _signs_in_flags(options)
    signs = [*flags, *script.engine_calls]
    if launcher == "deepspeed" and not (signs or script.uses_trainer):
        signs = ["DeepSpeed's launcher"]
    if not signs:
        return Engine(), None
    source = " ".join(flags)
    engine = _suggested(list(flags.values()), source)
    planned = f"ZeRO-{engine.zero_stage}" if engine.zero_stage else "none"
    planned += " with offload" * bool(engine.optimizer_offload)
    return engine, (
        f"the DeepSpeed or FSDP settings that {script_name} works out"
        f" (it has {', '.join(signs)}): planned for {planned}"
    )
