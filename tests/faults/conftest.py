import contextlib
import shutil
import subprocess

import pytest


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture(params=["shm", "tcp"])
def fabric(request):
    return request.param


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """Node options with a certificate of "our" authority, and with one of "their" authority."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory, options = tmp_path_factory.mktemp("tls"), {}
    for name in ("our", "their"):
        key, certificate = directory / f"{name}.key", directory / f"{name}.pem"
        request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "2", "-subj"]
        files = ["-keyout", key, "-out", certificate]
        subprocess.run([*request, f"/CN={name}", *files], check=True, capture_output=True)
        options[name] = {
            "tls_cert_file": certificate,
            "tls_key_file": key,
            "tls_ca_file": directory / "our.pem",
        }
    return options
