"""Which family reads a folder, and families from a plugin."""

import json
from pathlib import Path

import pytest

import minasr
from minasr.core.types import UserError
from minasr.models.registry import BUILT_IN, families

from families import EVERY_FAMILY
from helpers import ROOT, copy_of, edit_json, run_training

PLUGIN = ROOT / "examples" / "own_encoder.py"


def test_the_registry_names_each_family_as_it_names_itself():
    assert [family.name for family in families()] == [name for name, places in BUILT_IN.items() for _ in places]


def test_the_shared_tests_have_a_model_of_every_family(folders):
    assert {minasr.load_checkpoint(folders[name]).family for name in EVERY_FAMILY} == set(families())


def test_dir_shows_the_api():
    assert {name for name in dir(minasr) if not name.startswith("_")} == set(minasr.__all__)
    assert all(hasattr(minasr, name) for name in dir(minasr))


@pytest.mark.parametrize(("name", "model"), [("whisper", "whisper"), ("s2t", "s2t"), ("pretrained", "ctc")])
def test_the_model_follows_from_init(folders, tones, cli, name, model):
    corpora = "--train", tones["train"], "--valid", tones["valid"], "--max-steps", 0, "--no-restyle"
    assert cli("train", "--init", folders[name], *corpora)[0] == 0
    assert json.loads(Path(f"runs/{model}-{tones['train'].parent.name}/settings.json").read_text())["model"] == model
    assert f"--model {model}" in cli("check", "--init", folders[name], tones["valid"])[1]


@pytest.mark.parametrize("name", ["group", "mms", "s2t", "whisper"])
def test_a_folder_with_only_a_config_starts_from_random_weights_and_says_so(folders, quicker, name, caplog):
    folder = copy_of(folders[name])
    for path in folder.iterdir():
        if path.suffix == ".safetensors" or (name != "whisper" and path.name != "config.json"):
            path.unlink()
    with pytest.raises(UserError, match="has no model.safetensors"):  # its config was saved with weights
        minasr.load_checkpoint(folder)
    edit_json(folder / "config.json", architectures=None)
    assert run_training(**quicker | {"init": folder, "max_steps": 1}, restyle=False)[-1].step == 1
    assert "starts from random weights" in caplog.text and minasr.load(quicker["out"] / "last")
    with pytest.raises(UserError, match="has no model.safetensors"):
        minasr.load(folder)


def test_a_run_that_has_lost_its_weights_is_not_a_new_model(quick):
    run_training(**quick | {"max_steps": 1})
    (quick["out"] / "last" / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no model.safetensors"):
        minasr.load_checkpoint(quick["out"] / "last")


def test_a_plugins_folder_names_the_flag_and_its_code_is_never_run_unasked(tones, cli):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "gated_conv", "layers": 1}')
    Path("model/modeling.py").write_text("open('was-run', 'w')")
    train = "train", "--init", "model", "--train", tones["train"], "--out", "run", "--max-steps", 1
    status, _, err = cli(*train)
    assert status == 2 and "--plugin" in err
    assert cli(*train, "--plugin", PLUGIN)[0] == 0 and not Path("was-run").exists()
    assert len(minasr.load_checkpoint("run/last").model.layers) == 1
    assert "gated-conv" in cli("train", "--plugin", PLUGIN, "--help")[1]


@pytest.mark.parametrize(("text", "message"), [(None, "is not a file"), ("x = 1", "registers no family")])
def test_a_bad_plugin_is_named(cli, text, message):
    if text:
        Path("mine.py").write_text(text)
    status, _, err = cli("eval", "--plugin", "mine.py")
    assert status == 2 and message in err
