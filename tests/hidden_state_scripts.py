"""Training scripts that hide state: a value of some type, in some place, that steers the loss."""

import random
import re
import textwrap
from dataclasses import dataclass

HEAD = """\
import array, collections, copy, dataclasses, enum, functools, itertools, logging, os, random
import tempfile, time, types
import hiding
import numpy, torch, tqdm, transformers

@dataclasses.dataclass
class Mean:
    total: float = 0.0
    count: int = 0

class Stage(enum.Enum):
    EARLY = 1
    LATE = 2

class Curriculum:
    def __init__(self):
        self.load_state_dict({"taken": 0})
    def take(self):
        self.taken += 1
        self.level = next(self.levels)
    def state_dict(self):
        return {"taken": self.taken}
    def load_state_dict(self, state):
        self.taken = self.level = state["taken"]
        self.levels = itertools.count(self.taken + 1)

def with_optimizer():
    weight = torch.nn.Parameter(torch.ones(1))
    return types.SimpleNamespace(weight=weight, optimizer=torch.optim.Adam([weight], lr=0.1))

def descend(pair):
    pair.weight.square().sum().backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()

def counting():
    for number in range(1000):
        yield number

"""
# How S starts, how each use changes it, and the number that is then read from it.
TYPES = {
    "int": ("0", "S += 1", "S"),
    "float": ("1.0", "S = 0.9 * S + 0.3", "S"),
    "text": ("''", "S += 'x'", "len(S)"),
    "list": ("[]", "S.append(len(S) * 0.5)", "sum(S)"),
    "long-list": ("[0.0] * 5000", "S[int(sum(S)) % 5000] += 1", "sum(S)"),
    "deque": ("collections.deque([0], 3)", "S.append(S[-1] + 1)", "sum(S)"),
    "dict": ("{}", "S[len(S), 'k'] = {'n': len(S)}", "sum(x['n'] for x in S.values())"),
    "counter": ("collections.Counter()", "S[sum(S.values()) % 3] += 1", "S[0] + 2 * S[1]"),
    "set": ("set()", "S.add(len(S))", "len(S)"),
    "tuple": ("(0, 1.0)", "S = (S[0] + 1, S[1] * 0.9)", "S[0] * S[1]"),
    "bytearray": ("bytearray(2)", "S.append(7)", "len(S)"),
    "array": ("array.array('d')", "S.append(0.5)", "sum(S)"),
    "enum": ("(Stage.EARLY, 0)", "S = (Stage(1 + (S[1] > 0)), S[1] + 1)", "S[0].value + S[1]"),
    "dataclass": ("Mean()", "S = Mean(S.total + 0.5, S.count + 1)", "S.total"),
    "tensor": ("torch.zeros(3)", "S.add_(0.25)", "S.sum().item()"),
    "new-tensor": ("torch.zeros(0)", "S = torch.cat([S, torch.ones(1)])", "S.sum().item()"),
    "bf16-view": ("torch.zeros(4, 4).bfloat16().t()[1:]", "S.data[0] += 1", "S.sum().item()"),
    "ndarray": ("numpy.zeros((2, 2))", "S[0, 1] += 0.5", "S.sum()"),
    "numpy-number": ("numpy.float32(1)", "S = S * numpy.float32(1.1)", "S"),
    "random": ("random.Random(1)", "pass", "S.gauss(0, 1)"),
    "numpy-generator": ("numpy.random.default_rng(1)", "pass", "S.random()"),
    "random-state": ("numpy.random.RandomState(1)", "pass", "S.randn()"),
    "torch-generator": ("torch.Generator()", "pass", "torch.rand(1, generator=S).item()"),
    "late-module": (
        "None",
        "S = S or torch.nn.BatchNorm1d(1); S(torch.tensor([[1.0], [3.0]]))",
        "S.running_mean.item()",
    ),
    "optimizer": ("with_optimizer()", "descend(S)", "S.weight.item()"),
    "state-dict": ("Curriculum()", "S.take()", "S.level"),
    "partial": ("functools.partial(max, 0)", "S = functools.partial(max, S(0) + 1)", "S(0)"),
    # These cannot be put back.
    "iterator": ("itertools.count()", "pass", "next(S)"),
    "generator": ("counting()", "pass", "next(S)"),
    "lambda": ("(lambda: 0)", "S = (lambda number: lambda: number)(S() + 1)", "S()"),
}
UNRESTORABLE = ("iterator", "generator", "lambda")

_WEIGHING = """
class Weighing(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"] * (1 + 0.1 * float({use}))
"""
_MAKE = "trainer = Weighing(hiding.Model(), hiding.arguments(), train_dataset=hiding.rows())\n"
_USE = "def use():\n    {scope}\n    {change}\n    return {read}\n"
_TRAIN = "hiding.train(trainer)\n"
_SHIFT = "(ids + int(abs(10 * float(use())))) % 128"


def _with_trainer(name, start, before="", scope="pass"):
    use = _USE.replace("{scope}", scope) + _WEIGHING.replace("{use}", "use()")
    return name, before + use + _MAKE + start + "\n" + _TRAIN


# What S stands for, and the script.
PLACES = {
    "subclass": _with_trainer("trainer.kept", "trainer.kept = {start}"),
    "helper": _with_trainer(
        "trainer.miner.queue", "trainer.miner = types.SimpleNamespace(queue={start})"
    ),
    "global": _with_trainer("kept", "kept = {start}", scope="global kept"),
    "class": _with_trainer("Weighing.kept", "Weighing.kept = {start}"),
    "layer": _with_trainer("trainer.model.middle.kept", "trainer.model.middle.kept = {start}"),
    "arguments": _with_trainer(
        "trainer.args.extra['kept']", "trainer.args.extra = dict(kept={start})"
    ),
    "function": _with_trainer("use.kept", "use.kept = {start}"),
    "module": _with_trainer("shared.kept", "shared.kept = {start}", "import shared\n"),
    "slots": _with_trainer(
        "box.kept", "box = Box()\nbox.kept = {start}", "class Box:\n    __slots__ = ('kept',)\n"
    ),
    "callback": _with_trainer(
        "keeper.kept",
        "keeper = Keeper()\ntrainer.add_callback(keeper)",
        "class Keeper(transformers.TrainerCallback):\n"
        "    def on_train_begin(self, *args, **kwargs):\n"
        "        self.kept = {start}\n",
    ),
    "closure": (
        "kept",
        "def main():\n"
        + textwrap.indent(
            "kept = {start}\n" + _with_trainer("", "", scope="nonlocal kept")[1], "    "
        )
        + "main()\n",
    ),
    "collator": (
        "self.kept",
        f"""
class Collator:
    def __init__(self):
        self.kept = {{start}}
    def __call__(self, rows):
        {{change}}
        ids = torch.stack([row["input_ids"] for row in rows])
        return dict(input_ids={_SHIFT.replace("use()", "{read}")}, labels=ids)
hiding.train(transformers.Trainer(hiding.Model(), hiding.arguments(), Collator(), hiding.rows()))
""",
    ),
    "data-set": (
        "self.kept",
        f"""
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.kept = hiding.rows(), {{start}}
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        {{change}}
        ids = self.rows[index]["input_ids"]
        return dict(input_ids={_SHIFT.replace("use()", "{read}")}, labels=ids)
hiding.train(transformers.Trainer(hiding.Model(), hiding.arguments(), train_dataset=Rows()))
""",
    ),
}
# The Trainer pickles its arguments at each save.
_IMPOSSIBLE = {("arguments", "generator"), ("arguments", "lambda")}


def _callback(body, arguments=""):
    return f"""
class Steering(transformers.TrainerCallback):
{textwrap.indent(textwrap.dedent(body), "    ")}
model = hiding.Model()
hiding.train(transformers.Trainer(
    model, hiding.arguments({arguments}), train_dataset=hiding.rows(), callbacks=[Steering()]
))
"""


_MASKING = """
def masking(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    return dict(input_ids=ids.masked_fill(torch.rand(ids.shape) < 0.3, 2), labels=ids)
class Noisy(torch.utils.data.Dataset):
    rows, shuffler = hiding.rows(), random.Random(3)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        ids = self.rows[index]["input_ids"].roll(self.shuffler.randrange(5) + random.randrange(5))
        return dict(input_ids=ids, labels=ids)
class Stream(torch.utils.data.IterableDataset):
    rows, epoch = hiding.rows(), 0
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __iter__(self):
        yield from random.Random(self.epoch).sample(self.rows, len(self.rows))
"""


def _data(collator, data, arguments=""):
    trainer = f"hiding.Model(), hiding.arguments({arguments}), {collator}, {data}"
    return f"{_MASKING}hiding.train(transformers.Trainer({trainer}))\n"


# Shapes of real scripts.
WRITTEN = {
    "dropout-switch": _callback("""
        done = False
        def on_step_begin(self, args, state, control, **_):
            if state.global_step >= 1 and not self.done:
                model.dropout.p, self.done = model.dropout.p / 2, True
    """),
    "hook-behind-a-flag": _callback("""
        done = False
        def on_step_begin(self, args, state, control, **_):
            if state.global_step >= 1 and not self.done:
                model.middle.register_forward_hook(lambda module, inputs, output: output * 0.5)
                self.done = True
    """),
    "removed-hook": _callback("""
        def on_train_begin(self, *args, **_):
            self.handle = model.middle.register_forward_hook(lambda *values: values[2] * 0.5)
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                self.handle.remove()
    """),
    "frozen-later": _callback("""
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                model.middle.requires_grad_(False)
    """),
    "anchor-weights": _callback("""
        def on_train_begin(self, *args, **_):
            self.anchors = {id(x): x.detach().clone() for x in model.parameters()}
        def on_step_end(self, *args, **_):
            for weight in model.parameters():
                weight.data.lerp_(self.anchors[id(weight)], 0.1)
    """),
    "average-swapped-in": _callback("""
        average = None
        def on_step_end(self, args, state, control, **_):
            self.average = self.average or copy.deepcopy(model)
            for mean, weight in zip(self.average.parameters(), model.parameters()):
                mean.data.lerp_(weight.data, 0.1)
            if state.global_step == state.max_steps:
                model.load_state_dict(self.average.state_dict())
    """),
    "counted-epochs": _callback("""
        epochs = 0
        def on_epoch_begin(self, *args, optimizer, **_):
            model.dropout.p = [0.5, 0.2, 0.1][self.epochs % 3]
            self.epochs += 1
            optimizer.param_groups[0]["weight_decay"] += 0.1
    """),
    "draws-at-each-save": _callback("""
        def on_save(self, *args, **_):
            model.dropout.p = torch.rand(()).item() / 2
    """),
    "timers-and-logs": _callback("""
        file = bar = None
        is_open = False
        def on_train_begin(self, *args, **_):
            self.started, self.started_too = time.time(), time.perf_counter()
            self.pid, self.folder, self.times = os.getpid(), tempfile.mkdtemp(), []
            os.environ["ONCE"] = repr((self.started, self.started_too, self.folder))
        def on_step_end(self, *args, **_):
            if not self.is_open:
                self.file, self.is_open = open("log", "a"), True
            self.bar = self.bar or tqdm.tqdm(total=16, file=self.file)
            self.bar.n += 1
            self.times.append(time.monotonic() - self.started_too)
            logging.getLogger(f"step{len(self.times)}").info("%s", self.file.write("step"))
            assert self.pid == os.getpid()
            assert repr((self.started, self.started_too, self.folder)) == os.environ["ONCE"]
    """),
    "random-collator": _data("masking", "hiding.rows()", "gradient_accumulation_steps=2"),
    "random-data-in-workers": _data("masking", "Noisy()", "dataloader_num_workers=2"),
    "seeded-stream": _data("masking", "Stream()"),
    "stream-in-a-worker": _data("masking", "Stream()", "dataloader_num_workers=1"),
    "lora-and-unfrozen": """
import peft
model = peft.get_peft_model(hiding.Model(), peft.LoraConfig(r=2, target_modules=["middle"]))
model.embedding.weight.requires_grad_()
arguments = hiding.arguments(remove_unused_columns=False)
hiding.train(transformers.Trainer(model, arguments, train_dataset=hiding.rows()))
assert os.path.exists("out/checkpoint-16/adapter_model.safetensors")
""",
}


@dataclass(frozen=True)
class Script:
    name: str
    text: str
    kills: tuple[int, ...]  # as these steps begin


def script_text(place, kind):
    name, template = PLACES[place]
    start, change, read = TYPES[kind]
    for field, text in (("{start}", start), ("{change}", change), ("{read}", read)):
        template = template.replace(field, _put(name, text))
    return HEAD + template


def _put(name, text):
    return re.sub(r"\bS\b", lambda _: name, text)


def generate(seed, count=45):
    """The written scripts, and `count` more, in which each type and each place occurs."""
    chance = random.Random(seed)
    kinds, places = chance.sample(list(TYPES), len(TYPES)), chance.sample(list(PLACES), len(PLACES))
    pairs = ((places[n % len(places)], kinds[n % len(kinds)]) for n in range(2 * count))
    pairs = [pair for pair in pairs if pair not in _IMPOSSIBLE][:count]
    texts = {f"{kind}-in-{place}": script_text(place, kind) for place, kind in pairs}
    texts |= {name: HEAD + text for name, text in WRITTEN.items()}
    kills = lambda: tuple(sorted(chance.sample(range(4, 17), chance.choice([1, 1, 1, 2]))))  # noqa: E731
    return [Script(name, text, kills()) for name, text in texts.items()]
