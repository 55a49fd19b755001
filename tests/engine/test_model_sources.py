import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiny
import torch

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.engine.loading.sources import ModelSource
from reflectory.errors import ReflectoryError

SCRATCH = {"model_type": "llama", **tiny.SHAPE}


@pytest.mark.parametrize(
    ("code", "status", "advice"),
    [
        ("GatedRepo", 403, "gated model. Accept its terms"),
        ("RepoNotFound", 404, "no model 'maker/model'"),
        ("RevisionNotFound", 404, "no revision 'abc'"),
    ],
)
def test_the_hubs_refusals_are_explained(code, status, advice, monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            "huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(ReflectoryError, match=advice):
            ModelSource(hub="maker/model", revision="abc").files(weights=True)
        server.shutdown()


def test_a_model_from_scratch_depends_only_on_its_seed_and_data():
    first, again, other = (
        ModelSource(config=SCRATCH, seed=seed).load(tiny.PROBLEMS) for seed in (0, 0, 1)
    )
    assert first[1].get_vocab() == again[1].get_vocab() == other[1].get_vocab()
    assert torch.equal(first[0].lm_head.weight, again[0].lm_head.weight)
    assert not torch.equal(first[0].lm_head.weight, other[0].lm_head.weight)


def test_a_misspelt_config_key_is_refused():
    with pytest.raises(ReflectoryError, match=r"no 'hiden_size'. Did you mean 'hidden_size'"):
        ModelSource(config={"model_type": "llama", "hiden_size": 8}).architecture()


@pytest.mark.parametrize("damage", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_folder_is_refused(damage, tmp_path):
    save_folder(tiny.network(), tiny.shared_tokenizer(), tmp_path)
    (tmp_path / damage).write_text("{")
    with pytest.raises(ReflectoryError, match="Cannot load"):
        Resources({"a": tmp_path}, ChatSettings()).model("a")


def test_missing_weights_are_not_filled_in_at_random(tmp_path):
    network = tiny.network()
    network.config.num_hidden_layers = 3
    save_folder(network, tiny.shared_tokenizer(), tmp_path)
    with pytest.raises(ReflectoryError, match="weights are missing"):
        Resources({"a": tmp_path}, ChatSettings()).model("a")
