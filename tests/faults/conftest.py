import contextlib
import shutil

import pytest
from certificates import tls_options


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
    directory = tmp_path_factory.mktemp("tls")
    return {name: tls_options(directory, name, trusted="our") for name in ("our", "their")}
