"""The server's own certificate authority."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from trisafed.common.files import write_private
from trisafed.server.integrity import Damaged

# The authority signs for one server only, so clients check this name, whatever address they dial.
SERVER_NAME = "trisafed-server"

# Devices have wrong clocks and runs last, and nobody would be there to renew anything.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, state: Path) -> None:
        """Made on first use, and kept in the state folder."""
        path = state / "authority.pem"
        if not path.exists():
            key = ec.generate_private_key(ec.SECP256R1())
            name = _name(f"TrisaFed authority {secrets.token_hex(8)}")
            draft = _draft(name, name, key).add_extension(x509.BasicConstraints(True, 0), True)
            write_private(path, _key_text(key) + _sign(draft, key))
        try:
            loaded = serialization.load_pem_private_key(path.read_bytes(), None)
            self._certificate = certificate = x509.load_pem_x509_certificate(path.read_bytes())
            # The signature is the checksum: of the certificate, and of the key that made it.
            certificate.verify_directly_issued_by(certificate)
            is_pair = loaded.public_key() == certificate.public_key()
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            is_pair = False
        if not is_pair:
            raise Damaged(
                path, "is damaged: it holds no key with a certificate that the key signed"
            )
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        self._key = loaded

    @property
    def certificate(self) -> str:
        return self._certificate.public_bytes(_PEM).decode()

    def issue(self, hosts: Iterable[str]) -> tuple[bytes, bytes]:
        """A new key and certificate for the server. `hosts` are for tools such as grpcurl."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(map(_host_name, dict.fromkeys([SERVER_NAME, *hosts])))
        draft = (
            _draft(_name(SERVER_NAME), self._certificate.subject, key)
            .add_extension(names, critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        return _key_text(key).encode(), _sign(draft, self._key).encode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    serial = x509.random_serial_number()
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, _VALID_FROM, _VALID_UNTIL
    )


def _sign(draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    return draft.sign(key, hashes.SHA256()).public_bytes(_PEM).decode()


def _key_text(key: ec.EllipticCurvePrivateKey) -> str:
    pkcs8 = serialization.PrivateFormat.PKCS8
    return key.private_bytes(_PEM, pkcs8, serialization.NoEncryption()).decode()
