"""The real hub client, against a hub on loopback that serves one tiny model."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save

from tests.checkpoints.gguf_models import write_gguf
from tests.checkpoints.reference import assert_same, load
from tp_engine.checkpoints.hub import locate
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.config import EngineOptions
from tp_engine.errors import InputError
from tp_engine.frontend.models import resolve
from tp_engine.frontend.text import load_tokenizer

NAME = "some/model"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append(self.path)
        hub.credentials.add(self.headers["Authorization"])
        *_, action, revision = urlsplit(self.path).path.split("/")
        if "/resolve/" in self.path:
            action, revision, name = "resolve", action, revision
        commit = COMMITS.get(revision, revision)
        if hub.refusal:
            self.reply(*hub.refusal)
        elif commit not in COMMITS.values():
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            self.reply(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())
        elif action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in hub.files.items()
            ]
            self.reply(200, {}, json.dumps(tree).encode())
        elif name in hub.broken:
            self.reply(400, {})
        else:
            data = hub.files[name]
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Tests read `asked` instead."""


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {path.name: path.read_bytes() for path in model.iterdir()}
        hub.files["generation_config.json"] = b'{"eos_token_id": [0, 2]}'
        hub.files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors"], b"not needed")
        hub.asked = []
        hub.credentials = set()
        hub.broken = set()
        hub.refusal = None
        hub.repository = tmp_path / "hub" / "models--some--model"
        hub.snapshot = hub.repository / "snapshots" / COMMITS["main"]
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


def fill_cache(hub, *, but=(), listed):
    """A cache that transformers fills has no listing of the repository."""
    resolve_model(NAME)
    for name in but:
        (hub.snapshot / name).resolve().unlink()
        (hub.snapshot / name).unlink()
    if not listed:
        shutil.rmtree(hub.repository / "trees")
    hub.asked.clear()


def test_only_the_needed_files_are_downloaded_and_only_once(model, hub):
    resolve_model(NAME, config_only=True)
    assert {path.name for path in hub.snapshot.iterdir()} == {"config.json", "generation_config.json"}
    assert load_tokenizer(resolve_model(NAME, random_weights=True))
    assert not (hub.snapshot / "model.safetensors").exists()
    assert_same(load(NAME), load(model))
    assert not (hub.snapshot / "pytorch_model.bin").exists()
    hub.asked.clear()
    assert resolve_model(NAME).path == hub.snapshot
    assert not hub.asked


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("missing", ["generation_config.json", "chat_template.jinja", "config.json"])
def test_a_file_that_the_cache_lacks_is_fetched(hub, missing, listed):
    fill_cache(hub, but=[missing], listed=listed)
    spec = resolve_model(NAME)
    assert spec.eos_ids == (0, 2)
    assert load_tokenizer(spec).has_chat_template
    hub.asked.clear()
    resolve_model(NAME)
    assert not hub.asked


@pytest.mark.parametrize("listed", [True, False])
def test_a_whole_cache_starts_with_no_network(hub, monkeypatch, listed):
    fill_cache(hub, listed=listed)
    hub.refusal = (503, {})
    assert resolve_model(NAME).path == hub.snapshot
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(NAME).path == hub.snapshot


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("missing", ["tokenizer.json", "chat_template.jinja"])
def test_a_tokenizer_whose_download_fails_is_an_error(hub, missing, listed):
    fill_cache(hub, but=[missing], listed=listed)
    hub.broken = {missing}
    with pytest.raises(InputError, match="cannot be downloaded"):
        resolve_model(NAME)


def test_a_model_that_has_no_tokenizer_on_the_hub_needs_none(hub, monkeypatch):
    del hub.files["tokenizer.json"]
    fill_cache(hub, listed=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer(resolve_model(NAME)) is None


def test_a_revision_goes_to_the_folder_that_is_given(hub, tmp_path):
    folder = locate(NAME, revision="v1", download_dir=str(tmp_path / "models"))
    assert folder.name == COMMITS["v1"]
    assert folder.is_relative_to(tmp_path / "models")
    with pytest.raises(InputError, match="no revision 'v2'"):
        locate(NAME, revision="v2")


def test_the_token_goes_to_the_hub_alone_and_the_tokenizer_has_a_revision_of_its_own(hub):
    given = EngineOptions(model=NAME, hf_token="hf_secret", tokenizer_revision="v1", draft_model=NAME)
    for_ranks, spec, _ = resolve(given, 1)
    assert (spec.path.name, spec.tokenizer_path.name) == (COMMITS["main"], COMMITS["v1"])
    assert hub.credentials == {"Bearer hf_secret"}
    assert for_ranks.hf_token is None and "hf_secret" not in repr(given)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated.*HF_TOKEN"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "Check the spelling"),
        ((400, {}), "cannot be downloaded.*HF_HUB_OFFLINE"),
    ],
)
def test_a_hub_failure_says_what_to_do(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        resolve_model(NAME)


def test_a_gguf_model_is_named_by_its_type_or_its_file_and_downloaded_once(gguf_model, hub):
    hub.files = {"tiny-Q4_K_M.gguf": gguf_model[0].read_bytes(), "tiny-Q8_0.gguf": b"not needed"}
    with pytest.raises(InputError, match=f"Name one as {NAME}:TYPE"):
        resolve_model(NAME)
    with pytest.raises(InputError, match=f"hf download {NAME} tiny-Q4_K_M.gguf"):
        resolve_model(f"{NAME}:Q4_K_M", config_only=True)
    assert_same(load(f"{NAME}:q4_k_m"), load(gguf_model[0]))
    assert [path.name for path in hub.snapshot.iterdir()] == ["tiny-Q4_K_M.gguf"]
    hub.asked.clear()
    for name in (f"{NAME}:Q4_K_M", f"{NAME}/tiny-Q4_K_M.gguf"):
        assert resolve_model(name).path == hub.snapshot / "tiny-Q4_K_M.gguf"
    assert not hub.asked


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "jamba"}, "'jamba'"), ({"quantization_config": {"quant_method": "hqq"}}, "with hqq")],
)
def test_a_model_is_refused_from_its_config_before_its_weights_are_downloaded(hub, change, message):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(InputError, match=message):
        resolve_model(NAME)
    assert not any("safetensors" in path for path in hub.asked)


def test_a_gguf_model_is_refused_from_its_header_before_it_is_downloaded(hub, tmp_path):
    hub.files = {"tiny-Q8_0.gguf": write_gguf(tmp_path / "tiny.gguf", "rwkv7", {}, {}).read_bytes()}
    with pytest.raises(InputError, match="architecture 'rwkv7' is not supported"):
        resolve_model(f"{NAME}:Q8_0")
    assert not list(tmp_path.glob("hub/**/*.gguf"))


def test_the_files_that_an_index_adds_to_a_single_one_are_downloaded(model, hub):
    tensors = load_file(model / "model.safetensors")
    weight_map = dict.fromkeys(tensors, "model.safetensors") | {"lm_head.weight": "model_mtp.safetensors"}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    hub.files["model_mtp.safetensors"] = save({"lm_head.weight": tensors.pop("lm_head.weight")})
    hub.files["model.safetensors"] = save(tensors)
    assert_same(load(NAME), load(model))
    fill_cache(hub, but=["model_mtp.safetensors"], listed=True)
    assert_same(load(NAME), load(model))
