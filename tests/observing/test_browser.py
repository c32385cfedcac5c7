"""The dashboard in a real Chromium."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.harness import PATIENCE, wait_for
from tests.models import adding, three
from tests.watching import dashboard_of, get, share, view, write_run


@pytest.mark.parametrize("silence", [1000, 3], ids=["while connected", "after the keepalive"])
def test_a_frozen_client_and_a_missing_quorum_are_named(lab, visit, silence):
    settings, ready = (
        {"schedule.quorum": 2, "limits.silence_seconds": silence},
        lab.folder / "ready",
    )
    server = lab.server(three, "--min-clients", 2, settings=settings)
    page = visit(server.wait_for_log(r"dashboard: (\S+)")[1])
    expect(page.locator("#title")).to_have_text("Not started")
    expect(page.locator("#awaiting")).to_contain_text("0 of the 2 needed to start")
    expect(page.locator("#clients")).to_contain_text("No client has joined yet")

    def freeze_in_round_4(task, model):
        if task.round == 4:
            ready.touch()
            wait_for(lambda: False)
        adding(1)(task, model)

    server.client("steady", three, adding(1))
    frozen = server.client("frozen", three, freeze_in_round_4)
    wait_for(ready.exists)
    frozen.freeze()

    def both_say(cause):
        quorum = "Round 4 lacks its quorum: 1 of 2 clients have sent an update"
        expect(page.locator("#verdict")).to_contain_text(re.compile(f"{quorum}.*{cause}"))
        status = lab.run("status", "--state", server.state)
        assert status.wait() == 0
        assert re.search(f"{quorum}.*\n.*{cause}", status.out), status.out

    if silence > PATIENCE:
        both_say("frozen is silent")
        expect(page.locator("#title")).to_have_text("Stalled")
        expect(page.locator("[data-client=frozen] rect.silent")).to_be_attached()
        frozen.signal(signal.SIGCONT)
        server.wait_for_client("frozen", state="late")
        both_say("frozen is late")
        return
    both_say("frozen is gone")
    expect(page.locator("#title")).to_have_text("Stalled")
    for state in ("training", "uploading", "gone"):
        expect(page.locator(f"[data-client=frozen] rect.{state}").first).to_be_attached()
    server.client("relief", three, adding(1))
    wait_for(lambda: server.status()["round"] > 4)
    expect(page.locator("#verdict")).not_to_contain_text("frozen")


def test_a_large_private_run_is_paged_and_its_text_stays_text(lab, visit):
    markup = "<img src=x onerror=alert(1)>"

    def closed(n):
        if n == 60_000:
            return {
                "shares": [],
                "cause": "rollback to round 59990",
                "restores": 59990,
                "epsilon": 3,
            }
        update = share(
            f"site-{n % 2000}", 1e-6 if n % 2000 == 5 else 1, began=n - 0.9, arrived=n - 0.1
        )
        score = {markup: 1000 if n == 31_410 else 1} if n % 10 == 0 else None
        return {"shares": [update], "score": score, "epsilon": n / 20_000}

    clients = [{"name": f"site-{n}", "error": markup if n == 1234 else None} for n in range(2000)]
    rounds = map(closed, range(1, 100_001))
    url = dashboard_of(lab, write_run(lab.folder / "run", rounds, clients, privacy={"epsilon": 8}))
    assert max(view(url)["curves"]["server"]["series"][f"metric:{markup}"]["high"]) == 1000
    assert len(get(url, "api/run?span=300")) < 150_000
    page = visit(url)
    expect(page.locator("#tiles")).to_contain_text(re.compile("100,000.*ε 5of a budget of 8"))
    expect(page.locator("#metrics h3")).to_have_text([markup])
    expect(page.locator("#costs canvas")).to_have_count(4)
    page.click("#next")
    expect(page.locator("#client-range")).to_have_text("21–40 of 2,000")
    expect(page.locator("#clients td").first).to_have_text("site-20")
    page.click("[data-sort=error]")
    expect(page.locator("#clients tbody tr").first).to_contain_text(markup)
    page.fill("#search", "site-1999")
    page.fill("#last", "60001")
    page.press("#last", "Enter")
    expect(page.locator("#rounds")).to_contain_text("rollback to round 59990")
    expect(page.locator("#timeline .rollback")).to_have_count(1)
    expect(page.locator("#timeline rect.training")).to_have_text("site-1999: training for 0.8 s")
    assert page.locator("main img").count() == 0

    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#search")).to_have_value("site-1999")
    expect(page.locator("#client-range")).to_have_text("1–1 of 1")
    expect(page.locator("#rounds td").first).to_have_text("60,001")
    page.fill("#search", "site-5")
    expect(page.locator("#clients td.share").first).to_have_text("<0.01%")

    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("#clients td.words").first.scroll_into_view_if_needed()
    assert page.locator("#clients").evaluate("table => table.scrollLeft") > 400
    expect(page.locator("#clients td").first).to_be_in_viewport(ratio=1)
    page.wait_for_function("() => document.documentElement.scrollWidth === 390")
