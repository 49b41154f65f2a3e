"""Requests with ids, by file and through the service. Every server here listens on loopback."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
import trustme
from safetensors.torch import save
from torch import nn

import privtune as pt
from conftest import ROOT
from privtune.feedback import ledger as ledger_module
from privtune.feedback.messages import Request, fingerprint
from privtune.feedback.service import Server
from privtune.models import seeded

pytestmark = pytest.mark.filterwarnings("ignore:Starting a new ledger")
TOKEN = "a token for tests"
with seeded(0):
    KEYS, X = pt.KeyParameters(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))), torch.randn(200, 3)
    BATCH = torch.randn(4, len(KEYS))


def holder(**options):
    return pt.DataHolder(KEYS, X, X[:, 0] > 0, **{"budget": 30} | options)


def search():
    return pt.GuidedSearch(KEYS, BATCH, sigma=1.0, batch_size=8)  # its last batch of 30 queries is a short one


@pytest.fixture
def served(tmp_path):
    servers = []

    def start(holder, **options):
        servers.append(pt.serve(holder, ledger=tmp_path / "ledger", token=TOKEN, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def remote(server, keys=KEYS, **options):
    return pt.RemoteHolder(server.url, keys, **{"token": TOKEN} | options)


def post(server, body, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.post(f"{server.url}/holder", content=body, headers=headers, trust_env=False, verify=False)


def test_a_file_is_answered_once_across_restarts(tmp_path):
    request, reply, ledger = tmp_path / "request", tmp_path / "reply", tmp_path / "ledger"
    pt.write_request(request, KEYS, BATCH)
    with pytest.warns(UserWarning, match="Starting a new ledger"):
        first = holder(epsilon=1).answer(request, ledger)
    (later := holder(epsilon=1)).answer(request, ledger, reply)
    assert pt.read_reply(reply, KEYS, BATCH).equal(first) and later.spent == 4
    assert later.log.scores.tolist() == [first.tolist()]
    with pytest.raises(pt.InputError, match="answers other candidates"):
        pt.read_reply(reply, KEYS, BATCH + 1)


def test_no_answer_leaves_before_its_charge_is_on_disk(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    pt.write_request(request := tmp_path / "request", KEYS, BATCH)
    private = holder(epsilon=1)
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module, "write_atomically", full)
        for _ in range(2):
            with pytest.raises(OSError, match="No space"):
                private.answer(request, tmp_path / "ledger", tmp_path / "reply")
    assert not (tmp_path / "reply").exists()
    assert private.answer(request, tmp_path / "ledger").equal(holder(epsilon=1).answer(request, tmp_path / "ledger"))


def test_one_request_answered_under_two_ledgers_counts_twice(tmp_path):
    pt.write_request(request := tmp_path / "request", KEYS, BATCH)
    holder(epsilon=1).answer(request, tmp_path / "one")
    (merged := holder(epsilon=1)).answer(request, tmp_path / "other")
    merged.load(tmp_path / "one")
    assert merged.spent == 8


@pytest.mark.parametrize("change", ["weight", "activation", "keys"])
def test_another_model_is_refused(change, served, tmp_path):
    model = KEYS.apply(KEYS.vector())
    model[0].weight.data[0, 0] += 1e-6 * (change == "weight")
    model[1] = nn.Tanh() if change == "activation" else model[1]
    other, own = pt.KeyParameters(model, "2.weight" if change == "keys" else "last"), holder()
    pt.write_request(tmp_path / "request", other, other.vector()[None])
    for attempt in (lambda: own.answer(tmp_path / "request"), lambda: remote(served(own), other)):
        with pytest.raises(pt.InputError, match="different models"):
            attempt()
    assert own.spent == 0


def test_a_remote_run_is_the_local_run(served):
    options = {"metric": ["accuracy", "top2"], "digits": None}
    far = remote(served(holder(**options)))
    runs = [pt.tune(pt.PPS(KEYS, sigma=1.0, batch_size=6, weights=[1, 1]), each) for each in (holder(**options), far)]
    assert runs[0].theta.equal(runs[1].theta) and runs[0].history.equals(runs[1].history)
    assert (far.spent, far.remaining, far.epsilon_spent) == (30, 0, float("inf"))
    with pytest.raises(pt.BudgetExhausted, match="0 of the budget of 30"):
        far(BATCH)


def test_asking_again_is_charged_and_retrying_is_not(served):
    far = remote(server := served(private := holder(epsilon=1, digits=None)))
    assert not far(BATCH).equal(far(BATCH)) and far.epsilon_spent == private.epsilon_spent > 0
    body = Request(BATCH, "one", fingerprint(KEYS)).encode()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: post(server, body).text, range(8)))) == 1
    assert "other candidates" in post(server, Request(-BATCH, "one", fingerprint(KEYS)).encode()).text
    assert private.spent == 12


def test_refusals_cost_nothing(served):
    server, model = served(own := holder(), max_bytes=1000), fingerprint(KEYS)
    with pytest.raises(pt.InputError, match="refused the token"):
        remote(server, token="wrong")
    with pytest.raises(pt.InputError, match="up to 1,000 bytes"):
        remote(server)(BATCH.repeat(7, 1))
    refused = post(server, Request(BATCH, "a", model).encode(), token="wrong")
    assert refused.status_code == 401 and set(refused.json()) == {"error", "message"}
    assert post(server, iter([b"0" * 600] * 2)).status_code == 413
    for body in [
        b"",
        b"not safetensors",
        save({"candidates": BATCH}),
        save({"candidates": BATCH}, {"id": "a", "format": "2", "model": model}),
        Request(BATCH, "a b", model).encode(),
        Request(BATCH, "a", "another").encode(),
        Request(BATCH[:, 1:], "a", model).encode(),
        Request(BATCH / 0, "a", model).encode(),
    ]:
        assert post(server, body).json()["error"] == "InputError"
    assert own.spent == 0


def test_an_error_that_tells_of_the_data_is_charged_once(served):
    far = remote(served(own := holder(metric=lambda outputs, labels: {}[outputs[0, 0].item()])))
    for _ in range(2):
        with pytest.raises(pt.InputError, match=r"^The holder's model or metric failed\.$"):
            far(BATCH)
    assert own.spent == 4


def test_only_loopback_goes_without_tls(served, tmp_path):
    with pytest.raises(pt.InputError, match="unencrypted"):
        served(holder(), host="holder.invalid")
    with pytest.raises(pt.InputError, match="must start with https"):
        pt.RemoteHolder("http://holder.invalid", KEYS, token=TOKEN)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "holder.pem")
    server = served(holder(), certificate=tmp_path / "holder.pem")
    assert remote(server, certificate=tmp_path / "authority.pem")(BATCH).equal(holder()(BATCH))
    with pytest.raises(pt.HolderUnreachable, match="CERTIFICATE_VERIFY_FAILED"):
        remote(server)


def test_a_taken_port_and_a_stopped_holder_are_named(served):
    far = remote(server := served(holder()), patience=0)
    with pytest.raises(pt.InputError, match="Cannot listen"):
        served(holder(), port=int(server.url.rpartition(":")[2]))
    threading.Timer(0.01, server.close).start()
    server.wait()
    with pytest.raises(pt.HolderUnreachable, match="No holder answers"):
        far(BATCH)


@pytest.mark.parametrize("paid", [1, 3, 4])
@pytest.mark.parametrize("resumed", ["from the start", "from a saved search"])
def test_a_provider_that_lost_an_answer_ends_as_an_unbroken_one(paid, resumed, served, tmp_path):
    server, first, again = served(own := holder(epsilon=1)), search(), search()
    far = remote(server)
    for _ in range(paid):
        first.save(tmp_path / "search")
        first.tell(far(first.ask(far.remaining)))
    if resumed == "from a saved search":
        again.load(tmp_path / "search")
    theta, unbroken = pt.tune(again, remote(server)).theta, search()
    for scores in own.log.scores:
        unbroken.ask(len(scores))
        unbroken.tell(scores)
    assert own.log.queries.tolist() == [8, 8, 8, 6] and theta.equal(unbroken.theta)


HOLDER = """
import os, sys
import privtune as pt
from privtune.feedback import ledger
from test_two_parties import TOKEN, holder

def write_and_die(*arguments, **options):
    write(*arguments, **options)
    if own.spent == 16:
        os.kill(os.getpid(), 9)

own, write, ledger.write_atomically = holder(), ledger.write_atomically, write_and_die
with pt.serve(own, ledger=sys.argv[1], token=TOKEN) as server:
    print(server.url, flush=True)
    server.wait()
"""


def test_a_holder_killed_between_charge_and_answer_ends_as_an_unbroken_one(served, tmp_path):
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}\n{HOLDER}", tmp_path / "ledger"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        try:
            url = process.stdout.readline().strip()
            running = pool.submit(pt.tune, search(), pt.RemoteHolder(url, KEYS, token=TOKEN))
            assert process.wait(60) == -9
        finally:
            process.kill()
        assert len(json.loads((tmp_path / "ledger").read_text())["entries"]) == 2
        served(restarted := holder(), port=int(url.rpartition(":")[2]))
        assert running.result().theta.equal(pt.tune(search(), holder()).theta) and restarted.spent == 30


def test_the_manual_can_be_followed(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "two-parties.md").read_text()
    agreed, train, hold, provide, by_files = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "agreed.py").write_text(agreed)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Server, "wait", lambda server: exec(provide.replace("http://127.0.0.1:8750", server.url), {}))
    for script in (train, hold.replace("8750", "0"), by_files):
        exec(script, {})
    assert "400 queries are answered, at epsilon 1.00.\nDeploy the tuned model" in capsys.readouterr().out
