"""Models from the hub: revisions, and the cache when the hub is out of reach."""

import json
import sys
import time

import pytest
from support import isolated
from support.backends import only_numba
from support.checkpoints import tiny_chat_model
from support.hub import NAME, Hub

import crossrank as cr
from crossrank.cli import main
from crossrank.engine.setup import open_checkpoint
from crossrank.models.loading.checkpoint import Checkpoint


def use_hub(patch, url, cache):
    from huggingface_hub import constants

    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    values = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    values |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in values.items():
        patch.setattr(constants, name, value)
    patch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its tag v1 has a context of 160 tokens, and its main one of 100."""
    files = {file.name: file.read_bytes() for file in tiny_chat_model().folder.iterdir()}
    shorter = json.dumps(json.loads(files["config.json"]) | {"max_position_embeddings": 100}).encode()
    server = Hub()
    server.publish("v1", files), server.publish("main", files | {"config.json": shorter})
    use_hub(monkeypatch, server.url, tmp_path)
    yield server
    server.stop()


def fetch(revision=None):
    checkpoint = Checkpoint.open(NAME, revision)
    checkpoint.download_weights()
    assert all(file.exists() for file in checkpoint.weight_files())
    return checkpoint.commit


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    hub.refs["refs/pr/1"] = hub.refs["v1"]
    assert [fetch(revision) for revision in (hub.refs["v1"], "v1", "refs/pr/1")] == [hub.refs["v1"]] * 3
    assert fetch() == fetch("main") == hub.refs["main"]


def test_a_branch_is_followed_and_a_cached_commit_needs_no_request(hub):
    pinned = fetch()
    hub.refs["main"] = hub.refs["v1"]
    assert fetch() == hub.refs["v1"]
    hub.requests.clear()
    assert fetch(pinned) == pinned and not hub.requests


@pytest.mark.parametrize("state", ["silent", "broken", "gone"])
def test_a_cached_model_loads_at_once_without_the_hub(hub, caplog, state):
    commit, hub.state = fetch("v1"), state
    if state == "gone":
        hub.stop()
    start = time.monotonic()
    assert fetch("v1") == commit and time.monotonic() - start < 5
    assert f"using the cached commit {commit}" in caplog.text


def test_offline_mode_asks_nothing_and_warns_of_nothing(hub, monkeypatch, caplog):
    commit = fetch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert fetch() == commit and not hub.requests and "cached" not in caplog.text


def test_what_the_cache_lacks_is_named(hub, monkeypatch):
    Checkpoint.open(NAME)
    hub.state = "silent"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.raises(OSError, match=r"the cache lacks model\S*\.safetensors"):
        fetch()
    with pytest.raises(OSError, match="its revision v1 .* no answer"):
        fetch("v1")


def test_bad_revisions_are_refused(hub):
    fetch("v1")
    del hub.refs["v1"]
    for revision in "v1", "v2":
        with pytest.raises(OSError, match=f"its revision {revision}"):
            cr.LLM(NAME, revision=revision)
    for model, revision in (NAME, ""), (NAME, "../other"), (tiny_chat_model().folder, "main"):
        with pytest.raises(ValueError, match="revision"):
            cr.LLM(model, revision=revision)
    with pytest.raises(TypeError, match="revision"):
        cr.LLM(NAME, revision=1)


def test_the_commands_take_a_revision(hub, capsys):
    assert main(["generate", NAME, "--revision", "v1", "--prompt-ids", ",".join("1" * 200)]) == 1
    assert "160" in capsys.readouterr().err
    assert main(["bench", "generate", "--model", NAME, "--revision", "v2", "--device", "cpu"]) == 1
    assert "its revision v2" in capsys.readouterr().err
    assert main(["bench", "generate", "--revision", "v1"]) == 1
    assert "needs --model" in capsys.readouterr().err


def open_on_hosts(group, url, folder, revisions):
    with pytest.MonkeyPatch.context() as patch:
        use_hub(patch, url, folder / str(group.rank))
        try:
            return open_checkpoint(NAME, revisions[group.rank], group).commit
        except ValueError as error:
            return str(error)


@only_numba
def test_hosts_whose_caches_differ_take_rank_0s_commit(hub, ranks, monkeypatch, tmp_path):
    older, newer = hub.refs["v1"], hub.refs["main"]
    for rank, commits in enumerate([[older], [older, newer]]):
        use_hub(monkeypatch, hub.url, tmp_path / str(rank))
        for hub.refs["main"] in commits:
            fetch()
    hub.state = "broken"
    assert ranks(2, open_on_hosts, hub.url, tmp_path, [None, "main"]) == [older] * 2
    refusals = ranks(2, open_on_hosts, hub.url, tmp_path, [older, newer])
    assert refusals == ["rank 1 and rank 0 were given different models or revisions"] * 2


def test_generating_with_no_network_at_all(hub, tmp_path):
    fetch("v1")
    program = f"""
import crossrank as cr
with cr.LLM("{NAME}", 2, "cpu", revision="v1") as llm:
    print(llm.generate([[5, 17, 2]], 3)[0].token_ids)
"""
    printed = isolated.run(sys.executable, "-c", program, env={"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url})
    assert json.loads(printed) == tiny_chat_model().greedy([5, 17, 2], 3)
