"""What each release stored still opens, and what it offered is still accepted. See released/make.py."""

import inspect
import json
import operator
from dataclasses import asdict, fields
from pathlib import Path

import pytest

import minasr
from minasr.cli.main import build_parser

from helpers import WRITTEN_AT, flags_of, read_jsonl, run_training, same_weights, stored_copy, stored_settings

RECOGNISERS = ["ctc", "s2t", "whisper"]
RUNS = [*RECOGNISERS, "pretrain"]


@pytest.fixture(params=WRITTEN_AT)
def release(request):
    return Path(__file__).parent / "released" / request.param


@pytest.fixture
def interface(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture
def stored(release, tmp_path):
    return stored_copy(release.name, tmp_path)


def expected(stored, name):
    return json.loads((stored / "expected.json").read_text())[name]


def corpus_of(stored):
    return {name: stored / "corpus" / f"{name}.jsonl" for name in ("train", "valid")}


def missing_keys(released, now, path=""):
    """The keys, at any depth, that the released value has and today's lacks."""
    if isinstance(released, dict):
        lost = [f"{path}.{key}" for key in released if key not in now]
        return lost + [deep for key in released if key in now for deep in missing_keys(released[key], now[key], key)]
    if isinstance(released, list) and released and isinstance(released[0], dict):
        return missing_keys(released[0], now[0], path)
    return []


@pytest.mark.parametrize("name", RECOGNISERS)
def test_a_stored_run_scores_as_it_did(stored, name):
    result = minasr.evaluate(minasr.load(stored / name / "last"), corpus_of(stored)["valid"])
    assert [result.wer, result.cer, result.hypotheses] == [
        expected(stored, name)[key] for key in ("wer", "cer", "hypotheses")
    ]
    best = json.loads((stored / name / "summary.json").read_text())["best"]
    assert minasr.evaluate(minasr.load(stored / name), corpus_of(stored)["valid"]).cer == best["cer"]


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_its_summary_again(release, stored, name, cli):
    before = json.loads((stored / name / "summary.json").read_text())
    test = {"test": corpus_of(stored)["valid"]} if name in RECOGNISERS else {}
    status, out, _ = cli("train", *flags_of(**stored_settings(stored, name), **test, out=stored / name))
    after = json.loads((stored / name / "summary.json").read_text())
    assert status == 0 and f"The best model, from step {before['best']['step']}" in out
    assert [after[key] for key in ("first", "best", "last")] == [before[key] for key in ("first", "best", "last")]
    assert not missing_keys(before, after) and same_weights(stored / name / "last", release / name / "last")


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_continues_with_the_losses_that_it_would_have_had(stored, name):
    history = read_jsonl(stored / name / "metrics.jsonl")
    reports = run_training(**stored_settings(stored, name), out=stored / name, max_steps=10)
    losses = [report.loss for report in reports if report.kind == "step"]
    assert reports[0].step == 4 and losses == pytest.approx(expected(stored, name)["later_losses"], rel=1e-3)
    assert read_jsonl(stored / name / "metrics.jsonl")[:3] == history
    assert [line["step"] for line in read_jsonl(stored / name / "steps.jsonl")] == list(range(1, 11))


@pytest.mark.parametrize("release", ["410c177"], indirect=True)
@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_has_the_losses_of_the_last_release(stored, name):
    reports = run_training(
        **stored_settings(stored, name), init=stored / "start" / name, restyle=False, out="new", max_steps=10
    )
    losses = [report.loss for report in reports if report.kind == "step"]
    assert losses == pytest.approx(expected(stored, name)["first_losses"], rel=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_has_the_released_reports_and_files(stored, name):
    test = {"test": corpus_of(stored)["valid"]} if name in RECOGNISERS else {}
    reports = run_training(
        **stored_settings(stored, name), **test, init=stored / "start" / name, out="new", max_steps=4
    )
    for report in reports:
        assert set(expected(stored, name)["reports"][report.kind]) <= report.metrics.keys()
    for path in (stored / name).rglob("*"):
        new = Path("new", path.relative_to(stored / name))
        assert new.exists() or path.name == "curves.png"  # which tests/run/test_steps.py draws
        if path.name in ("settings.json", "summary.json", "training_state.json") or new == Path("new/last/minasr.json"):
            assert not missing_keys(json.loads(path.read_text()), json.loads(new.read_text()))
        elif path.suffix == ".jsonl":
            assert not missing_keys(read_jsonl(path)[-1], read_jsonl(new)[-1])


def test_a_stored_search_opens_and_goes_on(stored, cli):
    def trials():
        return [json.loads(path.read_text()) for path in sorted(stored.glob("search/trials/*.json"))]

    before = trials()
    flags = flags_of(**corpus_of(stored), init=stored / "start" / "ctc", max_steps=2, out=stored / "search", fast=False)
    status, out, _ = cli("tune", "--trials", 2, *flags)
    assert status == 0 and f"from trial {min(before, key=lambda trial: trial['value'])['number']}" in out
    assert cli("tune", "--trials", 3, *flags)[0] == 0
    *earlier, new = trials()
    assert earlier == before and new["value"] is not None and not missing_keys(before[0], new)
    assert minasr.load(stored / "search").transcribe(stored / "corpus" / "valid0.wav").error is None


def test_every_released_flag_is_accepted(interface):
    needed = {"prepare": ["input", "--out", "x", "--checkpoint", "x"], "average": ["input", "--out", "x"]}
    needed |= dict.fromkeys(("transcribe", "check", "score"), ["input"])
    parser = build_parser()
    for command, uses in interface["flags"].items():
        for use in uses:
            assert parser.parse_args([command, *needed.get(command, []), *use.split()]).command == command


def test_every_released_name_and_argument_is_there(interface):
    assert all(getattr(minasr, name) and name in minasr.__all__ for name in interface["names"])
    assert interface["settings"].items() <= asdict(minasr.TrainConfig()).items()
    for kind, names in interface["fields"].items():
        assert [each.name for each in fields(getattr(minasr, kind))][: len(names)] == names
    for function, released in interface["arguments"].items():
        now = inspect.signature(operator.attrgetter(function)(minasr)).parameters
        for position, (name, kind, default) in enumerate(released):
            assert now[name].kind.name == kind
            assert (None if now[name].default is now[name].empty else now[name].default) == default
            assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(name) == position


def test_the_released_calls_work(stored, interface):
    audio, corpus = stored / "corpus" / "valid0.wav", corpus_of(stored)["valid"]
    ctc = minasr.load(stored / "ctc", device="cpu", precision="fp32", fast=False, compile=False)
    options = {"beam": 2, "nbest": 2, "hotwords": ["do"], "batch_seconds": 60, "words": True, "guards": False}
    assert len(ctc.transcribe(audio, hotword_weight=2, lm=None, lm_weight=0.5, **options).alternatives) == 2
    assert [word.text for word in ctc.align(audio, "do re")] == ["do", "re"]
    options |= {"length_penalty": 0.5, "language": "de", "task": "translate", "prompt": "do", "long_form": "pauses"}
    assert minasr.load(stored / "whisper" / "last").transcribe([audio], **options)[0].language == "de"
    reading = {"audio_column": "audio", "text_column": "text", "encoding": "utf-8", "max_unusable": 0.5}
    result = minasr.evaluate(ctc, [corpus, corpus], normalizer="none", beam=2, **reading)
    assert len(result.references) == len(result.hypotheses) == 6 and result.rescored("basic").normalizer == "basic"
    for key in interface["eval"].keys() - {"comparison", "by", "confusions"}:
        assert result.as_dict()[key] == getattr(result, key)


def test_the_commands_print_every_released_key(stored, interface, cli):
    scoring = ["--checkpoint", stored / "ctc", "--data", corpus_of(stored)["valid"], "--compare", stored / "start/ctc"]
    out = cli("eval", *scoring, "--json", "--by", "speaker", "--confusions", 1, "--hypotheses", "h.jsonl")[1]
    assert not missing_keys(interface["eval"], json.loads(out))
    assert not missing_keys(interface["hypotheses"], read_jsonl("h.jsonl")[0])
    audio = stored / "corpus" / "valid0.wav"
    out = cli("transcribe", "--checkpoint", stored / "ctc", audio, "--format", "json", "--no-guards")[1]
    assert interface["transcribe"]["words"] and not missing_keys(interface["transcribe"], json.loads(out))
