"""Any module: buffers, dtypes, ties, frozen parts and wrappers."""

import math
import os
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.harness import wait_for
from tests.models import adding, holding, layered, shift, three
from trisafed.client import Client, TrisaFedError
from trisafed.common.configuration import load_settings
from trisafed.common.model_file import save_model_file
from trisafed.common.tensors import describe
from trisafed.server.daemon import serve
from trisafed.server.observing.status import read_status

every_preset = pytest.mark.parametrize("preset", ["fedavg", "fedyogi", "trisafed"])


def assorted():
    """One of every awkward kind of tensor."""
    torch.manual_seed(0)
    model = holding(
        temperature=torch.tensor(1.0),
        empty=torch.empty(0, 3),
        half_=torch.ones(200, dtype=torch.float16),
        brain=torch.ones(200, dtype=torch.bfloat16),
        double_=torch.full([200], 1 + 2**-40, dtype=torch.float64),
        wave=torch.ones(3, dtype=torch.complex64),
        transposed=torch.randn(20, 30).t(),
    )
    model.untouched = nn.Linear(30, 30)
    model.frozen = nn.Linear(200, 200).to(torch.bfloat16).requires_grad_(False)
    model.embedding, model.decoder = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
    model.decoder.weight = model.embedding.weight
    model.register_buffer("huge", torch.tensor(2**53 + 1))
    model.register_buffer("seen", torch.tensor([False, False, True]))
    model.register_buffer("mask", torch.tensor([0.1, -math.inf]))
    model.register_buffer("low", torch.tensor(math.inf))
    model.register_buffer("nothing", torch.empty(0, dtype=torch.int32))
    return model


@every_preset
def test_every_kind_of_tensor_survives(lab, preset):
    flags = ("--preset", preset, "--rounds", 3, "--min-clients", 2)
    server = lab.server(assorted, *flags, settings={"schedule.buffer": 2})

    def work(number):
        def train(task, model):
            assert model.decoder.weight is model.embedding.weight
            for name, parameter in model.named_parameters():
                if not name.startswith(("untouched", "frozen")):
                    parameter.data += 0.25
            model.huge = model.huge + 2  # a new tensor, as modules often make
            model.seen[number] = True
            model.low.fill_(3 + 2 * number)
            task.submit(examples=1)

        return train

    clients = [server.client(f"c{number}", assorted, work(number)) for number in (0, 1)]
    final, start = clients[0].result(), assorted().state_dict()
    exported, model = server.exported(), assorted()
    model.load_state_dict(exported, strict=True)
    assert model.decoder.weight is model.embedding.weight
    for name, tensor in start.items():
        assert (exported[name].dtype, exported[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(exported[name], final[name]), name
        if name.startswith(("untouched", "frozen", "mask")):
            assert torch.equal(exported[name], tensor), name
    assert exported["huge"].item() == 2**53 + 7
    assert exported["seen"].tolist() == [True, True, True]
    assert exported["low"].item() == 4
    moved = (exported["temperature"] - 1).item()
    assert moved == pytest.approx(
        {"fedavg": 0.75, "fedyogi": 0.03, "trisafed": 0.7045}[preset], rel=0.02
    )
    for name in ("half_", "brain", "double_", "wave", "transposed", "decoder.weight"):
        change = torch.real(exported[name] - start[name]).double()
        assert torch.allclose(change, torch.tensor(moved).double(), atol=0.008), name
    if preset == "fedavg":
        assert exported["double_"][0].item() == 1.75 + 2**-40


def narrow():
    return holding(w=torch.ones(200, dtype=torch.bfloat16))


def test_steps_too_small_for_the_models_dtype_add_up_on_the_server(lab):
    settings = {"optimizer.lr": 1 / 1024}
    server = lab.server(narrow, "--preset", "fedavg", "--rounds", 16, settings=settings)
    assert server.client("a", narrow, adding(1)).result()["w"].unique().tolist() == [1 + 1 / 64]


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


@pytest.mark.parametrize("preset", ["fedavg", "fedadam", "fedyogi", "trisafed"])
def test_batchnorm_stays_sane_with_a_last_batch_of_one_or_a_single_example(lab, preset):
    flags = ("--preset", preset, "--rounds", 20, "--min-clients", 3)
    server = lab.server(normalised, *flags, settings={"schedule.buffer": 3})

    def site(name, count, scale):
        access = server.access(name)

        def job():
            inputs, model = torch.randn(count, 4) * scale, normalised()
            Client(model=model, **access).fit(TensorDataset(inputs, (inputs[:, 0] > 0).long()))
            return model.state_dict()

        return lab.spawn(job)

    final, *_ = [
        job.result() for job in (site("a", 33, 0.01), site("b", 5, 0.02), site("c", 1, 0.01))
    ]
    assert all(tensor.isfinite().all() for tensor in final.values())
    assert 0 < final["1.running_var"].min() < 0.5
    assert final["1.num_batches_tracked"] >= 5
    assert [client["updates"] for client in server.final_clients().values()] == [20] * 3


def backbone():
    """Its frozen part differs in every process."""
    torch.seed()
    model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 2))
    return nn.Sequential(OrderedDict(body=model[0], head=model[1]))


def seeded_backbone():
    model = backbone()
    torch.manual_seed(0)
    model.body.reset_parameters()
    return model


@every_preset
@pytest.mark.parametrize(("build", "first_pull"), [(backbone, 1_002_000), (seeded_backbone, 0)])
def test_frozen_tensors_travel_once_or_not_at_all(lab, preset, build, first_pull):
    server = lab.server(build, "--preset", preset, "--rounds", 3)
    assert server.address
    start = server.exported()
    final = server.client("a", build, adding(1)).result()
    assert torch.equal(final["body.weight"], start["body.weight"])
    last = server.rounds()[-1]
    assert first_pull < last["bytes_down"] < first_pull + 3 * 4400
    assert last["bytes_up"] < 3 * 4400


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 2, 3))


def distributed():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    return nn.parallel.DistributedDataParallel(convolutional())


WRAPPED = {
    "compiled": lambda: torch.compile(convolutional(), backend="eager"),
    "parallel": lambda: nn.DataParallel(convolutional()),
    "distributed": distributed,
    "channels_last": lambda: convolutional().to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("build", WRAPPED.values(), ids=WRAPPED)
def test_a_wrapped_model_gives_the_plain_models_result(lab, build, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server = lab.server(convolutional, "--preset", "fedavg", "--rounds", 2)

    def work(task, model):
        for parameter in model.parameters():
            parameter.data += torch.arange(parameter.numel()).view(parameter.shape)
        task.submit(examples=1)

    server.client("a", build, work).result()
    exported = server.exported()
    for name, start in convolutional().named_parameters():
        assert torch.allclose(
            exported[name], start + 2 * torch.arange(start.numel()).view(start.shape)
        )


def line():
    torch.manual_seed(0)
    return nn.Linear(1, 1, bias=False)


@every_preset
def test_a_loop_with_an_early_optimizer_and_loader_workers_trains(lab, preset):
    settings = {"optimizer.lr": 0.3, "optimizer.beta1": 0} if preset == "fedyogi" else {}
    server = lab.server(line, "--preset", preset, "--rounds", 10, settings=settings)
    access = server.access("a")

    def job():
        model, inputs = line(), torch.linspace(-1, 1, 64)[:, None]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        dataset = TensorDataset(inputs, inputs)
        loader = DataLoader(dataset, 8, shuffle=True, num_workers=2, multiprocessing_context="fork")
        for task in Client(model=model, **access):
            for batch, targets in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(batch), targets).backward()
                optimizer.step()
            task.submit(examples=len(inputs))
        return model.weight.item()

    assert lab.spawn(job).result() == pytest.approx(1, abs=0.15)
    assert server.log.count("a joined") == 1


def unfrozen():
    return backbone().requires_grad_(True)


def untied():
    model = assorted()
    model.decoder.weight = nn.Parameter(model.embedding.weight.clone())
    return model


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (three, layered, "'early' is in this client's but not in the server's"),
        (
            three,
            lambda: holding(w=torch.zeros(4)),
            r"'w' is float32 \[4\] in this client's but float32 \[3\]",
        ),
        (three, lambda: three().double(), r"'w' is float64 \[3\]"),
        (layered, lambda: holding(early=torch.zeros(1024)), "'late' is in the server's but not"),
        (backbone, unfrozen, "'body.weight' is trained in this client's but frozen"),
        (assorted, untied, "'embedding.weight' is tied to other tensors"),
    ],
)
def test_another_architecture_is_refused_by_its_first_differing_tensor(lab, ours, theirs, message):
    server = lab.server(ours)
    with pytest.raises(TrisaFedError, match=message):
        next(iter(Client(model=theirs(), **server.access("odd"))))
    server.wait_for_log("refused odd: the models differ")


def test_unfreezing_what_the_run_holds_frozen_is_an_error(lab):
    server, model = lab.server(backbone), backbone()
    with pytest.raises(TrisaFedError, match=r"'body\.\w+' is frozen in this run"):
        for task in Client(model=model, **server.access("a")):
            model.requires_grad_(True)
            task.submit(examples=1)


def test_a_server_without_the_code_learns_the_roles_from_its_first_client(lab):
    source = assorted()
    source.transposed.data = source.transposed.data.contiguous()
    source.temperature.data.fill_(5)
    del source.wave
    save_model(source, lab.folder / "start.safetensors")  # keeps one name of the tied tensor

    def build():
        model = assorted()
        del model.wave
        return model

    server = lab.server("start.safetensors", "--preset", "fedyogi", "--rounds", 1)
    with pytest.raises(TrisaFedError, match="'w' is in this client's but not in the server's"):
        next(iter(Client(model=three(), **server.access("wrong"))))

    def work(task, model):
        shift(model, 1)
        model.low.fill_(7)
        task.submit(examples=1)

    final = server.client("a", build, work).result()
    assert final["temperature"].item() == pytest.approx(5.01, abs=1e-4)  # a step of the optimizer
    assert final["low"].item() == 7  # a plain mean
    build().load_state_dict(server.exported(), strict=True)


def test_local_layers_never_travel_and_outlast_a_restart(lab):
    flags = ("--preset", "fedavg", "--rounds", 2)
    server = lab.server(layered, *flags, settings={"layers.local": "late"})
    final = server.client("a", layered, adding(1)).result()
    assert (final["early"].unique().tolist(), final["late"].unique().tolist()) == ([2], [2])
    assert server.wait() == 0
    assert server.status()["bytes_up"] + server.status()["bytes_down"] < 20_000
    assert "late" not in server.exported()
    server = server.restart("--rounds", 3)
    assert server.client("a", layered, adding(1)).result()["late"].unique().tolist() == [3]


def test_the_split_is_shown_and_patterns_override_it(lab):
    server = lab.server("cnn")
    server.wait_for_log("shallow: 5,450 values in conv1, conv2, head")
    server.wait_for_log("deep: 100,416 values in dense")
    server = lab.server("cnn", settings={"layers.deep": "conv2,h*"}, state="other")
    server.wait_for_log("shallow: 160 values in conv1\n")
    typo = lab.server("cnn", settings={"layers.deep": "dence"}, state="typo")
    assert "layers.deep: 'dence' matches no tensor" in typo.error()


def test_parts_of_the_users_own_plug_in_by_name(lab):
    (lab.folder / "mine.py").write_text(
        "def not_b(pool): return [client for client in pool.idle if client.name != 'b']\n"
        "def by_name(update, settings): return len(update.client)\n"
    )
    settings = {"selection.name": "mine:not_b", "weighting.name": "mine:by_name"}
    flags = ("--preset", "fedavg", "--rounds", 1, "--min-clients", 3)
    server = lab.server(three, *flags, settings=settings)
    server.client("a", three, adding(4))
    server.client("b", three, adding(100))
    assert server.client("ccc", three, adding(8)).result()["w"].tolist() == [8, 9, 10]


def test_a_model_file_is_what_export_writes_and_the_server_reads(lab):
    save_file({"w": torch.tensor([7.0, 8.0, 9.0])}, lab.folder / "in.safetensors")
    server = lab.server("in.safetensors", "--rounds", 1)
    wait_for(lambda: server.address and "first client" in server.status()["awaiting"])
    assert "has no model yet" in lab.run("export", server.state, "out.safetensors").error()
    server.client("a", three, adding(1)).result()
    lab.run("export", server.state, "out.safetensors").result()
    assert load_file(lab.folder / "out.safetensors")["w"].tolist() == [8, 9, 10]


def test_local_layers_recover_from_a_task_that_diverged(lab):
    server = lab.server(
        layered, "--preset", "fedavg", "--rounds", 1, settings={"layers.local": "late"}
    )
    changes = iter([math.nan, 2])
    client = server.client("a", layered, lambda task, model: adding(next(changes))(task, model))
    assert client.result()["late"].unique().tolist() == [2]


class Tempered(nn.Linear):
    def __init__(self, temperature=5.0):
        super().__init__(1, 1)
        self.temperature = temperature

    def get_extra_state(self):
        return torch.tensor(self.temperature)

    def set_extra_state(self, state):
        self.temperature = state.item()

    def state_dict(self, **options):
        """Users leave out what is not to be shared."""
        return {key: value for key, value in super().state_dict(**options).items() if key != "bias"}


def test_extra_state_reaches_the_clients_model_and_the_one_that_the_server_scores(lab):
    values = {"server.listen": "127.0.0.1:0", "server.insecure": True, "stop.rounds": 2}
    settings = load_settings("fedavg", overrides=values)
    server = lab.spawn(lambda: serve(settings, Tempered(), lambda m: (1.0, {"t": m.temperature})))
    model = Tempered(1.0)
    for task in Client(server.wait_for_log(r"ning on (\S+)")[1], model, insecure=True, name="a"):
        model.temperature *= 2
        task.submit(examples=1)
    assert model.temperature == 20
    server.result()
    assert read_status(lab.folder / "trisafed-state")["metrics"] == {"t": 20}


def remembering():
    model = three()
    model.register_buffer("memory", torch.ones(20_000))
    return model


def test_a_buffer_that_changes_its_shape_is_named(lab):
    server = lab.server(remembering, "--rounds", 1)
    model = remembering()
    for task in Client(model=model, **server.access("a")):
        model.memory.resize_(17_000)
        with pytest.raises(TrisaFedError, match=r"'memory' has changed its shape to \[17000\]"):
            task.submit(examples=1)
        break


def test_a_sharded_model_is_refused(lab):
    group = f"file://{lab.folder}/group"

    def shard():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", group, rank=0, world_size=1)
        sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(TrisaFedError, match="'w' is sharded"):
            describe(holding(w=sharded))

    lab.spawn(shard).result()


def test_ranks_that_would_train_on_other_weights_are_refused(lab):
    group = f"file://{lab.folder}/group"

    def join(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", group, rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(three())
        with pytest.raises(TrisaFedError, match="only this one of its 2 ranks"):
            Client("127.0.0.1:0", model, insecure=True, name="a")
        torch.distributed.barrier()

    for rank in [lab.spawn(lambda rank=rank: join(rank)) for rank in (0, 1)]:
        rank.result()


def test_a_dtype_that_safetensors_lacks_is_named(tmp_path):
    with pytest.raises(TrisaFedError, match="complex128"):
        save_model_file(tmp_path / "model", {"w": torch.ones(1, dtype=torch.complex128)}, {})


def test_a_loop_that_changes_a_frozen_parameter_is_told(lab):
    server, model = lab.server(backbone), backbone()
    with pytest.raises(TrisaFedError, match=r"the loop changed 'body\.weight'"):
        for task in Client(model=model, **server.access("a")):
            model.body.weight.data += 1
            task.submit(examples=1)


def test_a_server_with_weights_alone_finds_its_own_mistakes_at_the_start(lab):
    save_file({"w": torch.zeros(3)}, lab.folder / "w.safetensors")
    save_file({"w": torch.zeros(4)}, lab.folder / "other.safetensors")
    typo = lab.server("w.safetensors", settings={"optimizer.name": "fedadm"})
    assert "did you mean 'fedadam'" in typo.error()
    server = lab.server("w.safetensors", "--rounds", 1)
    server.client("a", three, adding(1)).result()
    assert server.wait() == 0
    assert "'w' is float32 [4] in this model" in lab.server("other.safetensors").error()
