import json

import torch
from examples import opacus_client as example
from opacus import GradSampleModule

from tests.examples.test_examples import follow, script  # noqa: F401


def test_a_site_learns_tells_nothing_and_never_overspends(lab, follow):  # noqa: F811
    processes, status, rounds = follow("opacus_client.py")
    assert status["metrics"]["accuracy"] > 0.6
    assert {share["examples"] for closed in rounds for share in closed["shares"]} == {1}
    assert not any(closed["metrics"] for closed in rounds) and not status["scores"]["clients"]
    assert {task["sre"] for closed in rounds for task in closed["activated"]} == {None, 0}
    ledger = lab.folder / "site-1.spent"
    assert json.loads(ledger.read_text()) == [[1.5, 0.05, 25]] * 4
    assert processes[4].out.endswith("the budget is spent\n")

    # In another run, a site that had stopped one task short takes only that one.
    ledger.write_text(json.dumps([[1.5, 0.05, 75]]))
    server = lab.server("opacus_client:build", "--preset", "fedavg", insecure=False)
    server.invite("site-1").replace(lab.folder / "site-1.invite")
    lab.spawn(script(["opacus_client.py", "1"])).result()
    server.wait_for_log("site-1 left")
    assert server.status()["round"] == 1


def test_a_site_without_data_adds_full_noise_that_no_seed_repeats():
    def change():
        torch.manual_seed(0)
        model = GradSampleModule(example.build(), loss_reduction="sum")
        weight = next(model.parameters())
        before = weight.detach().clone()
        example.train(model, example.private_sgd(model), torch.zeros(0, 784), torch.zeros(0).long())
        return weight.detach() - before

    first, second = change(), change()
    assert abs(first.std() / (0.01 * 1.5 * 25**0.5) - 1) < 0.05
    assert abs(torch.cosine_similarity(first.flatten(), second.flatten(), dim=0)) < 0.07
