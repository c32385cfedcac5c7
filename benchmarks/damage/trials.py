"""What `export`, a server and `recover` make of a damaged folder. It signals its own process."""

import json
import logging
import os
import shutil
import signal
from collections import Counter
from contextlib import closing
from hashlib import sha256

from benchmarks.damage.changes import CHANGES
from benchmarks.damage.moments import SETTINGS, build
from trisafed.common.configuration import load_settings
from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import load_model_file
from trisafed.server.daemon import serve
from trisafed.server.export import export
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.run import Run
from trisafed.server.upkeep.commands import recover, verify

EXACT, REFUSED, LATER = "the exact model", "refused, naming the file", "a later whole state"
_NO_DATA = ("run.db-shm", "server.lock", "dashboard.token")


def _digest(tree):
    text = json.dumps(tree, sort_keys=True, default=lambda array: array.tobytes().hex())
    return sha256(text.encode()).hexdigest()


def _files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in _NO_DATA)
    return {path.relative_to(folder): sha256(path.read_bytes()).digest() for path in paths}


def _export(which):
    def exported(folder):
        out = folder.with_suffix(".safetensors")
        return export(folder, out, which), _digest(load_model_file(out, "numpy")[0])

    return exported


def _resume(folder):
    """The server stops at once, and so writes a snapshot of what it has in memory."""
    values = SETTINGS | {"server.state": folder, "server.listen": "127.0.0.1:0"}
    settings = load_settings(overrides=values)
    serve(settings, build(), on_ready=lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with closing(Database(folder, read_only=True)) as database:
        run = Run.load(Folder(folder), database)
        waiting = [(folder / "uploads" / u.file).read_bytes().hex() for _, u in run.state.buffer]
        best = (score := run.best_score()) and run.best_weights(score)
        model = [run.model.weights, run.model.state(), best, waiting]
        return run.state.version, _digest(model), len(database.rounds())


_USES = {"export": _export("last"), "export --best": _export("best"), "resume": _resume}


class Trials:
    def __init__(self, moments, work):
        logging.getLogger("trisafed").setLevel(logging.ERROR)
        self._moments, self._work = moments, work
        self.counts, self.failures = Counter(), []
        self._right, self._left = {}, {}
        for moment in moments:
            self._copy(moment)
            self._right[moment] = {use: job(work) for use, job in _USES.items()}
            self._left[moment] = _files(work).keys() & _files(moment).keys()

    def run(self, count, random):
        for number in range(count):
            moment, kind = random.choice(self._moments), list(CHANGES)[number % len(CHANGES)]
            self._copy(moment)
            name = CHANGES[kind](self._work, [m for m in self._moments if m != moment], random)
            outcomes = {"verify": self._verify(name)}
            outcomes |= {use: self._try(use, moment, name) for use in _USES}
            if outcomes["resume"] == REFUSED:
                outcomes["recover"] = self._recover()
            for use, outcome in outcomes.items():
                is_wrong = outcome.startswith("wrong") or (
                    (use, outcome, outcomes["resume"]) == ("verify", "sound", REFUSED)
                )
                self.counts[use, kind, "wrong" if is_wrong else outcome] += 1
                if is_wrong:
                    self.failures.append(f"{number}: {kind}, {moment.name}/{name}: {use} {outcome}")
        return self.counts, self.failures

    def _copy(self, moment):
        shutil.rmtree(self._work, ignore_errors=True)
        shutil.copytree(moment, self._work)

    def _try(self, use, moment, name):
        before = _files(self._work)
        try:
            result = _USES[use](self._work)
        except TrisaFedError as error:
            if _files(self._work) != before:
                return f"wrong: a refusal changed the folder: {error}"
            return REFUSED if _names(error, name) else f"wrong: the file is not named: {error}"
        except Exception as error:
            return f"wrong: {error!r}"
        after = _files(self._work)
        if use != "resume" and after != before:
            return "wrong: it changed the folder"
        if result == self._right[moment][use]:
            gone = (self._left[moment] & before.keys()) - after.keys()
            return f"wrong: it deleted {gone}" if gone else EXACT
        later = self._moments[self._moments.index(moment) + 1 :]
        if name.startswith("run.db") and any(result == self._right[m][use] for m in later):
            return LATER
        return "wrong: another model"

    def _verify(self, name):
        try:
            verify(self._work)
        except TrisaFedError as error:
            return "names the file" if _names(error, name) else f"wrong: {error}"
        except Exception as error:
            return f"wrong: {error!r}"
        return "sound"

    def _recover(self):
        before = Counter(_files(self._work).values())
        try:
            recover(self._work)
        except TrisaFedError as error:
            is_told = "cannot go on from what is left" in str(error)
            return "needs a backup" if is_told else f"wrong: {error}"
        except Exception as error:
            return f"wrong: {error!r}"
        if before - Counter(_files(self._work).values()):
            return "wrong: it deleted a file"
        try:
            verify(self._work)
            _resume(self._work)
        except Exception as error:
            return f"wrong: afterwards, {error!r}"
        return "goes on"


def _names(error, name):
    return name in str(error) or (name.startswith("mark-") and "mark-*" in str(error))
