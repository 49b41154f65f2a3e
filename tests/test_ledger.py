"""A holder's spent budget across restarts, and the bits that its answers can carry."""

import copy
import itertools
import json
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import privtune as pt
from privtune.feedback.ledger import bits_per_score
from test_holder import LOGITS, identity

KEYS = identity(3)
pytestmark = pytest.mark.filterwarnings("ignore:Starting a new ledger")


def holder(**options):
    return pt.DataHolder(KEYS, LOGITS, [0, 0, 1, 2], **options)


def ask(holder, queries):
    holder(KEYS.vector().repeat(queries, 1))
    return holder


def test_a_restored_holder_goes_on_from_what_was_spent(tmp_path):
    ask(holder(), 7).save(path := tmp_path / "new" / "ledger.json")
    (later := holder(budget=10, metric=lambda *_: 0.5, digits=None)).load(path)
    assert (later.spent, later.remaining) == (7, 3)
    with pytest.raises(pt.BudgetExhausted):
        ask(later, 4)
    assert ask(later, 2).bits == pytest.approx(7 * math.log2(5) + 2 * 64)
    (smaller := holder(budget=5)).load(path)
    assert smaller.remaining == 0


@given(
    st.lists(st.tuples(st.sampled_from(["ask", "save", "load"]), st.integers(0, 2), st.sampled_from("ab")), min_size=10)
)
def test_no_order_of_saves_and_loads_loses_a_query_or_counts_one_twice(steps):
    holders, known = [holder() for _ in range(3)], {who: set() for who in (0, 1, 2, "a", "b")}
    with tempfile.TemporaryDirectory() as folder:
        for number, (action, who, name) in enumerate(steps):
            if action == "ask":
                ask(holders[who], 1)
                known[who].add(number)
            elif action == "save":
                holders[who].save(Path(folder, name))
                known[who] |= known[name]
                known[name] |= known[who]
            elif Path(folder, name).exists():
                holders[who].load(Path(folder, name))
                known[who] |= known[name]
            assert holders[who].spent == len(known[who])
            assert holders[who].bits == pytest.approx(len(known[who]) * math.log2(5))


def test_copies_of_a_holder_add_up(tmp_path):
    (first := ask(holder(), 1)).save(tmp_path / "ledger")
    second = copy.deepcopy(first)
    ask(first, 2).save(tmp_path / "ledger")
    ask(second, 4).save(tmp_path / "ledger")
    assert second.spent == 7


def test_holders_side_by_side_share_one_budget(tmp_path):
    save_file({"candidates": pt.PPS(KEYS, sigma=2.0, batch_size=4).ask()}, request := tmp_path / "candidates")

    def answered(each):
        with suppress(pt.BudgetExhausted):
            return each.answer(request, ledger=tmp_path / "ledger").tolist()

    with ThreadPoolExecutor(6) as pool:
        answers = list(filter(None, pool.map(answered, [holder(budget=10) for _ in range(6)])))
    assert answers == [holder()(pt.PPS(KEYS, sigma=2.0, batch_size=4).ask()).tolist()] * 2


def test_threads_get_their_own_scores_within_one_budget():
    x, y, batches = torch.randn(3000, 3), torch.randint(3, (3000,)), torch.randn(30, 4, 9)
    keys = pt.KeyParameters(torch.nn.Sequential(KEYS.model, torch.nn.Tanh(), torch.nn.Linear(3, 3)), "0")
    free, limited = pt.DataHolder(keys, x, y), pt.DataHolder(keys, x, y, budget=40)

    def answered(batch):
        with suppress(pt.BudgetExhausted):
            return batch, limited(batch)

    with ThreadPoolExecutor(30) as pool:
        answers = list(filter(None, pool.map(answered, batches)))
    assert len(answers) == 10 and all(free(batch).equal(scores) for batch, scores in answers)


def test_a_ledger_keeps_its_link_and_its_permissions(tmp_path):
    ask(holder(), 1).save(path := tmp_path / "ledger")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    ask(holder(), 2).save(link)
    (later := holder()).load(path)
    assert link.is_symlink() and later.spent == 3 and path.stat().st_mode & 0o777 == 0o640


def test_a_request_that_is_not_candidates_costs_nothing(tmp_path):
    torch.save(KEYS.vector()[None], tmp_path / "pickled")
    save_file({"theta": KEYS.vector()[None]}, tmp_path / "misnamed")
    for name in ("pickled", "misnamed", "absent"):
        with pytest.raises(pt.InputError, match="not a safetensors file of candidates"):
            holder().answer(tmp_path / name, ledger=tmp_path / "ledger")
    assert not (tmp_path / "ledger").exists()


def test_ledgers_of_format_1_still_open():
    (restored := holder()).load(Path(__file__).parent / "formats" / "ledger-1.json")
    assert (restored.spent, restored.bits) == (12, pytest.approx(151.219281))


def test_a_ledger_of_format_1_grows_into_format_2_and_is_never_called_private(tmp_path):
    old = Path(__file__).parent / "formats" / "ledger-1.json"
    (path := tmp_path / "ledger").write_bytes(old.read_bytes())
    ask(holder(), 1).save(path)
    assert json.loads(path.read_text())["entries"].items() > json.loads(old.read_text())["entries"].items()
    (private := holder(budget=100, epsilon=1)).load(old)
    assert (private.spent, private.remaining, private.epsilon_spent) == (12, 0, math.inf)
    with pytest.raises(pt.BudgetExhausted, match="answers without noise"):
        ask(private, 1)


def test_ledgers_of_format_2_still_open():
    (restored := holder(budget=10, epsilon=1)).load(Path(__file__).parent / "formats" / "ledger-2.json")
    assert (restored.spent, restored.remaining, len(restored.log.scores[1])) == (5, 5, 2)
    assert restored.epsilon_spent == pytest.approx(0.69, abs=0.01)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a ledger"),
        ("[]", "not a ledger"),
        (json.dumps({"format": 1, "entries": {"a": {"queries": -5, "bits": 0}}}), "damaged"),
        (json.dumps({"format": 1, "entries": {"a": {"queries": 5, "bits": math.nan}}}), "damaged"),
        (json.dumps({"format": 2, "entries": {"a": {"queries": 5, "bits": 1, "rho": -1}}}), "damaged"),
        (json.dumps({"format": 3}), "format 3"),
    ],
)
def test_another_file_is_neither_loaded_nor_overwritten(tmp_path, content, cause):
    (path := tmp_path / "file").write_text(content)
    used = ask(holder(), 3)
    for action in (used.load, used.save):
        with pytest.raises(pt.InputError, match=cause):
            action(path)
    assert used.spent == 3 and path.read_text() == content
    with pytest.raises(pt.InputError, match="Cannot read"):
        used.load(tmp_path / "absent")


def counted(values, digits):
    return math.log2(len({value if digits is None else float(f"{value:.{digits}g}") for value in values}))


@pytest.mark.parametrize("digits", [1, 2, 3, None])
def test_the_bound_holds_over_every_possible_score(digits):
    for rows in (1, 9, 10, 11, 99, 1000, 12_345):
        needed = counted((right / rows for right in range(rows + 1)), digits)
        assert needed <= bits_per_score("accuracy", rows, digits) == bits_per_score("top5", rows, digits) < needed + 0.2
    sizes = [(one, other) for one in range(1, 30) for other in range(1, 31 - one)]
    gaps = (abs(a / m - b / n) for m, n in sizes for a, b in itertools.product(range(m + 1), range(n + 1)))
    assert counted(gaps, digits) <= bits_per_score("demographic_parity", 30, digits)


def test_a_function_may_answer_with_any_number():
    anything = (float(f"{sign}{lead}e{power}") for sign in "+-" for lead in range(10) for power in range(-330, 310))
    needed = counted(anything, 1)
    assert needed <= bits_per_score(len, 4, 1) < needed + 0.1
    assert bits_per_score(len, 4, None) == bits_per_score(len, 4, 400) == 64
    assert ask(holder(metric=["accuracy", "top2"]), 3).bits == pytest.approx(6 * math.log2(5))
