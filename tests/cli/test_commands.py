"""The command line: results on stdout, and one message with status 2 for a user's mistake."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

import minasr
from minasr.cli.main import COMMANDS, build_parser
from minasr.config import read_toml

from helpers import ROOT, flags_of, noise, read_jsonl, run_python, weights_of, write_jsonl


def test_help_answers_before_torch_is_imported():
    result = run_python("-X", "importtime", ROOT / "train.py", "--help-all")
    assert (
        result.returncode == 0
        and "--batch-seconds" in result.stdout
        and not re.search(r"\| +torch$", result.stderr, re.M)
    )


@pytest.mark.parametrize("command", ["train", "tune", "check"])
def test_help_fits_a_screen_and_help_all_has_the_rest(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "100")
    brief, whole = cli(command, "--help")[1], cli(command, "--help-all")[1]
    assert len(brief.splitlines()) <= 45 and "--init" in brief and "--help-all" in brief
    assert "--max-unusable" not in brief and "--max-unusable" in whole


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_groups_examples_and_a_sentence_for_every_flag(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0 and f"examples:\n  minasr {command}" in out and "None" not in out
    parser = build_parser()._subparsers._group_actions[0].choices[command]
    for action in parser._actions[1:]:
        assert action.help[0].isupper() and action.help.endswith(".") and len(action.help.split()) > 3, action.dest
    for example in COMMANDS[command][2]:
        build_parser().parse_args(example.split()[1:])


def test_with_no_flags_it_trains_on_the_sample_and_eval_finds_the_run(cli):
    status, out, err = cli("train", "--model", "ctc", "--init", "scratch", "--max-steps", 1)
    assert status == 0 and "test WER" in out and "minasr eval --checkpoint runs/ctc-sample" in out
    assert all(fact in err for fact in ("padding", "fp32", "Expected", "of disk", "step 0: WER"))
    status, out, err = cli("eval")
    assert status == 0 and "basic normaliser" in out and "newest run: runs/ctc-sample" in err.replace("\\", "/")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --epoch 3", "Did you mean --epochs"),
        ("train --model rnn", "invalid choice"),
        ("train --lr nan", "--lr must be above 0"),
        ("train --epochs 0", "--epochs must be at least 1"),
        ("train --config bad.toml", "bad.toml, line 2: there is no setting 'max_step'. Did you mean 'max_steps'"),
        ("train --config none.toml", "none.toml cannot be read"),
        ("train --init scratch --train none.jsonl", "none.jsonl does not exist"),
        ("train --init scratch --train gone.jsonl", "gone.jsonl, line 1"),
        ("train --init scratch --test none.jsonl", "none.jsonl does not exist"),
        ("train --init scratch --out mine", "holds other files"),
        ("train --init scratch --out bad.toml", "cannot be used as a folder"),
        ("train --init scratch --size huge", "Choose from: small"),
        ("train --init mine", "no config.json"),
        ("train --init scratch --device cuda:99", "GPU"),
        ("train --model whisper --init scratch", "--model s2t"),
        ("train --model whisper --init CTC", "Use --model ctc"),
        ("train --label-smoothing 0.1", "does not apply"),
        ("train --init nobody/nothing", "--init scratch"),
        ("eval", "no run in"),
        ("eval --checkpoint CTC --data gone.jsonl", "gone.jsonl, line 1"),
        ("eval --checkpoint CTC --data gone.jsonl --hypotheses gone.jsonl", "would be overwritten"),
        ("eval --checkpoint CTC --beam 0", "--beam must be"),
        ("eval --checkpoint CTC --prompt hi", "does not apply"),
        ("eval --checkpoint CTC --by room", "no column 'room'"),
        ("eval --checkpoint CTC --lm-bonus nan", "--lm-bonus must be a finite number"),
        ("transcribe --checkpoint CTC none.wav --format srt,doc", "not 'doc'"),
        ("transcribe --checkpoint CTC none.wav --line-width 5", "--line-width must be at least 10"),
        ("transcribe --checkpoint CTC none.wav", "none.wav does not exist"),
        ("tune --init scratch --config space.toml", "seed in [space]"),
    ],
)
def test_a_mistake_gets_one_message_and_overwrites_nothing(cli, folders, monkeypatch, tmp_path, arguments, message):
    def offline(*_, **__):
        asked.append(True)
        raise LocalEntryNotFoundError("no network")

    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    Path("mine").mkdir()
    files = {
        "bad.toml": "lr = 1e-4\nmax_step = 3\n",
        "space.toml": "[space]\nseed = [1, 2]\n",
        "mine/settings.json": "{}",
    }
    files["gone.jsonl"] = '{"audio": "gone.wav", "text": "hello"}\n'
    for name, text in files.items():
        Path(name).write_text(text)
    status, out, err = cli(*(folders["group"] if word == "CTC" else word for word in arguments.split()))
    assert (status, out, err.count("error: ")) == (2, "", 1) and message in err
    assert asked or "nobody/nothing" not in arguments
    assert (
        all(Path(name).read_text() == text for name, text in files.items()) and len(list(Path("mine").iterdir())) == 1
    )


def test_a_config_file_in_any_encoding_with_flags_on_top(quick, cli):
    Path("conf").mkdir(), Path("conf/t.jsonl").touch()
    Path("conf/a.toml").write_text(
        "max-steps = 1e3\r\ntrain = 't.jsonl'\r\nlr = 1\r\naugment = false\r\n", encoding="utf-16"
    )
    assert read_toml(Path("conf/a.toml")) == {
        "max_steps": 1000,
        "train": str(Path("conf/t.jsonl")),
        "lr": 1.0,
        "augment": False,
    }
    assert "Finished at step 6" in cli("train", "--config", "conf/a.toml", *flags_of(**quick))[1]


def test_settings_survive_the_trip_through_flags():
    from minasr.cli.flags import train_config

    config = minasr.TrainConfig(
        model="whisper", train=["a b", "c"], augment=False, restyle=False, compile=True, lr=3e-5, max_steps=0
    )
    assert train_config(build_parser().parse_args(["train", *config.as_flags()]))[0] == config


def test_check_lists_every_kind_of_unusable_row(quick, cli, tmp_path):
    good = [row | {"audio": str(quick["train"].parent / row["audio"])} for row in read_jsonl(quick["train"])]
    (soundfile.write("silent.wav", np.zeros(8000), 16000), soundfile.write("long.wav", noise(61 * 16000), 16000))
    Path("broken.wav").write_text("no")
    bad = [{"audio": f"{name}.wav", "text": "do"} for name in ("gone", "broken", "silent", "long")]
    bad += [good[0] | {"text": ""}, good[0] | {"text": "do " * 50}]
    corpus = write_jsonl(tmp_path / "c.jsonl", [*bad, *good, good[1] | {"text": "dö"}])
    valid = write_jsonl(tmp_path / "v.jsonl", good[6:9])
    status, out, err = cli("check", "--init", quick["init"], corpus, "--valid", valid)
    assert status == 2 and "6 of 31" in err and "--max-unusable 0.8" in err and "Adding 1 character to" in err
    assert "hours" in out and "####" in out and "leaves out 3 clips" in out and "22 clips can be used" in out
    reasons = {row["line"]: row["reason"] for row in read_jsonl("unusable.jsonl")}
    assert all(
        word in reasons[line]
        for line, word in enumerate(["no such", "decoded", "silent", "limit is 60", "no transcript", "frames"], 1)
    )

    settings = quick | {"train": corpus, "valid": valid, "max_steps": 1}
    assert cli("train", *flags_of(**settings))[0] == 2
    status, out, _ = cli("train", *flags_of(**settings, max_unusable=0.9))
    assert status == 0 and "left out 6 clips" in out and "left out 3 training clips" in out


def test_with_no_valid_a_part_is_held_out_and_it_is_said(quick, cli):
    assert "holding out 2 of 24 clips" in cli("train", *flags_of(**quick | {"valid": None, "max_steps": 0}))[2]


def test_control_characters_in_text_cannot_steer_the_terminal(quick, cli, tmp_path):
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"audio": "\x1b[2Jgone.wav", "text": "do"}])
    status, out, err = cli("check", "--init", quick["init"], corpus)
    assert status == 2 and "\\u001b[2Jgone.wav" in err and "\x1b" not in out + err


@pytest.mark.parametrize(
    ("name", "flags"),
    [("group", "--language de"), ("group", "--lm-weight 2"), ("group", "--length-penalty 2"), ("s2t", "--language de"),
     ("whisper", "--hotword-weight 2"), ("whisper", "--nbest 2 --beam 2"), ("group", "--line-width 30")],
)  # fmt: skip
def test_a_flag_that_does_nothing_gets_a_warning(folders, cli, name, flags):
    soundfile.write("a.wav", noise(8000), 16000)
    command = "transcribe", "a.wav", "--checkpoint", folders[name], "--no-guards"
    status, _, err = cli(*command, *flags.split())
    assert status == 0 and flags.split()[0] in err and "no effect" in err and "no effect" not in cli(*command)[2]


def test_a_launchers_variables_do_not_silence_transcribe(folders, cli, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    soundfile.write("a.wav", noise(8000), 16000)
    assert cli("transcribe", "a.wav", "--checkpoint", folders["group"])[1].strip()


def test_an_empty_path_a_share_over_one_and_huge_weights(folders, cli):
    assert cli("transcribe", "--checkpoint", folders["layer"], "")[0] == 2
    assert "at most 1" in cli("train", "--max-unusable", 1.0005)[2]
    assert cli("average", folders["layer"], folders["layer"], "--weights", 1e39, 1e39, "--out", "mixed")[0] == 0
    assert torch.equal(*(weights_of(each)["lm_head.weight"] for each in ("mixed", folders["layer"])))


def test_a_number_of_5000_digits_can_be_scored(cli):
    Path("both.csv").write_text(f"reference,hypothesis\n{'7' * 5000} do,do\n")
    assert cli("score", "both.csv", "--normalizer", "whisper-english")[0] == 0


def test_a_config_files_shards_and_hotwords_start_from_its_folder():
    Path("project").mkdir()
    for name in ("train-0.tar", "terms.txt"):
        Path("project", name).touch()
    Path("project/run.toml").write_text('train = "train-{0..1}.tar"\nhotwords = "terms.txt"\n')
    wanted = {"train": str(Path("project/train-{0..1}.tar")), "hotwords": str(Path("project/terms.txt"))}
    assert read_toml(Path("project/run.toml")) == wanted


def test_a_config_file_that_is_nested_too_deeply_is_refused_for_that(cli):
    Path("run.toml").write_text("train = " + "[" * 5000)
    status, _, err = cli("train", "--config", "run.toml")
    assert status == 2 and "run.toml is nested too deeply" in err


def test_the_suggested_eval_reads_the_corpus_as_training_did(quick, cli):
    out = cli("train", *flags_of(**quick | {"max_steps": 0, "text_column": "text"}))[1]
    assert "--text-column text" in out.splitlines()[-1]
