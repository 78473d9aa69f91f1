import shutil

import pytest
from certificates import tls_options
from hosts import start_host


@pytest.fixture(params=["shm", "tcp", "inproc"])
def pair(request, stack):
    """A trainer, and the host that serves it, which for inproc is the same."""
    options = {} if request.param == "inproc" else {"fabric": request.param}
    trainer = start_host(stack, **options)
    return trainer, start_host(stack, **options) if options else trainer


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """Node options with a certificate of "our" authority, and with one of "their" authority."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    directory = tmp_path_factory.mktemp("tls")
    return {name: tls_options(directory, name, trusted="our") for name in ("our", "their")}
