import pytest
import torch

from trisafed.common.settings import Data
from trisafed.simulator import Machines, load_scenario, simulate
from trisafed.simulator.problem import load_problem


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", ["trisafed", "fedprox"])
def test_replayed_steps_give_the_model_that_ordinary_ones_do(preset):
    scenario = load_scenario().changed(devices=3, rounds=3, seconds=1000, score_every=1000)

    def trained(is_static):
        problem = load_problem(scenario, Data(), seed=0)
        problem.module.is_static = is_static
        machines = Machines(workers=1, device="cuda")
        return simulate(scenario, scenario.settings_for(preset), problem=problem, machines=machines)

    assert trained(True) == trained(False)
