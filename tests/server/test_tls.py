"""HTTPS, with a log in JSON."""

import json
import ssl
import subprocess

import httpx2
import pytest

from tests.server.running import COMMAND, ENVIRONMENT
from tests.worlds.processes import PATIENCE
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """With its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    names = "subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-addext", names, "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


def test_a_stream_is_served_over_tls_and_logged_as_json(model, certificate):
    flags = f"--port 0 --device cpu --max_tokens_in_paged_kvcache 2048 --ssl-certfile {certificate}"
    command = [*COMMAND, "serve", model, *flags.split(), "--log_format", "json", "--no_spare_world"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=ENVIRONMENT, text=True) as process:
        try:
            entries = (json.loads(line) for line in process.stderr if line.startswith("{"))
            url = next(
                entry["message"].split()[-1] for entry in entries if entry["message"].startswith("serving")
            )
            trust = ssl.create_default_context(cafile=certificate)
            body = {"prompt": "x", "stream": True}
            reply = httpx2.post(
                f"{url}/completions", json=body, verify=trust, timeout=PATIENCE, trust_env=False
            )
            assert url.startswith("https://") and reply.text.endswith("data: [DONE]\n\n")
            entry = next(entry for entry in entries if "request_id" in entry)
            assert (entry["request_id"], entry["status"]) == (reply.headers["x-request-id"], 200)
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


def test_files_that_are_no_certificate_are_refused_by_name(tmp_path, certificate):
    (tmp_path / "wrong.pem").write_text("not a key")
    for files in ({"ssl_certfile": "absent.pem"}, {"ssl_certfile": certificate, "ssl_keyfile": "wrong.pem"}):
        paths = {name: str(tmp_path / file) for name, file in files.items()}
        with pytest.raises(InputError, match=r"Cannot use .*\.pem for TLS"):
            ServerSettings(served_model_name=["a"], **paths)
