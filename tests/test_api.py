"""A program that follows the docs works: every flag, name and call that they show is there."""

import inspect
import re

import pytest

import minasr

from helpers import ROOT

API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = ["audit", "train", "eval", "transcribe", "check", "score", "prepare", "lm", "average", "tune"]


def commands_in(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    return re.findall(rf"(?:^|`)(?:minasr |python )({'|'.join(COMMANDS)})(?:\.py)? ([^`\n|>#]*)", text, re.M)


def test_every_flag_in_a_documented_command_is_in_its_help(cli):
    helps = {name: cli(name, "--help-all" if name in ("train", "tune", "check") else "--help")[1] for name in COMMANDS}
    uses = [use for page in PAGES for use in commands_in(page)]
    assert len(uses) > 30
    for command, rest in uses:
        for flag in re.findall(r"--[a-z][a-z-]*", rest):
            assert re.search(rf"{flag}\b(?!-)", helps[command]), (command, flag)


def test_every_documented_name_is_public():
    names = set(re.findall(r"\bminasr\.(\w+)\b(?!\.)", API))
    assert len(names) > 8 and names <= {*minasr.__all__} <= {*dir(minasr)}


@pytest.mark.parametrize(("name", "arguments"), re.findall(r"^#+ `([\w.]+)\((.*)\)`", API, re.M))
def test_a_documented_signature_is_the_real_one(name, arguments):
    function = minasr
    for part in name.split("."):
        function = getattr(function, part)
    documented = eval(f"lambda {arguments}: None")
    real = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for parameter, wanted in zip(real, inspect.signature(documented).parameters.values(), strict=True):
        assert (parameter.name, parameter.kind, parameter.default) == (wanted.name, wanted.kind, wanted.default)


def test_the_documented_options_work(folders, tones):
    audio, corpus = tones["valid"].with_name("valid0.wav"), tones["valid"]
    ctc = minasr.load(folders["layer"], device="cpu", precision="fp32", fast=False, compile=False)
    options = {"beam": 2, "nbest": 2, "hotwords": ["do"], "batch_seconds": 60, "words": True, "guards": False}
    assert len(ctc.transcribe(audio, hotword_weight=2, lm=None, lm_weight=0.5, **options).alternatives) == 2
    assert [word.text for word in ctc.align(audio, "do re")] == ["do", "re"]
    options |= {"length_penalty": 0.5, "language": "de", "task": "translate", "prompt": "do", "long_form": "pauses"}
    assert minasr.load(folders["whisper"]).transcribe([audio], **options)[0].language == "de"
    reading = {"audio_column": "audio", "text_column": "text", "encoding": "utf-8", "max_unusable": 0.5}
    result = minasr.evaluate(ctc, [corpus, corpus], normalizer="none", beam=2, **reading)
    assert len(result.references) == len(result.hypotheses) == 14 and result.rescored("basic").normalizer == "basic"
    assert all(value == getattr(result, key) for key, value in result.as_dict().items())
