"""The cluster's own authority, and its servers' certificate. Clients trust no other, so nobody can stand in."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def new_authority() -> tuple[str, str]:
    """Its certificate and its key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    builder = _builder("batchbus authority", key, key).add_extension(x509.BasicConstraints(True, 0), critical=True)
    return _signed(builder.add_extension(usage, critical=True), key, key)


def new_certificate(hosts: list[str], authority_key: str) -> tuple[str, str]:
    """For a server under any of these names. Servers show it to each other too."""
    key, signer = (
        ec.generate_private_key(ec.SECP256R1()),
        serialization.load_pem_private_key(authority_key.encode(), None),
    )
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    names = [x509.IPAddress(address) if (address := as_address(host)) else x509.DNSName(host) for host in hosts]
    builder = _builder("batchbus", key, signer).add_extension(x509.SubjectAlternativeName(names), critical=False)
    return _signed(builder, key, signer)


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _builder(name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    issuer, subject = (
        x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)]) for text in ("batchbus authority", name)
    )
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=20 * 365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )


def _signed(
    builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> tuple[str, str]:
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode(), private.decode()
