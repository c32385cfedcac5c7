"""Data that is missing, odd, growing, or laid out differently at each site."""

import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.harness import wait_for
from tests.models import adding, three
from trisafed.common.data.schema import Column, Schema
from trisafed.common.model_file import save_model_file
from trisafed.common.models import build_model

every_preset = pytest.mark.parametrize("preset", ["fedavg", "fedyogi", "trisafed"])


@every_preset
def test_a_client_waits_until_it_has_examples(lab, preset):
    server, labels = lab.server(three, "--preset", preset, "--rounds", 1), lab.folder / "labels"
    labels.touch()
    client = server.client("a", three, adding(1), labels=lambda: labels.read_text().split())
    client.wait_for_log("has no examples, and waits")
    wait_for(lambda: server.status()["awaiting"] == "a client with data")
    labels.write_text("cat dog")
    assert client.result()["w"][0] > 1


@every_preset
def test_one_class_strings_amounts_and_no_labels_all_count(lab, preset):
    flags = ("--preset", preset, "--rounds", 3, "--min-clients", 4)
    server = lab.server(three, *flags, settings={"schedule.buffer": 4})
    server.client("one-class", three, adding(1), labels=lambda: torch.zeros(9).long())
    server.client("strings", three, adding(1), labels=lambda: ["cat", "cat"])
    server.client("amounts", three, adding(1), labels=lambda: np.linspace(9e3, 11e3, 50))
    server.client("unlabelled", three, adding(1)).result()
    weights = [share["weight"] for record in server.rounds() for share in record["shares"]]
    assert weights == [0.25] * 12


@pytest.mark.parametrize(("selector", "fewest"), [("sre_waiting", 3), ("novelty", 2)])
def test_with_steady_data_everyone_gets_a_turn(lab, selector, fewest):
    settings = {"schedule.concurrency": 1, "schedule.buffer": 1, "selection.name": selector}
    server = lab.server(three, "--rounds", 12, "--min-clients", 4, settings=settings)
    for name in "abcd":
        server.client(name, three, adding(1), labels=lambda: [0, 1])
    assert min(server.final_clients()[name]["updates"] for name in "abcd") >= fewest


def test_an_idle_client_whose_data_changes_goes_first(lab):
    settings = {"schedule.concurrency": 1, "schedule.buffer": 1, "selection.name": "top_k"}
    server = lab.server(three, "--rounds", 5, "--min-clients", 4, settings=settings)
    grown, release = lab.folder / "grown", lab.folder / "release"

    def work(task, model):
        if task.round == 4:
            wait_for(release.exists)
        adding(1)(task, model)

    for name in "abcd":
        marker = grown.with_suffix(f".{name}")
        server.client(name, three, work, labels=lambda m=marker: [0, 0, 0] + [1] * 4 * m.exists())
    wait_for(lambda: server.address and server.status()["round"] == 3)
    newest = server.rounds()[2]["shares"][0]["client"]  # by waiting time, it would be third
    grown.with_suffix(f".{newest}").touch()
    server.wait_for_client(newest, sre=0.5)
    release.touch()
    assert server.wait() == 0
    (task,) = server.rounds()[4]["activated"]
    assert task["client"] == newest
    # From (4/5, 1/5) to (4/9, 5/9), smoothed: 16/45 · log2(5) / 2 = 0.413, told as ½.
    assert task["sre"] == 0.5


def site(lab, server, name, model, data, *flags):
    invite = server.invite(name)
    return lab.run("client", "--invite", invite, "--model", model, "--data", data, *flags)


def predictions(lab, server, data):
    assert server.wait() == 0
    lab.run("export", server.state, "model.safetensors").result()
    command = lab.run("predict", "model.safetensors", data)
    command.result()
    return list(csv.reader(io.StringIO(command.out)))


def flowers(kinds, count, columns, separator=","):
    rng = np.random.default_rng(count)
    centres = {"rose": (1000, 0.01), "iris": (2000, 0.01), "=lily": (2000, 0.03)}
    lines = [separator.join(columns)]
    for number in range(count):
        kind = kinds[number % len(kinds)]
        mass, width = rng.normal(centres[kind], (100, 0.002))
        row = {"kind": kind, "mass": f"{mass:.0f}", "width": f"{width:.4f}"}
        lines.append(separator.join(row[column.lower()] for column in columns))
    return "\n".join(lines) + "\n"


@every_preset
def test_tables_with_other_classes_and_column_orders_mean_the_same(lab, preset):
    tables = {
        "a": flowers(["rose", "iris"], 300, ["mass", "width", "kind"]),
        "b": flowers(["=lily", "iris"], 310, ["Kind", "Width", "Mass"], ";"),
        "tiny": flowers(["rose"], 2, ["width", "kind", "mass"]),
    }
    server = lab.server(
        "table", "--preset", preset, "--rounds", 25, "--min-clients", 3, insecure=False
    )
    for name, text in tables.items():
        (lab.folder / f"{name}.csv").write_text(text)
        site(lab, server, name, "table", f"{name}.csv", "--label", "kind")
    (lab.folder / "new.csv").write_text("width,mass\n0.0100,1000\n0.0100,2000\n0.0300,2000\n")
    header, *rows = predictions(lab, server, "new.csv")
    assert header == ["row", "kind", "probability"]
    assert [row[1] for row in rows] == ["rose", "iris", "'=lily"]
    assert server.status()["metrics"]["accuracy"] > 0.95


@every_preset
def test_a_table_with_targets_near_ten_thousand_is_learnt(lab, preset):
    server = lab.server(
        "table", "--preset", preset, "--rounds", 25, "--min-clients", 2, insecure=False
    )
    for seed, name in enumerate("ab"):
        areas = np.random.default_rng(seed).uniform(50, 150, 300)
        rows = "".join(f"{area:.1f},{9000 + 10 * area:.2f}\n" for area in areas)
        (lab.folder / f"{name}.csv").write_text("area,price\n" + rows)
        site(lab, server, name, "table", f"{name}.csv", "--label", "price")
    (lab.folder / "new.csv").write_text("id,area\nA,70\n\n=B,130\n")
    header, *rows = predictions(lab, server, "new.csv")
    assert (header, [row[2] for row in rows]) == (["row", "price", "id"], ["A", "'=B"])
    assert [float(row[1]) for row in rows] == pytest.approx([9700, 10300], abs=100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "new.csv"], "is not a file; `trisafed export` writes"),
        (["new.csv", "model.safetensors"], "new.csv is damaged, or is not a safetensors file"),
        (["foreign.safetensors", "new.csv"], "was not trained on tables"),
        (["model.safetensors", "new.csv", "--model", "cnn"], "does not fit the model 'cnn'"),
        (["model.safetensors", "old.csv"], "there is no file or folder 'old.csv'"),
    ],
)
def test_a_mistake_with_predict_is_explained(lab, arguments, message):
    schema = Schema(kind="table", classes=["a", "b"], columns=[Column(name="x", kind="number")])
    state = build_model("table", schema).state_dict()
    save_model_file(lab.folder / "model.safetensors", state, {"schema": schema.model_dump_json()})
    save_model_file(lab.folder / "foreign.safetensors", state, {"schema": "v2"})
    (lab.folder / "new.csv").write_text("x\n1\n")
    assert message in lab.run("predict", *arguments).error()


def test_added_rows_are_picked_up_and_a_bad_one_stops_nothing(lab):
    settings = {"schedule.quorum": 2, "data.classes": "rose,iris,=lily"}
    server = lab.server("table", "--min-clients", 2, settings=settings, insecure=False)
    columns, table = ["mass", "width", "kind"], lab.folder / "a.csv"
    for path in (table, lab.folder / "b.csv"):
        path.write_text(flowers(["rose", "iris"], 100, columns))
    flags = ("--label", "kind", "--hold-out", 0)
    client, other = (site(lab, server, name, "table", f"{name}.csv", *flags) for name in "ab")
    wait_for(lambda: server.status()["round"])
    other.kill()
    wait_for(lambda: server.status()["awaiting"].startswith("a quorum"))
    with table.open("a") as file:
        file.write(flowers(["=lily"], 50, columns).partition("\n")[2])
    assert server.wait_for_client("a", examples=150)["sre"] > 0.5
    with table.open("a") as file:
        file.write("heavy,0.01,rose\n")
    client.wait_for_log(r"a\.csv.*152.*mass.*training goes on")
    (lab.folder / "late.csv").write_text("mass,kind\n1000,rose\n2000,iris\n")
    assert "width" in site(lab, server, "late", "table", "late.csv", *flags).error()
    assert client.is_alive


@every_preset
def test_image_folders_with_other_classes_mean_the_same(lab, preset):
    server = lab.server(
        "image", "--preset", preset, "--rounds", 15, "--min-clients", 2, insecure=False
    )
    for name, colours in {"a": ["red", "green"], "b": ["Green", "blue"]}.items():
        for colour in colours:
            (lab.folder / name / colour).mkdir(parents=True)
            for number in range(40):
                Image.new("RGB", (8, 8), colour).save(lab.folder / name / colour / f"{number}.png")
        site(lab, server, name, "image", name)
    (lab.folder / "new").mkdir()
    for number, colour in enumerate(["blue", "green", "red"]):
        Image.new("RGB", (20, 12), colour).save(lab.folder / "new" / f"{number}.png")
    _, *rows = predictions(lab, server, "new")
    assert [row[1].lower() for row in rows] == ["blue", "green", "red"]
