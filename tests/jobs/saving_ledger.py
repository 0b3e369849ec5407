"""What a job has done to its files, and so what a plain launcher would have left of them."""

import json
import os
import zlib

NAME = "ledger"


def checksum(path):
    try:
        with open(path, "rb") as file:
            return zlib.crc32(file.read())
    except OSError:
        return None


def is_inside(path, folder):
    return path == folder or path.startswith(f"{folder}/")


class Ledger:
    def __init__(self, top):
        self.top = top
        self.attempts = 0
        self.has_saved = self.has_refused = False
        self.faults = []
        self.files = {}  # each one's checksum
        self.made = set()  # by the job's attempts
        self.folder = None  # of the save since the last step
        self.call = None  # the files of a save call that has not returned
        self.of_save = set()  # those of a save that the job had not moved on from
        self.rewritten = set()  # since the last step
        self.descriptor = os.open(f"{top}/{NAME}", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        with open(self.descriptor, closefd=False) as file:
            for line in file:
                self.apply(*json.loads(line))

    def note(self, *entry):
        os.write(self.descriptor, json.dumps(entry).encode() + b"\n")
        self.apply(*entry)

    def apply(self, kind, path=None, value=None, is_foreign=False):
        if kind == "write":
            if self.attempts:
                self.made.update({path} - self.files.keys())
            if not is_foreign:
                self.rewritten.update({path} & self.files.keys())
                if self.folder and is_inside(path, self.folder):
                    self.of_save.add(path)
                if self.call is not None:
                    self.call.add(path)
            self.files[path] = value
        elif kind == "remove":
            self.files.pop(path, None)
        elif kind == "rename":
            for old in [each for each in self.files if is_inside(each, path)]:
                self.files[new := value + old[len(path) :]] = self.files.pop(old)
                self.of_save.update([new] * (old in self.of_save))
                self.made.add(new)
        elif kind == "call":
            self.folder, self.call = path, set()
        elif kind == "return":
            self.call = None
        elif kind in ("step", "attempt"):
            self.has_saved |= kind == "step" and self.folder is not None
            self.attempts += kind == "attempt"
            self.folder, self.call, self.of_save, self.rewritten = None, None, set(), set()
        elif kind == "refuse":
            self.has_refused = True
        elif kind == "fault":
            self.faults.append(path)

    def begin_attempt(self):
        self.compare()
        self.note("attempt")

    def compare(self):
        """Notes each file that is not at its path as a fault, unless the promise allows that."""
        gone = {x: old for x, old in self.files.items() if checksum(f"{self.top}/{x}") != old}
        walk = os.walk(self.top) if gone else ()
        anywhere = {checksum(f"{top}/{name}") for top, _, names in walk for name in names}
        in_the_way = {x for x in self.rewritten if self.folder and is_inside(x, self.folder)}
        may_move = self.of_save | in_the_way | (self.made if self.has_refused else set())
        for path, old in gone.items():
            if path not in (self.call or ()) and not (path in may_move and old in anywhere):
                self.note("fault", f"{path} is {'moved' if old in anywhere else 'lost'}")
            self.note("remove", path)
