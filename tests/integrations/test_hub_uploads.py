"""Trials of a search publish nothing. The hub is a stand-in on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Hub(BaseHTTPRequestHandler):
    """Has no repositories, and notes each request to change one."""

    def answer(self, status, body, **headers):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    def do_GET(self):
        if "whoami" in self.path:
            return self.answer(200, {"name": "me"})
        return self.answer(404, {}, **{"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "validate-yaml" in self.path:
            return self.answer(200, {})
        self.server.changes.append(self.path)
        if "preupload" in self.path:
            files = json.loads(body)["files"]
            modes = [{**x, "uploadMode": "regular", "shouldIgnore": False} for x in files]
            return self.answer(200, {"files": modes})
        url = f"{self.server.url}/me/model"
        return self.answer(200, {"url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"})

    do_HEAD, do_PUT, do_DELETE = do_GET, do_POST, do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def changes(bench):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.changes, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        bench.env.pop("HF_HUB_OFFLINE", None)
        bench.env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(bench.work / "hf")}
        bench.env |= {"HF_TOKEN": "made-up"}
        bench.env |= {"HF_HUB_DISABLE_XET": "1"}
        yield server.changes
        server.shutdown()


CALLS = """
import hpd
from huggingface_hub import HfApi, create_repo, hf_hub_download, upload_file

def publish(x):
    repo = create_repo("model", exist_ok=True).repo_id
    upload_file(path_or_fileobj=str(x).encode(), path_in_repo="x.txt", repo_id=repo)
    HfApi().create_tag(repo, tag="v1")
    return repo
"""
GRID = {"method": "grid", "metric": "loss", "parameters": {"x": [1, 2]}}
COMMITS = "/api/models/me/model/commit/main"


def test_trials_keep_their_uploads_and_a_job_publishes(hpd, changes):
    read = "hpd.report(loss=float(open(hf_hub_download(repo, 'x.txt')).read()))"
    study = hpd.submit(f"{CALLS}repo = publish(hpd.params()['x'])\n{read}", wait=True, **GRID)
    assert ([trial["value"] for trial in hpd.trials(study)], changes) == ([1, 2], [])
    assert (hpd.home / "studies/1/trials/0/hub/models/me/model/x.txt").read_text() == "1"
    assert "hf upload" in study["notes"][-1]
    hpd.write("job.py", CALLS + "publish(3)")
    hpd.ctl("submit", "--wait", "--", "python", "job.py")
    assert changes.count(COMMITS) == 1


@pytest.mark.long
def test_trials_publish_when_told_to_and_a_script_does_after_its_search(hpd, changes):
    hpd.study(CALLS + "publish(1); hpd.report(loss=1)", env={"HPD_PUBLISH": "1"}, **GRID)
    assert changes.count(COMMITS) == 2
    search = """
import optuna
optuna.create_study().optimize(lambda trial: len(publish(trial.number)), n_trials=2)
publish("best")
"""
    hpd.write("search.py", CALLS + search)
    hpd.ctl("submit", "--wait", "--", "python", "search.py")
    assert changes.count(COMMITS) == 3


LIBRARIES = """
import os, hpd, torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, BertConfig, Trainer, TrainingArguments

sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
model = AutoModelForSequenceClassification.from_config(BertConfig(**sizes, intermediate_size=4))
rows = [{"input_ids": [1, 2], "labels": 1}] * 4
steps = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "learning_rate": hpd.params()["x"]}
hub = {"push_to_hub": True, "hub_strategy": "all_checkpoints"}
trainer = Trainer(model, TrainingArguments(os.environ["HPD_TRIAL_DIR"], **steps, **hub), None, rows)
trainer.train()
trainer.push_to_hub()
print(model.push_to_hub("me/plain").commit_url)
again = AutoModelForSequenceClassification.from_pretrained("me/plain")
assert torch.equal(again.classifier.weight, model.classifier.weight)
Dataset.from_list(rows).push_to_hub("me/guesses")
"""


@pytest.mark.long
def test_trainers_models_and_data_sets_push_into_the_trials_folder(hpd, changes):
    assert [trial["state"] for trial in hpd.study(LIBRARIES, **GRID)] == ["completed"] * 2
    assert changes == []
    kept = hpd.home / "studies/1/trials/1/hub"
    weights = sorted(str(x.parent.relative_to(kept)) for x in kept.rglob("model.safetensors"))
    assert weights == ["models/me/1", "models/me/plain"]
    assert list(kept.glob("datasets/me/guesses/data/*.parquet"))
