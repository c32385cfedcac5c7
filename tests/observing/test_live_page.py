"""One page, kept open in Chromium through all that can happen to a live run."""

import queue
import re
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import grpc
import pytest
from playwright.sync_api import expect

from tests.harness import PATIENCE, ROOT, wait_for
from tests.models import adding, three
from tests.raw_client import RawClient
from tests.watching import dashboard_of, url_of, view
from trisafed.cli.status import render_status
from trisafed.common.proto import federation_pb2 as pb
from trisafed.server.observing.record import read
from trisafed.server.steering import give_order

# As browsers treat a tab in the background, at their harshest.
HIDE = """() => {
    Object.defineProperty(document, "hidden", { value: true });
    window.setTimeout = () => 0;
    document.dispatchEvent(new Event("visibilitychange"));
}"""


class Site(RawClient):
    """It does what the test says when the test says so, and answers probes meanwhile."""

    def __init__(self, server, name="a", evaluates=False):
        super().__init__(server.address, name, three(), evaluates=evaluates)
        self._server = server
        self._inbox = {kind: queue.SimpleQueue() for kind in ("task", "evaluate", "finish")}
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with suppress(grpc.RpcError):
            for message in map(pb.ServerMessage.FromString, self._stream):
                if message.HasField("probe"):
                    self.send(probe=pb.Probe())
                for kind in filter(message.HasField, self._inbox):
                    self._inbox[kind].put(getattr(message, kind))

    def take(self, kind):
        return self._inbox[kind].get(timeout=PATIENCE)

    def task(self):
        return self.take("task")

    def score(self, *accuracies):
        """A round for each."""
        for accuracy in accuracies:
            self.push(self.chunks(self.task()))
            self.answer(accuracy)

    def answer(self, accuracy):
        number = self.take("evaluate").round
        self.send(score=pb.Score(round=number, examples=1000, metrics={"accuracy": accuracy}))
        self._server.wait_for_log(f"score of round {number} ")


def says(page, title, words=""):
    expect(page.locator("#title")).to_have_text(title)
    expect(page.locator("#verdict")).to_contain_text(words)
    assert "`" not in page.inner_text("body")


def clock(server):
    with read(server.state) as record:
        return record.now


def rounds_of_uploads(page):
    """For each bar, how many rounds' lines lie to its left."""

    def places(query, name):
        script = f"all => all.map(each => +each.getAttribute('{name}'))"
        return page.locator(f"#timeline {query}").evaluate_all(script)

    lines = places("line", "x1")
    return [sum(at < x - 0.1 for at in lines) for x in places("rect.uploading", "x")]


def test_the_page_tells_the_truth_through_a_pause_a_roll_back_a_kill_and_the_end(lab, visit):
    server = lab.server(three, settings={"evaluation.every": 1})
    url, site = url_of(server), Site(server, evaluates=True)
    site.push(site.chunks(site.task()))
    page = visit(url)
    says(page, "Too early to tell", "No score has come yet.")
    site.answer(0.5)
    site.score(0.66, 0.72, 0.78, 0.82, 0.85)
    says(page, "Improving")
    expect(page.locator("#rounds tbody tr").first).to_contain_text("all answered")

    give_order(server.state, "pause")
    paused = clock(server)
    says(page, "Paused", "trisafed resume")
    wait_for(lambda: clock(server) > paused + 1)
    site.task()  # which is dropped
    give_order(server.state, "rollback", 2)
    says(page, "Paused", "Round 7 went back to round 2.")
    expect(page.locator("#tiles .card").first).to_contain_text("66%round 2")
    site.answer(0.66)
    give_order(server.state, "resume")
    site.score(0.68)
    says(page, "Too early to tell", "The accuracy is 68.0%.")
    site.score(0.7, 0.72, 0.74)
    says(page, "Improving", "from about 69.0% to 73.0% since round 8.")
    expect(page.locator("#timeline rect.uploading")).to_have_count(10)
    assert rounds_of_uploads(page) == [0, 1, 2, 3, 4, 5, 7, 8, 9, 10]
    expect(page.locator("#timeline rect.paused").first).to_contain_text("paused for")

    server.freeze()
    page.locator("#connection:not(.live)").wait_for(state="attached")
    assert page.text_content("#connection") == "no answer"  # long before the request is given up
    says(page, "No answer")
    server.kill()
    says(page, "Offline", 'Its last word was "Improving", after round 11.')
    server = server.restart()
    says(page, "Resuming")
    site = Site(server, evaluates=True)
    site.score(0.9, 0.3, 0.2)
    says(page, "Getting worse", "to 20.0%")
    says(page, "Getting worse", "If the run ended now, it would deliver the model of round 12")

    hidden = visit(url)
    says(hidden, "Getting worse")
    with hidden.expect_request(re.compile("wait=10")):
        hidden.evaluate(HIDE)
    give_order(server.state, "stop")
    site.take("finish")
    site.close()
    assert server.wait() == 0
    expect(page.locator("#connection")).to_have_text("closed")
    for each in (page, hidden):
        says(
            each, "Finished", "The delivered model is that of round 12 of 14, with accuracy 90.0%."
        )
        expect(each.locator("#tiles .card").first).to_contain_text("90%round 12, delivered")
        expect(each.locator(".offline, .outdated")).to_have_count(0)
    assert re.search("delivered +the model of round 12", render_status(server.status()))


def test_refused_updates_stall_the_run_and_the_table_can_be_used_while_it_is_live(lab, visit):
    server = lab.server(three, "--min-clients", 2)
    quick, slow = Site(server, "quick"), Site(server, "slow")
    for client in (quick, slow):
        assert "NaN" in client.refusal(client.chunks(client.task(), float("nan")))
    page = visit(url_of(server))
    says(page, "Stalled", "The last update of quick, slow was refused: tensor 'w' holds NaN")
    expect(page.locator("#verdict")).to_contain_text("Another train.lr takes a new run")
    assert "quick, slow was refused: tensor 'w'" in render_status(server.status())
    expect(page.locator("#clients .error").first).to_have_text(
        re.compile(r"\d\d:\d\d:\d\d: tensor")
    )

    server = server.restart("--set", "schedule.quorum=2")
    quick, slow = Site(server, "quick"), Site(server, "slow")

    def play_round(first, second):
        tasks = first.task(), second.task()
        number = first.push(first.chunks(tasks[0]))
        began = clock(server)
        wait_for(lambda: clock(server) > began + 0.1)
        second.push(second.chunks(tasks[1]))
        for name in ("quick", "slow"):
            server.wait_for_client(name, updates=number)
        expect(page.locator("#rounds td").first).to_have_text(str(number))

    play_round(quick, slow)
    expect(page.locator("#clients tbody tr", has_text="since recovered")).to_have_count(2)
    # The table changes between the press and the release, and under the keyboard's focus.
    heading, names = page.locator("[data-sort=task_seconds]"), page.locator("#clients td.name")
    heading.hover()
    page.mouse.down()
    play_round(quick, slow)
    page.mouse.up()
    expect(names).to_have_text(["slow", "quick"])
    play_round(slow, quick)
    expect(page.locator("#sort-again")).to_be_visible()
    expect(names).to_have_text(["slow", "quick"])
    expect(heading).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Task time")
    expect(page.locator("#sort-again")).to_be_hidden()
    expect(names).to_have_text(["slow", "quick"])
    page.keyboard.press("Tab")
    expect(page.locator("[data-sort=speed]")).to_be_focused()
    rows = view(url_of(server), "sort=speed")["clients"]["rows"]
    assert [row["name"] for row in rows] == ["quick", "slow"]


def test_a_frozen_server_is_not_live_to_those_who_read_its_folder(lab, visit):
    server = lab.server(three)
    wait_for(lambda: server.address and server.status()["awaiting"])
    server.freeze()
    page = visit(dashboard_of(lab, server.state))
    expect(page.locator("#connection")).to_have_text("silent")
    assert "no sign of life" in render_status(server.status())
    server.signal(signal.SIGCONT)
    expect(page.locator("#connection")).to_have_text("live")


@pytest.fixture
def nginx(lab):
    """Starts it with the lines from the docs, and a login. Returns its address."""
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        pytest.skip("it needs nginx")
    lines = re.search("```nginx\n(.*?)```", (ROOT / "docs/observing.md").read_text(), re.DOTALL)[1]
    started = []

    def start(upstream):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (lab.folder / "users").write_text("me:{PLAIN}secret\n")
        (lab.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
            + "".join(f"{kind}_temp_path {kind};" for kind in temporary)
            + f"server {{ listen 127.0.0.1:{port}; auth_basic run; auth_basic_user_file users;"
            + lines.replace("127.0.0.1:8050", upstream)
            + f"location / {{ proxy_pass http://{upstream}; }} }} }}"
        )
        command = [program, "-p", lab.folder, "-c", lab.folder / "nginx.conf", "-e", "stderr"]
        started.append(subprocess.Popen(command))
        wait_for((lab.folder / "nginx.pid").exists)
        return f"127.0.0.1:{port}"

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_the_page_works_behind_nginx(lab, nginx, visit):
    server = lab.server(three, "--rounds", 3)
    url = urlsplit(url_of(server))
    proxy, login = nginx(url.netloc), {"username": "me", "password": "secret"}
    pages = [
        visit(f"http://{proxy}{path}?{url.query}", http_credentials=login)
        for path in ("/", "/trisafed")
    ]
    for page in pages:
        says(page, "Not started")
    server.kill()
    says(page, "Offline")
    expect(page.locator("#trouble")).to_contain_text("The server does not answer.")
    server = server.restart()
    for page in pages:
        says(page, "Not started")
    server.client("a", three, adding(1), evaluate=lambda _: (1, {"loss": 0.25}))
    assert server.wait() == 0
    for page in pages:
        says(page, "Finished", "round 3, with loss 0.25.")
