"""A federation in virtual time: the server's own rules, and the client's own training."""

from trisafed.simulator.problem import Problem
from trisafed.simulator.result import Result
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.scenario_file import load_scenario
from trisafed.simulator.session import as_simulated, simulate
from trisafed.simulator.workers import Machines

__all__ = ["Machines", "Problem", "Result", "Scenario", "as_simulated", "load_scenario", "simulate"]
