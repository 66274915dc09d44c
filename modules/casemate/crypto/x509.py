"""A small certificate authority whose chains pass `openssl verify -x509_strict`."""

import ipaddress
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from casemate.base import syscalls

# A guest's clock can lag, most of all just after a restore.
BACKDATE = timedelta(days=7)
AUTHORITY_LIFETIME = timedelta(days=3650)
LEAF_LIFETIME = timedelta(days=90)
# RFC 5280's ub-common-name. A longer host name goes in the alternative names alone.
_MAX_COMMON_NAME = 64


@dataclass(frozen=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls, name: str, seed: bytes | None = None) -> Self:
        """Those with one name and one seed have one key, and so accept each other's leaves."""
        if seed:
            # 248 bits are below the curve's order.
            key = ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())
        else:
            key = ec.generate_private_key(ec.SECP256R1())
        subject = _subject(name[:_MAX_COMMON_NAME], unit="Authority")
        builder = _builder(subject, key, AUTHORITY_LIFETIME, is_authority=True)
        return cls(key, _sign(builder, subject, key))

    @classmethod
    def load(cls, pem: bytes) -> Self:
        """Read what `private_pem` gave. Anything else raises `ValueError`."""
        key = serialization.load_pem_private_key(pem, password=None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("the authority's key is not an elliptic-curve key")
        return cls(key, x509.load_pem_x509_certificate(pem))

    @property
    def certificate_pem(self) -> str:
        """What clients must trust."""
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    @property
    def private_pem(self) -> bytes:
        """The key, then the certificate."""
        return _bundle(self.key, self.certificate)

    def issue(
        self, *names: str, lifetime: timedelta = LEAF_LIFETIME, mutual: bool = False
    ) -> bytes:
        """A new key, then its server certificate for these host names or addresses, as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        common_name = names[0] if len(names[0]) <= _MAX_COMMON_NAME else None
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, *[ExtendedKeyUsageOID.CLIENT_AUTH] * mutual]
        builder = (
            _builder(_subject(common_name, unit="Server"), key, lifetime, is_authority=False)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        return _bundle(key, _sign(builder, self.certificate.subject, self.key))

    def server_context(self, *names: str) -> ssl.SSLContext:
        """A TLS server's settings with a new certificate, whose key never touches a disk."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        with syscalls.create_memfd("leaf") as file:
            file.write(self.issue(*names))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _subject(common_name: str | None, unit: str) -> x509.Name:
    parts = {
        NameOID.ORGANIZATION_NAME: "Casemate",
        NameOID.ORGANIZATIONAL_UNIT_NAME: unit,
        NameOID.COMMON_NAME: common_name,
    }
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts.items() if value])


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, lifetime: timedelta, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - BACKDATE)
        .not_valid_after(now + lifetime)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _sign(
    builder: x509.CertificateBuilder, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.Certificate:
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    builder = builder.issuer_name(issuer).add_extension(identifier, critical=False)
    return builder.sign(key, hashes.SHA256())


def _bundle(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)
