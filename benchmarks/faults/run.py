"""The faults, in episodes. After each, every client has to earn a new receipt."""

import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import closing

import psutil
import torch
from safetensors.torch import load_file

from benchmarks.faults.ledger import UPLOAD_BYTES, Ledger, audit, take_part, tally
from benchmarks.faults.network import SERVER
from tests.harness import PATIENCE, wait_for
from trisafed.cli.main import main
from trisafed.server.export import export
from trisafed.server.storage.database import Database

# The default preset, but for what would blur the tally, or let a transfer fit one chunk.
_SETTINGS = (
    "--set=averaging.decay=0",
    "--set=optimizer.momentum=0",
    "--set=wire.upload=lossless",
    "--set=wire.download=lossless",
)
_LOSS_PERCENT = (2, 5, 10, 20)
_HITS = ("server kills mid-upload", "client kills mid-upload", "server kills mid-snapshot")


class FaultRun:
    def __init__(self, lab, network, clients, seed):
        self._lab, self._network, self._random = lab, network, random.Random(seed)
        self._state = lab.folder / "state"
        self._ledgers = {n: Ledger(lab.folder / f"{n}.ledger") for n in range(1, clients + 1)}
        self._hosts = {}
        self.counts = Counter()
        self._start_server()
        self._hosts[SERVER].wait_for_log("listening on")
        for number in self._ledgers:
            invite = lab.folder / f"{number}.invite"
            lab.run("invite", f"client-{number}", "--state", self._state, "--out", invite).result()
            self._start_client(number)
        self._recover()

    def kill(self, kills):
        """At least so many, and until each kind of aimed kill has hit."""
        aimed = [self._server_mid_upload, self._client_mid_upload, self._server_mid_snapshot]
        blind = [self._server_any_time, self._server_twice, *[self._client_any_time] * 2]
        while self.counts["kills"] < kills or not all(self.counts[hit] for hit in _HITS):
            assert self.counts["kills"] < kills + 100, "the aimed kills keep missing"
            episodes = [*aimed, *blind, self._partition, self._packet_loss]
            for episode in self._random.sample(episodes, len(episodes)):
                episode()
                self._recover()

    def cut_transfers(self, seconds):
        """One client's link drops in an upload, and another's in a download."""
        network, (uploader, downloader, *_) = self._network, self._ledgers
        network.cut_after(SERVER, uploader, UPLOAD_BYTES // 2)
        network.cut_after(downloader, SERVER, UPLOAD_BYTES // 8)
        self._kill(downloader)  # its next process needs the whole model
        wait_for(lambda: network.dropped(SERVER) and network.dropped(downloader))
        network.partition(uploader)
        network.partition(downloader)
        time.sleep(seconds)
        upload, downloading = self._ledgers[uploader].pending(), self._hosts[downloader].log
        self._recover()
        self.counts["uploads cut and then receipted"] += bool(upload and upload.receipt)
        self.counts["downloads cut and then trained on"] += (
            "joined" in downloading and "counts in round" not in downloading
        )

    def finish(self):
        """End the run, which closes its open round. Returns the audit."""
        self._hosts[SERVER].kill()
        self._start_server("--rounds", 1, "--keep-serving")
        finals = [self._hosts[number].result() for number in self._ledgers]
        self._hosts[SERVER].signal(signal.SIGTERM)
        self._hosts[SERVER].result()
        export(self._state, self._lab.folder / "final.safetensors")
        weights = load_file(self._lab.folder / "final.safetensors")["tally"]
        rounds = self._rounds()
        entries = [entry for ledger in self._ledgers.values() for entry in ledger.entries()]
        self.counts["rounds"] = len(rounds)
        self.counts["receipts"] = sum(entry.receipt is True for entry in entries)
        self.counts["submits cut off by a kill"] = sum(entry.receipt is None for entry in entries)
        for process in self._lab.processes:
            for reason in re.findall("the update was not counted: (.*)", process.log):
                self.counts[f"submits refused: {reason}"] += 1
        return audit(entries, rounds, weights) | {
            "clients with another final model": sum(not torch.equal(w, weights) for w in finals),
            "uploads left on disk": len(list(self._state.glob("uploads/*"))),
        }

    # Episodes. An aimed kill counts as a hit by what lies on the disk once the process is dead.

    def _server_any_time(self):
        time.sleep(self._random.uniform(0, 0.3))
        self._kill(SERVER)

    def _server_twice(self):
        self._kill(SERVER)
        time.sleep(self._random.uniform(0, 0.1))
        self.counts["server kills while starting"] += "listening" not in self._hosts[SERVER].log
        self._kill(SERVER)

    def _client_any_time(self):
        time.sleep(self._random.uniform(0, 0.3))
        self._kill(self._any_client())

    def _server_mid_upload(self):
        self._kill_at(SERVER, self._partial_uploads)
        self.counts["server kills mid-upload"] += bool(self._partial_uploads())
        self._replace(SERVER)

    def _server_mid_snapshot(self):
        self._kill_at(SERVER, self._has_draft_snapshot)
        self.counts["server kills mid-snapshot"] += self._has_draft_snapshot()
        self._replace(SERVER)

    def _client_mid_upload(self):
        ledger = self._ledgers[client := self._any_client()]

        def is_uploading():
            time.sleep(0.05)  # what it has sent already drains from the kernel's buffers
            return (entry := ledger.pending()) and entry.task in self._partial_uploads()

        self._kill_at(client, is_uploading, cue=ledger.pending)
        task = ledger.entries()[-1].task
        self._replace(client)
        self._recover()  # by when it would be in a closed round, had the rest arrived after all
        counted = (share["task"] for record in self._rounds() for share in record["shares"])
        self.counts["client kills mid-upload"] += task not in counted

    def _partition(self):
        if self._network.has_links:
            self.counts["partitions"] += 1
            self._impair(self._network.partition)

    def _packet_loss(self):
        if self._network.has_links:
            self.counts["spells of packet loss"] += 1
            percent = self._random.choice(_LOSS_PERCENT)
            self._impair(lambda client: self._network.lose_packets(client, percent))

    def _impair(self, impair):
        """Half of the time, a process also dies behind the bad link."""
        clients = list(self._ledgers)
        chosen = self._random.sample(clients, self._random.randint(1, len(clients)))
        for client in chosen:
            impair(client)
        time.sleep(self._random.uniform(0.2, 1))
        if (victim := self._random.choice([SERVER, chosen[0], None, None])) is not None:
            self.counts["kills behind a bad link"] += 1
            self._kill(victim)
        time.sleep(self._random.uniform(0.2, 1))

    def _rounds(self):
        with closing(Database(self._state)) as database:
            return database.rounds()

    def _any_client(self):
        return self._random.choice(list(self._ledgers))

    def _partial_uploads(self):
        return {int(path.name.partition("-")[0]) for path in self._state.glob("uploads/*.part")}

    def _has_draft_snapshot(self):
        return any(self._state.glob("models/.snapshot-*"))

    def _kill_at(self, host, evidence, cue=None):
        """A frozen process can be looked at in peace, and is let go if the moment has passed."""
        process, deadline = self._hosts[host], time.monotonic() + PATIENCE
        while True:
            assert time.monotonic() < deadline, f"hang: waited in vain for {evidence.__name__}"
            if (cue or evidence)():
                process.freeze()
                wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
                if evidence():
                    break
                process.signal(signal.SIGCONT)
            time.sleep(random.uniform(0, 0.004))
        process.kill()

    def _kill(self, host):
        self._hosts[host].kill()
        self._replace(host)

    def _replace(self, host):
        dead = self._hosts[host]
        assert dead.wait() == -signal.SIGKILL, f"it had died by itself:\n{dead.log}"
        assert "Traceback" not in dead.log, dead.log
        self.counts.update(["kills", "server kills" if host == SERVER else "client kills"])
        if host == SERVER:
            self._start_server()
        else:
            self._start_client(host)

    def _recover(self):
        self.counts["packets dropped"] += self._network.heal()
        # A receipt that was on its way before the fault would prove nothing.
        goals = {number: ledger.receipts() + 2 for number, ledger in self._ledgers.items()}
        deadline = time.monotonic() + PATIENCE
        while late := [n for n, goal in goals.items() if self._ledgers[n].receipts() < goal]:
            for process in self._hosts.values():
                assert process.is_alive, f"it died by itself:\n{process.log}"
            assert time.monotonic() < deadline, f"hang: no receipt for clients {late}"
            time.sleep(0.02)

    def _start_server(self, *flags):
        network, model = self._network, f"{tally.__module__}:{tally.__name__}"
        arguments = ["--model", model, "--state", self._state, "--listen", network.server_address]

        def job():
            network.enter(SERVER)
            sys.argv = ["trisafed", "server", *map(str, (*arguments, *_SETTINGS, *flags))]
            main()

        self._hosts[SERVER] = self._lab.spawn(job, "server")

    def _start_client(self, number):
        network, folder, clients = self._network, self._lab.folder, len(self._ledgers)

        def job():
            network.enter(number)
            invite, ledger = folder / f"{number}.invite", folder / f"{number}.ledger"
            return take_part(invite, ledger, number, clients)

        self._hosts[number] = self._lab.spawn(job, f"client-{number}")
