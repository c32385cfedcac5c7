"""The short form of `python -m benchmarks.faults`, and its audit."""

from contextlib import closing

import pytest
import torch

from benchmarks.faults.ledger import Entry, audit
from benchmarks.faults.network import best_network
from benchmarks.faults.run import FaultRun
from benchmarks.soak import small
from tests.harness import wait_for
from tests.models import adding
from trisafed.server.observing.status import read_status


def test_no_receipted_update_is_lost_or_counted_twice(lab):
    with closing(best_network(clients=3)) as network:
        run = FaultRun(lab, network, clients=3, seed=1)
        run.kill(12)
        wrong = run.finish()
    assert set(wrong.values()) == {0}, wrong
    assert run.counts["receipts"] >= 100


def test_replay_under_the_defaults_gives_the_very_model_that_clients_hold(lab):
    """The fault run does without the average, momentum and rounding, which would blur its tally."""
    server = lab.server(small, "--rounds", 30, "--min-clients", 6, "--keep-serving")
    state = server.state

    def tardy(task, model):
        if task.round < 10:
            wait_for(lambda: read_status(state)["round"] >= task.round)
        adding(1)(task, model)

    clients = [server.client(f"c{n}", small, adding(1 + n / 7)) for n in range(5)]
    clients.append(server.client("tardy", small, tardy))
    finals = [client.result()["late"] for client in clients]
    server.kill()
    assert any(share["staleness"] for record in server.rounds() for share in record["shares"])
    exported = server.exported()["late"]
    assert all(torch.equal(final, exported) for final in finals)


def closed(*tasks):
    return {
        "damping": 1,
        "shares": [{"task": task, "weight": 1 / len(tasks)} for task in tasks],
    }


@pytest.mark.parametrize(
    ("rounds", "weights", "found"),
    [
        ([closed(1, 2)], [0.5, 0.5, 0, 0], set()),
        ([closed(1, 2), closed(3)], [0.5, 0.5, 1, 0], set()),  # only its receipt was lost
        ([closed(1)], [1, 0, 0, 0], {"lost in the history", "lost in the weights"}),
        ([closed(1, 2)], [0.5, 0, 0, 0], {"lost in the weights"}),
        ([closed(1, 2)], [0.5, 1, 0, 0], {"twice in the weights"}),
        ([closed(1), closed(2), closed(2)], [1, 1, 0, 0], {"twice in the history"}),
        ([closed(1, 2)], [0.5, 0.5, 0.5, 0], {"from nowhere"}),
        ([closed(1, 2), closed(9)], [0.5, 0.5, 0, 0], {"from nowhere"}),
    ],
)
def test_the_audit_finds_each_kind_of_fault(rounds, weights, found):
    entries = [Entry(1, 0, receipt=True), Entry(2, 1, receipt=True), Entry(3, 2)]
    counts = audit(entries, rounds, torch.tensor(weights, dtype=torch.float32))
    assert {label for label, count in counts.items() if count} == found
