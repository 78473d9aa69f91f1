"""Certificates for mutual TLS, made by openssl."""

import subprocess
from pathlib import Path


def tls_options(directory, name, trusted):
    """Node options with a new self-signed certificate, which trust the one named `trusted`."""
    key, certificate = Path(directory, f"{name}.key"), Path(directory, f"{name}.pem")
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "2", "-subj"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request, f"/CN={name}", *files], check=True, capture_output=True)
    return {
        "tls_cert_file": certificate,
        "tls_key_file": key,
        "tls_ca_file": Path(directory, f"{trusted}.pem"),
    }
