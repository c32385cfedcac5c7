import pytest

from trisafed.common.configuration import load_settings, parse_assignments
from trisafed.common.errors import TrisaFedError
from trisafed.simulator.scenario_file import load_scenario


def test_precedence_is_preset_file_environment_flags(tmp_path, monkeypatch):
    config = tmp_path / "run.toml"
    config.write_text('preset = "fedyogi"\n[train]\nepochs = 7\nlr = 0.5\nbatch_size = 8\n')
    monkeypatch.setenv("TRISAFED_TRAIN__LR", "0.25")
    monkeypatch.setenv("TRISAFED_TRAIN_BATCH_SIZE", "16")
    settings = load_settings(None, config, parse_assignments(["train.batch_size=64"]))
    assert settings.optimizer.name == "fedyogi"
    assert (settings.train.epochs, settings.train.lr, settings.train.batch_size) == (7, 0.25, 64)


def test_a_file_as_windows_saves_it(tmp_path):
    config = tmp_path / "run.toml"
    config.write_bytes(b'\xef\xbb\xbf[Schedule]\r\nBuffer = 3\r\n\r\n[wire]\r\nupload = "INT8"\r\n')
    settings = load_settings(config=config)
    assert (settings.schedule.buffer, settings.wire.upload) == (3, "int8")


def test_values_on_the_command_line():
    flags = ["layers.local=head, *.bn", "schedule.concurrency=none", "weighting.freshness=none"]
    flags += [
        "weighting.guard=False",
        "optimizer.options.betas=[0.5, 0.9]",
        "evaluation.label=1.10",
    ]
    settings = load_settings(overrides=parse_assignments(flags))
    assert settings.layers.local == ("head", "*.bn")
    assert (settings.schedule.concurrency, settings.weighting.freshness) == (None, "none")
    assert settings.weighting.guard is False
    assert settings.optimizer.options == {"betas": [0.5, 0.9]}
    assert settings.evaluation.label == "1.10"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("buffer=3", "did you mean 'schedule.buffer'"),
        ("wire.upload=int3", "wire.upload cannot be 'int3'.*'int8'"),
        ("train.lr=nan", "train.lr cannot be"),
        ("train.lr=0,05", "train.lr cannot be '0,05'"),
        ("layers.full=4", "layers.full is more than layers.phase"),
        ("schedule.buffer", "section.key=value"),
    ],
)
def test_a_wrong_setting_is_named(assignment, message):
    with pytest.raises(TrisaFedError, match=message):
        load_settings(overrides=parse_assignments([assignment]))


def test_a_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("TRISAFED_SCHEDULE__BUFER", "3")
    with pytest.raises(TrisaFedError, match=r"TRISAFED_SCHEDULE__BUFER.*'schedule\.buffer'"):
        load_settings()


def test_the_variables_of_a_kubernetes_service_are_no_settings(monkeypatch):
    links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "1", "SERVICE_PORT_GRPC": "1"}
    links |= {"PORT": "tcp://10.0.0.1:1", "PORT_1_TCP": "tcp://10.0.0.1:1", "PORT_1_TCP_PORT": "1"}
    for service in ("TRISAFED", "TRISAFED_SERVER"):
        for name, value in links.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    monkeypatch.setenv("TRISAFED_STOP__ROUNDS", "3")
    assert load_settings().stop.rounds == 3
    monkeypatch.setenv("TRISAFED_SERVER_PORT", "50051")
    with pytest.raises(TrisaFedError, match="TRISAFED_SERVER_PORT in the environment"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested over 16 levels"),
        ("a = " + "{a.b.c.d.e = " * 200 + "1" + "}" * 200, "nested over 16 levels"),
        ("a . 'b'.\"c\"." * 50_000 + "d = 1", "nested over 16 levels"),
        ("#" * 2**21, "over the limit of 1 MiB"),
    ],
    ids=["arrays", "tables", "key", "size"],
)
def test_a_monstrous_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "run.toml").write_text(text)
    for load in (lambda: load_settings(config=path), lambda: load_scenario(path)):
        with pytest.raises(TrisaFedError, match=message):
            load()
