"""Units and their records: reuse, resuming, other data, workers and verification."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from privtune.errors import InputError, MissingData, VerificationFailed
from privtune.lab import Lab, grid
from privtune.lab.engine.provenance import processor
from privtune.lab.engine.records import checksum, decode, encode, read_record
from privtune.lab.engine.units import source_digest
from privtune.leakage.recipes import Recipe, random_recipes, table_1
from privtune.models import mlp, predict, seeded
from test_adult import PLAIN, read

SETTING = 3


def noisy(seed, scale=1.0):
    with seeded(seed):
        values = scale * torch.randn(200, 200)
    return {"value": (values @ values).mean(), "flags": values[0, :11] > 0, "curve": [1.0, float("nan")]}


def mean_age(data, seed):
    return {"age": data.load()["all"].x.age.mean() + seed}


def train(seed):
    with seeded(seed):
        return {"weights": mlp(2, 3).state_dict()}


def use(source):
    return {"output": predict(source.load_into(mlp(2, 3)), torch.ones(1, 2)).item()}


@pytest.fixture
def lab(tmp_path):
    return lambda **options: Lab("test", **{"out": str(tmp_path / "out"), "data": str(tmp_path)} | options)


@pytest.fixture
def records(tmp_path):
    return lambda: sorted((tmp_path / "out" / "records").rglob("*.json"))


def define(tmp_path, code):
    """The function `unit` of `code`, as if from a notebook cell."""
    path = tmp_path / f"cell{abs(hash(code))}.py"
    path.write_text(code)
    exec(compile(code, str(path), "exec"), names := {"__name__": "cell"})
    return names["unit"]


def test_only_new_settings_are_computed_and_stored_results_equal_fresh_ones(lab, capsys):
    first = lab().run(noisy, grid(seed=[0, 1]))
    again = lab().run(noisy, grid(seed=[0, 1], scale=[1.0, 2.0]))
    assert "read 2 stored record(s), computed 2" in capsys.readouterr().out
    assert again.value[again.scale == 1].tolist() == first.value.tolist()
    assert again["flags"][0].tolist() == noisy(0)["flags"].tolist()


def test_the_key_follows_the_code_but_not_its_layout(tmp_path):
    plain = "def helper(a):\n    return a + 1\ndef unit(a):\n    return {'v': helper(a)}\n"
    dressed = plain.replace("def unit(a):", 'def unit(\n  a: int,\n):\n    """Why."""\n    # How.').replace("'", '"')
    digests = [
        source_digest(define(tmp_path, c))
        for c in (plain, dressed, plain.replace("'v'", "'w'"), plain.replace("1", "2"))
    ]
    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.parametrize("default", ["STEP", "2 * STEP", "[STEP]", "inner"])
def test_the_key_follows_a_helpers_default_values(tmp_path, default):
    code = f"def inner():\n    return 1\ndef helper(a, *, b, c={default}):\n    return c\ndef unit(a):\n    helper(a)\n"
    before, again, after = (
        source_digest(define(tmp_path, f"STEP = {value}{comment}\n" + code.replace("return 1", f"return {value}")))
        for value, comment in ((1, ""), (1, "  # again"), (2, ""))
    )
    assert before == again != after


def test_rows_of_booleans_come_back_from_within_lists():
    rows = [torch.tensor([True, False, True]), torch.tensor([False])]
    back = decode(encode({"rows": rows, "nested": [{"row": rows[0]}]}))
    assert [row.tolist() for row in back["rows"]] == [row.tolist() for row in rows]
    assert back["nested"][0]["row"].tolist() == [True, False, True]


def test_a_searched_recipe_comes_back_exactly_and_a_measurement_rounded():
    [recipe] = random_recipes(table_1(), 1, seed=0)
    stored = json.loads(json.dumps(encode({"recipe": asdict(recipe), "measured": recipe.learning_rate + 0})))
    assert Recipe(**stored["recipe"]) == recipe and stored["measured"] != recipe.learning_rate


def test_an_edited_record_is_refused_and_kept_until_fresh(lab, records):
    true = lab().run(noisy, seed=0).value[0]
    edit(records()[0], lambda record: record["result"].update(value=0.5), cover_up=False)
    with pytest.raises(VerificationFailed, match=f"{records()[0].name} was edited"):
        lab().run(noisy, seed=0)
    assert read_record(records()[0]).result["value"] == 0.5
    assert lab(fresh=True).run(noisy, seed=0).value[0] == lab().run(noisy, seed=0).value[0] == true


def test_a_reader_without_data_is_told_which_setting_has_no_record(tmp_path):
    read(tmp_path, PLAIN)
    with_data, without = Lab("test", data=str(tmp_path)), Lab("test")
    with_data.run(mean_age, data=with_data.dataset("adult"), seed=0)
    with pytest.raises(MissingData) as caught:
        without.run(mean_age, data=without.dataset("adult"), seed=7)
    setting, undo, line, files = caught.value._render_traceback_()
    assert setting == "This setting has no stored record: mean_age with seed = 7 (stored: 0)."
    assert "Undo" in undo and 'data = "' in line and "adult.data" in files


def test_a_home_folder_may_be_written_as_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PRIVTUNE_LOCAL", "~/local")
    for each in (Lab("test"), Lab("test", out="~/out")):
        each.run(noisy, seed=0)
    assert sorted(path.relative_to(tmp_path).parts[:2] for path in tmp_path.rglob("*.json")) == [
        ("home", "local"),
        ("home", "out"),
    ]


def test_the_unit_in_hand_is_noted_for_the_runner(lab, tmp_path):
    def unit(note):
        return {"text": Path(note).read_text()}

    note = tmp_path / "note"
    assert lab(running=str(note)).run(unit, note=str(note)).text[0] == f"unit(note='{note}')"
    assert note.read_text() == ""


def test_the_key_of_a_function_is_the_same_in_every_python_and_release():
    assert source_digest(noisy) == "86e87651"


def test_a_unit_may_not_read_globals_or_take_what_a_record_cannot_hold(lab):
    def reads_a_global(seed):
        return {"values": [SETTING * each for each in range(seed)]}

    with pytest.raises(InputError, match="Pass 'SETTING' as an argument"):
        lab().run(reads_a_global, seed=1)
    with pytest.raises(InputError, match="'scale' is a Tensor"):
        lab().run(noisy, seed=1, scale=torch.ones(1))


@pytest.mark.parametrize("damage", ['{"format": 1, "resu', "", "[]", "\0\0\0"])
def test_a_half_written_record_costs_only_its_unit(lab, records, capsys, damage):
    before = lab().run(noisy, grid(seed=range(3)))
    records()[1].write_text(damage)
    assert lab().run(noisy, grid(seed=range(3))).value.equals(before.value)
    assert "read 2 stored record(s), computed 1" in capsys.readouterr().out


def test_a_record_of_format_1_opens_and_a_newer_one_is_left_alone(lab, records):
    record = read_record(Path(__file__).parent / "formats" / "record-1.json")
    assert record.intact and decode(record.result)["flags"].tolist() == noisy(0)["flags"].tolist()
    lab().run(noisy, seed=0)
    records()[0].write_text(newer := '{"format": 99}')
    with pytest.raises(InputError, match="Upgrade privtune"):
        lab().run(noisy, seed=0)
    assert records()[0].read_text() == newer


def test_a_killed_run_resumes_from_its_finished_units(lab, tmp_path, capsys):
    code = "import os\ndef unit(n):\n    if n == 2 and os.environ.get('DIE'):\n        os.kill(os.getpid(), 9)\n"
    code += "    return {'v': n * n}\n"
    script = tmp_path / "run.py"
    script.write_text(code + "from privtune.lab import Lab, grid\nLab('test', out='out').run(unit, grid(n=range(5)))")
    assert subprocess.run([sys.executable, script], cwd=tmp_path, env=os.environ | {"DIE": "1"}).returncode == -9
    assert lab().run(define(tmp_path, code), grid(n=range(5))).v.tolist() == [0, 1, 4, 9, 16]
    assert "read 2 stored record(s), computed 3" in capsys.readouterr().out


def test_workers_give_the_results_of_this_process(lab, tmp_path):
    code = "import os, torch\ndef unit(seed):\n    torch.manual_seed(seed)\n    m = torch.randn(300, 300)\n"
    unit = define(tmp_path, code + "    return {'value': (m @ m).sum(), 'process': os.getpid()}\n")
    cluster = lab(workers=2, out=str(tmp_path / "cluster"))
    here, there = (each.run(unit, grid(seed=range(6))) for each in (lab(), cluster))
    cluster.finish()
    assert here.value.equals(there.value) and here.process[0] not in set(there.process)


def test_fresh_computes_a_shared_unit_once_a_run(lab, capsys):
    for options in (
        {},
        {"fresh": True, "run": "a"},
        {"fresh": True, "run": "a"},
        {"fresh": True, "run": "b"},
    ):
        lab(**options).run(noisy, seed=0)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == [
        "1.",
        "1.",
        "nothing.",
        "1.",
    ]


def test_without_the_runner_new_records_go_to_the_local_folder(tmp_path):
    Lab("test").run(noisy, seed=0)
    assert len(list((tmp_path / "local" / "laptop" / "records").rglob("*.json"))) == 1


def test_records_from_other_data_are_neither_used_nor_replaced(lab, tmp_path, records, capsys):
    def age(text, **options):
        if text:
            read(tmp_path, text)
        else:
            shutil.rmtree(tmp_path / "adult")
        # A new folder name each time, as a new process would have: a process reads each folder once.
        (alias := tmp_path / f"alias{time.monotonic_ns()}").mkdir()
        if text:
            shutil.copytree(tmp_path / "adult", alias / "adult")
        each = lab(data=str(alias), **options)
        return each.run(mean_age, data=each.dataset("adult"), seed=0).age[0]

    older = PLAIN.replace("31,", "34,")
    original = age(PLAIN)
    assert age(older) == pytest.approx(original + 1)
    assert "other data" in capsys.readouterr().out
    assert age(None) == original
    assert age(older, fresh=True) == age(None) == pytest.approx(original + 1)
    assert len(records()) == 1 and str(tmp_path) not in records()[0].read_text()


def test_real_data_is_never_silently_replaced_by_the_stand_in(lab):
    assert lab(profile="quick", data=None).dataset("adult").stand_in
    for each in (lab(profile="quick"), lab(profile="laptop", data=None)):
        with pytest.raises(MissingData, match=r"adult\.data"):
            each.run(mean_age, data=each.dataset("adult"), seed=0)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_lost_weights_are_trained_again_only_when_needed(lab, tmp_path, capsys, damage):
    def output(**options):
        each = lab(**options)
        return each.run(use, source=each.run(train, seed=0).weights[0]).output[0]

    before = output()
    damage(next((tmp_path / "out" / "cache").iterdir()))
    assert output() == before and "again" not in capsys.readouterr().out
    shutil.rmtree(tmp_path / "out" / "records" / "test.use")
    assert output() == before and "Training 1 network(s) again" in capsys.readouterr().out


def verify(lab, function, seeds=range(8), **options):
    each = lab(verify=True, **options)
    each.run(function, grid(seed=seeds))
    each.finish()


def edit(path, change, *, cover_up):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record | ({"checksum": checksum(record["result"])} if cover_up else {})))


def test_verify_passes_true_records_and_catches_any_edited_one(lab, records, capsys):
    lab().run(noisy, grid(seed=range(8)))
    verify(lab, noisy)
    assert "recomputed 3 unit(s): no problem" in capsys.readouterr().out
    for path in records():
        true = path.read_text()
        edit(path, lambda record: record["result"].update(value=0.5), cover_up=False)
        with pytest.raises(VerificationFailed, match="was edited"):
            verify(lab, noisy)
        path.write_text(true)


def test_verify_catches_stale_results_and_allows_for_another_processor(lab, records, capsys):
    def shift(by, **provenance):
        def change(record):
            record["result"]["value"] += by
            record["provenance"].update(provenance)

        for path in records():
            edit(path, change, cover_up=True)

    lab().run(noisy, grid(seed=range(8)))
    shift(0.02)
    with pytest.raises(VerificationFailed, match="'value' is stored as"):
        verify(lab, noisy)
    shift(0, device="cpu: another")
    verify(lab, noisy)
    assert "within their statistical spread (other device)" in capsys.readouterr().out
    shift(5)
    with pytest.raises(VerificationFailed, match="'value' is stored as"):
        verify(lab, noisy)


def unrepeatable(seed):
    return {"value": random.SystemRandom().uniform(0, 0.01), "epsilon_spent": 1.0}


def test_verify_allows_for_private_noise_and_still_catches_a_wrong_result(lab, records, capsys):
    lab().run(unrepeatable, grid(seed=range(3)))
    verify(lab, unrepeatable, range(3))
    assert "within their statistical spread (other noise)" in capsys.readouterr().out
    for path in records():
        edit(path, lambda record: record["result"].update(value=0.5), cover_up=True)
    with pytest.raises(VerificationFailed, match="'value' is stored as"):
        verify(lab, unrepeatable, range(3))


def elsewhere(paths, change=lambda result: None):
    for path in paths:
        edit(path, lambda record: record["provenance"].update(device="cpu: another"), cover_up=True)
        edit(path, lambda record: change(record["result"]), cover_up=True)


def described(seed):
    rows = torch.arange(100) % 2 == 0
    return {"status": "ok", "winner": f"no. {seed}", "risk": 0.05 + seed / 2000, "rows": [rows], "names": ["a", None]}


@pytest.mark.parametrize(
    ("change", "caught_elsewhere"),
    [
        ({"status": "collapsed"}, True),
        ({"names": ["a", "b"]}, True),
        ({"risk": 0.075}, True),
        ({"winner": lambda: f"no. {time.monotonic_ns()}"}, False),
        ({"rows": encode([torch.arange(100) % 2 == 1])}, False),  # other rows, and as many
    ],
)
def test_verify_compares_text_single_rows_and_small_numbers(lab, records, change, caught_elsewhere):
    lab().run(described, grid(seed=range(8)))
    [(name, value)] = change.items()
    for path in records():
        edit(path, lambda record: record["result"].update({name: value() if callable(value) else value}), cover_up=True)
    with pytest.raises(VerificationFailed, match=name):
        verify(lab, described)
    elsewhere(records())
    with pytest.raises(VerificationFailed, match=name) if caught_elsewhere else nullcontext():
        verify(lab, described)


def few(setting, seed):
    return {"risk": 0.05 + (seed / 1000 if setting else 0)}


@pytest.mark.parametrize(("shift", "caught"), [(0.004, False), (0.006, True)])
def test_a_few_seeds_that_agree_by_chance_borrow_the_spread_of_other_settings(lab, records, shift, caught):
    calls = grid(setting=range(3), seed=range(3))
    lab().run(few, calls)
    elsewhere(records(), lambda result: result.update(risk=result["risk"] + shift))
    for path in records():  # so that the sample is of setting 0
        edit(path, lambda each: each["provenance"].update(seconds=99 * each["arguments"]["setting"]), cover_up=True)
    checking = lab(verify=True)
    checking.run(few, calls)
    with pytest.raises(VerificationFailed, match=r"tolerance 0\.005") if caught else nullcontext():
        checking.finish()


def jumping(seed):
    return {"curve": [100.0, 50.0 if seed % 2 else 100.0, 100.0]}


def test_on_another_processor_a_curve_may_jump_where_no_stored_seed_did(lab, records):
    lab().run(jumping, grid(seed=range(8)))
    elsewhere(records(), lambda result: result["curve"].insert(0, result["curve"].pop()))
    verify(lab, jumping)


def test_a_processor_whose_training_is_repeated_to_the_bit_counts_as_this_one(lab, tmp_path, records):
    def run(**options):
        each = lab(**options)
        each.run(use, source=each.run(train, seed=0).weights[0])
        each.finish()

    run()
    elsewhere(records())
    run(verify=True)
    elsewhere(records()[1:], lambda result: result.update(output=result["output"] + 0.01))
    with pytest.raises(VerificationFailed, match=r"'output'.*tolerance 0\.002"):
        run(verify=True)


def test_processors_of_one_name_differ_by_their_instruction_sets(monkeypatch):
    names = set()
    for instructions in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", instructions.__str__)
        names.add(processor())
    assert len(names) == 2


def searched(trials, seed):
    return {"table": {"status": ["ok"] * trials, "error": [0.01 * number for number in range(trials)]}}


def test_verify_trains_lost_networks_to_check_the_units_that_use_them(lab, tmp_path):
    def run(**options):
        each = lab(**options)
        each.run(use, source=each.run(train, seed=0).weights[0])
        each.finish()

    run()
    shutil.rmtree(tmp_path / "out" / "cache")
    run(verify=True)
    shutil.rmtree(tmp_path / "out" / "cache")
    path = next((tmp_path / "out" / "records" / "test.use").iterdir())
    edit(path, lambda record: record["result"].update(output=99.0), cover_up=True)
    with pytest.raises(VerificationFailed, match="'output' is stored as 99"):
        run(verify=True)


def test_verify_counts_a_gpus_seconds_for_more(lab, records, capsys):
    lab().run(noisy, grid(seed=range(8)))
    for device, count in (("cpu: another", 3), ("cuda: another", 1)):
        timing = {"seconds": 10, "device": device}
        for path in records():
            edit(path, lambda record, timing=timing: record["provenance"].update(timing), cover_up=True)
        verify(lab, noisy)
        assert f"recomputed {count} unit(s)" in capsys.readouterr().out


def same_network(seed):
    return train(0)


@pytest.mark.parametrize("slow", range(3))
def test_verify_takes_no_unit_for_quick_that_reused_a_slow_ones_network(lab, records, capsys, slow):
    lab().run(same_network, grid(seed=range(3)))
    edit(records()[slow], lambda record: record["provenance"].update(seconds=40), cover_up=True)
    verify(lab, same_network, range(3))
    assert "recomputed 1 unit(s)" in capsys.readouterr().out


def test_verify_repeats_the_opening_of_a_search(lab, records):
    lab().run(searched, trials=30, seed=0)
    edit(records()[0], lambda record: record["provenance"].update(seconds=5000), cover_up=True)
    edit(records()[0], lambda record: record["result"]["table"]["error"].__setitem__(20, 9), cover_up=True)

    def check():
        checking = lab(verify=True)
        checking.run(searched, trials=30, seed=0)
        checking.finish()

    check()  # trial 20 is not reached
    edit(records()[0], lambda record: record["result"]["table"]["error"].__setitem__(3, 9), cover_up=True)
    with pytest.raises(VerificationFailed, match="is stored as 9 "):
        check()


def probed(seed):
    return {"table": {"error": [0.5438], "probe_race": [0.1026]}}


@pytest.mark.parametrize(
    ("column", "shift", "caught"), [("probe_race", 0.003, 0), ("probe_race", 0.02, 1), ("error", 0.003, 1)]
)
def test_verify_allows_a_probe_alone_more_rounding(lab, records, column, shift, caught):
    lab().run(probed, seed=0)
    stored = [probed(0)["table"][column][0] + shift]
    edit(records()[0], lambda record: record["result"]["table"].update({column: stored}), cover_up=True)
    with pytest.raises(VerificationFailed, match=column) if caught else nullcontext():
        verify(lab, probed, [0])


@pytest.mark.parametrize("module", ["cell", "privtune.lab.steps.shared"])
def test_adopt_keeps_records_only_if_the_new_code_agrees(lab, tmp_path, capsys, module):
    old, refactored, wrong = (
        define(tmp_path, f"__name__ = {module!r}\ndef unit(seed):\n    return {{'v': {body}}}\n")
        for body in ("2 * seed", "seed + seed", "seed + 99")
    )
    lab().run(old, grid(seed=range(8)))
    with pytest.raises(VerificationFailed, match="no record"):
        verify(lab, refactored)
    with pytest.raises(VerificationFailed, match="stored as"):
        verify(lab, wrong, adopt=True)
    verify(lab, refactored, adopt=True)
    lab().run(refactored, grid(seed=range(8)))
    assert "read 8 stored record(s), computed nothing" in capsys.readouterr().out
