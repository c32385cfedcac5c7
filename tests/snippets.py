"""The fenced blocks of the manual, and a reader who types their commands in on one machine."""

import os
import re
import shlex
import socket
import textwrap
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

from tests.harness import ROOT

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "examples/*.md")
    for path in sorted(ROOT.glob(pattern))
]


def blocks(page):
    """The language and the text of each."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.M | re.S)
    return [(language, textwrap.dedent(text)) for language, text in found]


class Block(NamedTuple):
    """The one block of a page that holds a phrase."""

    page: str
    phrase: str

    @property
    def text(self):
        found = [text for _, text in blocks(self.page) if self.phrase in text]
        assert len(found) == 1, f"{len(found)} blocks of {self.page} hold {self.phrase!r}"
        return found[0]

    @property
    def lines(self):
        return self.text.replace("\\\n", " ").splitlines()


class Reader(ExitStack):
    """The lab's folder stands for the root of each machine, and loopback for each host."""

    def __init__(self, lab):
        super().__init__()
        self.lab = lab
        self.address, self.dashboard = self._reserve(), self._reserve()

    def _reserve(self):
        """A port that is bound, but not listened on, goes to nobody who asks for any free one."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def here(self, text):
        text = re.sub(r"[\w.]+:50051", self.address, text)
        text = text.replace("127.0.0.1:8050", self.dashboard)
        return re.sub(r"(?<![\w.])/(?=(etc|srv|var)/)", f"{self.lab.folder}/", text)

    def write(self, name, text):
        path = self.lab.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.here(text))

    def start(self, line, more=""):
        """One `trisafed` command, with `more` flags, such as those that cut a run short."""
        words = shlex.split(self.here(line), comments=True) + shlex.split(more)
        at = words.index("trisafed")
        variables = dict(word.split("=") for word in words[:at])
        variables["TRISAFED_SERVER__LISTEN"] = self.address
        with patch.dict(os.environ, variables):
            process = self.lab.run(*words[at + 1 :])
        if words[at + 1] == "server":
            process.wait_for_log("listening on")
        return process

    def run(self, line, more=""):
        """What a command that succeeds prints."""
        (process := self.start(line, more)).result()
        return process.out
