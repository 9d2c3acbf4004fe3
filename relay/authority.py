"""A certificate authority that only one sandbox trusts, and the certificates that it signs."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from intentcage.policy.hosts import as_address

_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "intentcage sandbox authority")])
_LOOPBACK = ["localhost", "127.0.0.1", "::1"]  # Java does not say in its greeting that it means the first
_PEM = serialization.Encoding.PEM


def _certificate(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    *extensions: x509.ExtensionType,
) -> bytes:
    now = datetime.datetime.now(datetime.UTC)
    is_authority = key is signer
    builder = (
        x509.CertificateBuilder(_NAME, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=366))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(x509.KeyUsage(True, False, False, False, False, is_authority, is_authority, False, False), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _private(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def create() -> tuple[bytes, bytes]:
    """A new authority's certificate and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    return _certificate(_NAME, key, key), _private(key)


def issue(authority_key: bytes, host: str) -> bytes:
    """A server's certificate, followed by its key."""
    signer = serialization.load_pem_private_key(authority_key, None)
    key = ec.generate_private_key(ec.SECP256R1())
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    hosts = _LOOPBACK if host in _LOOPBACK else [host]
    names = x509.SubjectAlternativeName(
        [x509.IPAddress(address) if (address := as_address(each)) else x509.DNSName(each) for each in hosts]
    )
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[:64])])
    return _certificate(
        subject, key, signer, names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    ) + _private(key)
