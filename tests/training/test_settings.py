"""Settings that are refused or warned of before step 1."""

import os

import pytest
import soundfile

import minasr
from minasr.core.types import UserError

from helpers import (
    run_training,
    sung,
    write_jsonl,
)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora": 2, "freeze": "encoder"}, "nothing to adapt"), ({"language": "de"}, "--language has no effect"),
     ({"valid_share": 0.2}, "--valid-share has no effect")],
)  # fmt: skip
def test_a_setting_that_does_nothing_gets_a_warning(quick, settings, message, caplog):
    assert run_training(**quick | {"max_steps": 1}, **settings)[-1].step == 1 and message in caplog.text


@pytest.mark.parametrize("fault", ["no text", "bad audio"])
def test_a_bad_test_corpus_is_named_before_step_1(quick, tmp_path, fault):
    soundfile.write("a.flac", sung("do re mi fa " * 5), 16000)
    if fault == "bad audio":
        os.truncate("a.flac", os.path.getsize("a.flac") // 2)
    test = write_jsonl(tmp_path / "test.jsonl", [{"audio": "a.flac", "text": "" if fault == "no text" else "do"}])
    with pytest.raises(UserError, match="test"):
        next(minasr.train(minasr.TrainConfig(**quick, test=test)))
