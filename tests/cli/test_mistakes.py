"""A user's mistake ends in one message that names it."""

import subprocess
import sys

import pytest

SERVER = ("server", "--listen", "127.0.0.1:0", "--insecure")
CLIENT = ("client", "--model", "cnn", "--data")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SERVER, "a new run needs a model"),
        ((*SERVER, "--model", "nowhere:build"), "No module named 'nowhere'"),
        ((*SERVER, "--model", "builtins:dict"), "must return a torch.nn.Module, not dict"),
        ((*SERVER, "--model", "torch.nn:ReLU"), "no parameter to train"),
        ((*SERVER, "--model", "gone.safetensors"), "gone.safetensors"),
        ((*SERVER, "--model", "cnn", "--preset", "fedyoga"), "did you mean 'fedyogi'"),
        (
            (*SERVER, "--model", "cnn", "--set", "schedule.bufer=2"),
            "did you mean 'schedule.buffer'",
        ),
        ((*SERVER, "--model", "cnn", "--set", "optimizer.name=adam"), "did you mean 'fedadam'"),
        ((*SERVER, "--model", "cnn", "--set", "optimizer.name=os:getcwd"), "not a torch.optim"),
        ((*SERVER, "--model", "cnn", "--set", "optimizer.name=torch.optim:LBFGS"), "closure"),
        ((*SERVER, "--model", "cnn", "--rounds", 0), "stop.rounds cannot be 0"),
        ((*SERVER, "--model", "cnn", "--config", "none.toml"), "cannot read the settings"),
        (("server", "--model", "cnn", "--listen", "50051"), "HOST:PORT"),
        ((*CLIENT, "sample"), "give --invite FILE"),
        ((*CLIENT, "sample", "--invite", "lost.invite"), "cannot read the invite lost.invite"),
        ((*CLIENT, "nothing.csv", "--invite", "x"), "no file or folder 'nothing.csv'"),
        (("status", "--state", "nowhere"), "nowhere holds no run"),
        (("export", "nowhere", "out.safetensors"), "nowhere holds no run"),
        (("invite", "a", "--state", "nowhere"), "no server has used nowhere"),
        (("demo", "--data", "nowhere"), "no file or folder 'nowhere'"),
        (("demo", "--set", "selection.name=best"), "selection.name: 'best' is unknown"),
    ],
)
def test_a_mistake_is_named(lab, arguments, message):
    command = lab.run(*arguments)
    command.error()
    assert message in command.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "tabel"), "did you mean 'table'"),
        (("--model", "image"), "needs images"),
        (("--model", "table", "--save", "."), "it is a folder"),
    ],
)
def test_a_site_finds_its_own_mistakes_before_it_waits_for_the_server(lab, flags, message):
    (lab.folder / "site.csv").write_text("age,outcome\n31,yes\n47,no\n")
    nobody = ("--insecure", "--server", "127.0.0.1:0", "--name", "a")
    site = lab.run("client", "--data", "site.csv", "--label", "outcome", *nobody, *flags)
    assert message in site.error()


def test_help_and_status_do_not_load_torch():
    modules = "trisafed.cli.main, trisafed.cli.status, trisafed.server.observing.status"
    check = (
        f"import sys, {modules}; sys.exit(bool({{'torch', 'numpy', 'grpc'}} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
