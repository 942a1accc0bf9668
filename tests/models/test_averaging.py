"""Means of checkpoints."""

from contextlib import closing

import pytest
import torch

import minasr

from helpers import (
    read_jsonl,
    run_training,
    same_weights,
    sung,
    weights_of,
    write_jsonl,
)


@pytest.mark.parametrize(("model", "name"), [("ctc", "layer"), ("whisper", "whisper")])
def test_average_mixes_a_fine_tune_with_its_start(folders, quicker, cli, model, name):
    run_training(**quicker | {"init": folders[name]}, model=model, language="de", restyle=False)
    assert cli("average", folders[name], quicker["out"] / "last", "--weights", 1, 3, "--out", "mean")[0] == 0
    start, tuned = minasr.load_checkpoint(folders[name]).model.state_dict(), weights_of(quicker["out"] / "last")
    for key, tensor in weights_of("mean").items():
        torch.testing.assert_close(tensor, 0.25 * start[key] + 0.75 * tuned[key])
    assert minasr.load("mean").transcribe(sung("do"), 16000).language == ("de" if model == "whisper" else None)


def test_average_keeps_added_characters_and_refuses_unlike_models(folders, quick, cli, tmp_path):
    rows = [
        row | {"audio": str(quick["train"].parent / row["audio"]), "text": "dö"} for row in read_jsonl(quick["train"])
    ]
    run_training(**quick | {"train": write_jsonl(tmp_path / "umlaut.jsonl", rows)})
    assert cli("average", folders["layer"], quick["out"] / "last", "--out", "mean")[0] == 0
    torch.testing.assert_close(
        weights_of("mean")["lm_head.weight"][32], weights_of(quick["out"] / "last")["lm_head.weight"][32]
    )
    for arguments, message in [
        ([folders["layer"], folders["s2t"], "--out", "other"], "different architectures"),
        ([folders["layer"], "mean", "--out", "other", "--weights", 1], "one number for each"),
        ([folders["layer"], "mean", "--out", "mean"], "exists already"),
    ]:
        status, _, err = cli("average", *arguments)
        assert status == 2 and message in err


def test_a_share_of_the_start_is_saved_and_training_goes_on_without_it(quick):
    run_training(**quick | {"out": "plain"})
    for steps in (3, 6):  # resumed halfway, at the learning rates of the whole run
        with closing(minasr.train(minasr.TrainConfig(**quick, start_share=0.25, device="cpu"))) as reports:
            last = next(report for report in reports if (report.kind, report.step) == ("validation", steps))
    start, plain, mixed = (
        minasr.load_checkpoint(each).model for each in (quick["init"], "plain/last", quick["out"] / "last")
    )
    for name, weight in mixed.named_parameters():
        torch.testing.assert_close(weight, 0.75 * plain.get_parameter(name) + 0.25 * start.get_parameter(name))
    assert not same_weights("plain/last", quick["out"] / "last")
    assert minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).cer == last.cer
