import os
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.net.server import WORD, serving, then_hang_up

# The trusted certificates are read once for a process, so each case has its own.
SCRIPT = """
import asyncio, sys
from multimodal_kit.adapters import OpenAIChat
from multimodal_kit.errors import ProviderConnectionError
from multimodal_kit.messages import GenerateRequest, Message

async def main():
    adapter = OpenAIChat("m", base_url=sys.argv[1], max_retries=0)
    for text in ("cut", "long " * 200_000, "short"):
        try:
            print(len([_ async for _ in adapter.stream(GenerateRequest([Message.user(text)]))]))
        except ProviderConnectionError as error:
            print("unverified" if "CERTIFICATE_VERIFY_FAILED" in str(error) else "cut")

asyncio.run(main())
"""


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    signed = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, tmp_path / "localhost.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + secret)
    return path


@pytest.mark.parametrize(
    ("host", "trusted", "printed", "connections"),
    [
        ("localhost", True, ["cut", "3", "3"], 2),
        ("localhost", False, ["unverified"] * 3, 0),
        ("127.0.0.1", True, ["unverified"] * 3, 0),
    ],
)
def test_https_is_verified_and_reused(certificate, host, trusted, printed, connections):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    environment = {**os.environ, "SSL_CERT_FILE": str(certificate) if trusted else ""}
    with serving(context) as server:
        server.steps += [then_hang_up(WORD)]
        command = [sys.executable, "-Werror", "-c", SCRIPT, f"https://{host}:{server.server_port}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr, server.connections) == (printed, "", connections)
