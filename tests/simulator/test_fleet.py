import numpy as np
import pytest

from trisafed.common.errors import TrisaFedError
from trisafed.simulator import Scenario, load_scenario
from trisafed.simulator.fleet import Fleet
from trisafed.simulator.partition import classes_of
from trisafed.simulator.result import Point, Result
from trisafed.simulator.scenario_file import SHIPPED

CLASSES = np.arange(10_000) % 10


def hands(fleet):
    return [fleet.holding(number) for number in range(len(fleet.names))]


def fleet_of(**values):
    return Fleet(Scenario(**values), CLASSES, seed=1)


def test_an_even_split_gives_no_example_twice_while_its_class_lasts():
    dealt = np.concatenate(hands(fleet_of(devices=20, partition={"examples": 400})))
    assert len(dealt) == len(set(dealt)) == 8000
    assert np.bincount(CLASSES[dealt]).min() > 700


def test_devices_hold_so_many_classes_and_a_small_fleet_holds_all():
    held = [
        set(CLASSES[h]) for h in hands(fleet_of(partition={"kind": "classes", "classes": [2, 4]}))
    ]
    assert {len(classes) for classes in held} == {2, 3, 4}
    five = fleet_of(devices=5, partition={"kind": "classes", "classes": 2})
    assert len(set(CLASSES[np.concatenate(hands(five))])) == 10


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.05, 0.7, 1), (100, 0.1, 0.2)])
def test_dirichlets_alpha_sets_how_far_one_class_dominates(alpha, low, high):
    fleet = fleet_of(partition={"kind": "dirichlet", "alpha": alpha})
    assert low < np.mean([np.bincount(CLASSES[h]).max() / len(h) for h in hands(fleet)]) < high


def test_only_the_slowest_hold_the_slow_classes():
    fleet = fleet_of(devices=10, partition={"slow_classes": [9]}, speed={"spread": 10})
    seconds = [fleet.training_seconds(n, 1000, np.random.default_rng(0)) for n in range(10)]
    holders = [n for n, hand in enumerate(hands(fleet)) if 9 in CLASSES[hand]]
    assert sorted(np.argsort(seconds)[-2:]) == holders
    assert (min(seconds), max(seconds)) == pytest.approx((1, 10))


def test_data_grows_and_new_classes_come_only_with_the_drift():
    fleet = fleet_of(
        devices=20,
        partition={"examples": 100},
        growth={"start": 0.25, "gains": [0.5]},
        drift={"classes": [8, 9], "at": 1, "share": 0.1},
    )
    for size in (25, 75, 100):
        assert set(map(len, hands(fleet))) == {size}
        assert CLASSES[np.concatenate(hands(fleet))].max() == 7
        fleet.grow()
    assert not fleet.is_growing
    assert len(fleet.drift(30)) == 2
    assert (CLASSES[np.concatenate(hands(fleet))] > 7).sum() == 60


def test_amounts_are_binned_and_names_are_numbered():
    assert np.bincount(classes_of(np.arange(100.0), 100)).tolist() == [10] * 10
    assert classes_of(np.array(["b", "a", "b"]), 3).tolist() == [1, 0, 1]
    assert classes_of(np.array([[2], [0]]), 2).tolist() == [2, 0]


@pytest.mark.parametrize("path", sorted(SHIPPED.values()), ids=lambda path: path.stem)
def test_shipped_scenarios_load_and_have_an_end(path):
    scenario = load_scenario(path.stem)
    assert scenario.seconds or scenario.rounds


def test_a_scenario_extends_another_and_its_settings_rank_above_the_preset(tmp_path):
    (path := tmp_path / "s.toml").write_text(
        '\ufeffextends = "default"\nDevices = 7\npartition.kind = "IID"\n'
        "[settings.train]\nlr = 0.5\n"
        '[contenders.mine]\npreset = "fedyogi"\ntrain.epochs = 9\n'
    )
    scenario = load_scenario(path)
    assert (scenario.devices, scenario.partition.kind) == (7, "iid")
    assert scenario.partition.examples == (200, 2000)
    mine = scenario.settings_for("mine", overrides={"schedule.buffer": 3})
    assert (mine.optimizer.name, mine.train.lr, mine.train.epochs) == ("fedyogi", 0.5, 9)
    assert (mine.schedule.concurrency, mine.schedule.buffer) == (12, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devics = 3", "unknown key 'devics'; did you mean 'devices'"),
        ("[drift]\nclases = [1]\nat = 3", "did you mean 'drift.classes'"),
        ("[drift]\nclasses = [1]", "drift.at is missing"),
        ("partition.examples = [9, 2]", "partition.examples cannot be .*lowest, highest"),
        ("speed.spread = 0.5", "speed.spread cannot be 0.5"),
        ("settings.train.lrr = 1", "did you mean 'train.lr'"),
        ('extends = "defalt"', "did you mean 'default'"),
        ("devices = 1000000\npartition.examples = 1000", "over 200,000,000 examples"),
        ("partition.alpha = 1", "needs partition.kind = 'dirichlet'"),
        ("devices = ", "cannot read"),
        ("growth.gains = 0.1", "growth.gains cannot be 0.1: Input should be a list"),
        ("[settings]\ndevices = 3", "s.toml: 'devices' belongs at the top of the file"),
        ("[train]\nlr = 1", "'train' is a section of the settings"),
        ("contenders.a.preset = 'fedavgg'", "s.toml: unknown preset 'fedavgg'"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(tmp_path, text, message):
    (path := tmp_path / "s.toml").write_text(text)
    with pytest.raises(TrisaFedError, match=message):
        load_scenario(path)


def test_a_misspelt_name_of_the_users_own_is_suggested(tmp_path):
    (path := tmp_path / "farm.toml").write_text("contenders.lean.train.lr = 1")
    with pytest.raises(TrisaFedError, match=r"did you mean '.*farm\.toml'"):
        load_scenario(tmp_path / "farm")
    with pytest.raises(TrisaFedError, match="did you mean 'lean'"):
        load_scenario(path).settings_for("laen")


def test_a_shipped_target_is_an_accuracy_and_a_new_one_is_for_any_metric(tmp_path):
    assert [name for name in SHIPPED if load_scenario(name).target_for("loss")] == []
    (path := tmp_path / "s.toml").write_text('extends = "default"')
    assert [load_scenario(path).target_for(name) for name in ("accuracy", "loss")] == [0.8, None]
    path.write_text('extends = "default"\ntarget = 25')
    assert load_scenario(path).target_for("loss") == 25


@pytest.mark.parametrize(
    ("metric", "target", "seconds"), [("accuracy", 0.8, 3), ("loss", 0.55, None)]
)
def test_a_target_counts_once_it_holds(metric, target, seconds):
    values = [0.5, 0.9, 0.5, 0.8, 0.9, 0.9, 0.7, 0.9, 0.8, 0.6]
    curve = [Point(at, at, 0, 0, {metric: value}) for at, value in enumerate(values)]
    result = Result("", metric, None, curve[-1], curve, [], 0, None, 9)
    assert result.summary(target)["seconds_to_target"] == seconds
    assert result.swing == pytest.approx(0.1)
