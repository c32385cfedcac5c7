"""TLS and invites, with default settings."""

import json
import signal
import stat

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.harness import wait_for
from tests.models import adding, three
from trisafed.client import Client, TrisaFedError
from trisafed.server.network.certificates import Authority


@pytest.fixture
def server(lab):
    return lab.server(three, insecure=False)


def edited(invite, **changes):
    path = invite.with_suffix(".edited")
    path.write_text(json.dumps(json.loads(invite.read_text()) | changes))
    return path


def first_task(invite, **options):
    return next(iter(Client(invite, three(), give_up_after=5, **options)))


def channel_of(invite):
    fields = json.loads(invite.read_text())
    trusted = grpc.ssl_channel_credentials(fields["authority"].encode())
    return grpc.secure_channel(fields["address"], trusted)


def test_an_invite_is_all_that_a_client_needs_and_its_secret_stays_secret(lab):
    server = lab.server(three, "--rounds", 1, insecure=False)
    client = server.client("clinic-ä", three, adding(1))
    assert client.result()["w"].tolist() == [2, 3, 4]
    assert server.wait() == 0
    invite = server.invite("clinic-ä")
    secret = json.loads(invite.read_text())["secret"]
    stored = [path.read_bytes() for path in server.state.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in stored)
    assert secret not in server.log + client.log
    for path in (invite, server.state / "authority.pem", server.state / "access.db"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("method", ["Activate", "PullModel", "PushUpdate", "AgreeOnData"])
@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer guess")]])
def test_no_call_works_without_an_invite(server, method, metadata):
    with channel_of(server.invite("a")) as channel, pytest.raises(grpc.RpcError) as caught:
        call = channel.stream_stream(f"/trisafed.v1.Federation/{method}")
        next(call(iter([b""]), metadata=[*metadata, ("trisafed-name-bin", b"a")]))
    assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_wrong_ways_in_are_each_named(lab, server):
    invite, other = server.invite("a"), lab.server(three, insecure=False, state="other")
    with pytest.raises(TrisaFedError, match="not the one that made this invite"):
        first_task(edited(other.invite("a"), address=server.address))
    with pytest.raises(TrisaFedError, match="is the invite of 'a', not of 'b'"):
        first_task(invite, name="b")
    with pytest.raises(TrisaFedError, match="has no TLS"):
        first_task(edited(invite, address=lab.server(three, state="plain").address))
    with pytest.raises(TrisaFedError, match="an invite is needed"):
        next(iter(Client(server.address, three(), insecure=True, name="a", give_up_after=0)))
    with pytest.raises(TrisaFedError, match="is an address, not an invite file"):
        first_task(server.address)
    with pytest.raises(TrisaFedError, match=r"not a usable invite \(address"):
        first_task(edited(invite, address="nowhere"))


def test_the_name_comes_from_the_secret_and_not_from_the_file(server):
    client = Client(edited(server.invite("a"), name="b"), three())
    next(iter(client))
    assert client.name == "a"


def test_revoking_takes_effect_at_once_and_the_name_can_be_invited_again(lab, server):
    client = server.client("a", three, adding(1))
    wait_for(lambda: server.status()["round"])
    assert "has an invite already" in lab.run("invite", "a", "--state", server.state).error()
    assert "did you mean 'a'" in lab.run("revoke", "a1", "--state", server.state).error()
    lab.run("revoke", "a", "--state", server.state).result()
    with pytest.raises(TrisaFedError, match="has been revoked"):
        first_task(server.invite("a"))
    assert client.wait() == 1
    assert "the invite of 'a' has been revoked" in client.log
    server.invite("a").unlink()
    assert first_task(server.invite("a")).round > 1


def test_an_idle_client_is_shut_out_too(lab, server):
    client = server.client("idle", three, adding(1), labels=list)
    server.wait_for_log("idle joined")
    lab.run("revoke", "idle", "--state", server.state).result()
    assert client.wait() == 1
    server.wait_for_log("idle left")


def test_a_fleet_invite_enrols_a_set_number_of_lasting_identities(lab, server):
    invite = server.invite("fleet", "--devices", 2)
    devices = []
    for number in (1, 2):
        devices.append(server.client("fleet", three, adding(1), labels=list))
        server.wait_for_log(f"fleet-{number} joined")
    with pytest.raises(TrisaFedError, match="has enrolled all its 2 devices"):
        first_task(invite)
    devices[0].kill()
    again = Client(invite, three())
    next(iter(again))
    assert again.name == "fleet-1"
    revoke = lab.run("revoke", "fleet", "--state", server.state)
    revoke.result()
    assert revoke.out == "Revoked fleet, fleet-1, fleet-2.\n"
    assert devices[1].wait() == 1


def test_an_invite_works_after_a_restart_and_at_an_address_never_seen(server):
    invite, port = server.invite("a"), server.address.rpartition(":")[2]
    server.signal(signal.SIGTERM)
    server.wait()
    assert server.restart("--listen", f"127.0.0.2:{port}", "--advertise", "other.test:1").address
    assert first_task(edited(invite, address=f"127.0.0.2:{port}")).round == 1


def test_users_may_bring_their_own_certificate(lab):
    authority = Authority(lab.folder)
    files = {name: lab.folder / f"own-{name}.pem" for name in ("key", "certificate", "authority")}
    for path, content in zip(
        files.values(),
        (*authority.issue(["127.0.0.1"]), authority.certificate.encode()),
        strict=True,
    ):
        path.write_bytes(content)
    settings = {f"server.{name}": str(path) for name, path in files.items()}
    server = lab.server(three, settings=settings, insecure=False)
    assert first_task(server.invite("a")).round == 1
    assert not (server.state / "authority.pem").exists()
    swapped = settings | {"server.key": settings["server.authority"]}
    broken = lab.server(three, settings=swapped, insecure=False, state="other")
    assert "are not a PEM certificate and its unencrypted key" in broken.error()


def test_health_and_reflection_need_no_invite(server):
    with channel_of(server.invite("a")) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert "trisafed.v1.Federation" in services
