"""The public model API: collate, forward and save."""

import pytest
import soundfile
import torch
import transformers as hf

import minasr

from helpers import sung


@pytest.mark.parametrize("name", ["group", "wavlm", "mms", "s2t", "whisper"])
def test_collate_forward_and_save(folders, name):
    soundfile.write("b.wav", sung("mi"), 16000)
    checkpoint = minasr.load_checkpoint(folders[name], language="de" if name == "whisper" else None)
    batch = checkpoint.collate([sung("do re"), "b.wav"], ["do re", "mi"])
    output = checkpoint.model(batch)
    assert output.logits.shape == (2, output.lengths.max(), checkpoint.model.config.vocab_size)
    assert output.hidden_states.shape == (*output.logits.shape[:2], 32)
    assert output.loss == output.loss_sum / output.count and output.loss > 0
    output.loss.backward()
    torch.optim.SGD(checkpoint.model.parameters(), 0.01).step()
    checkpoint.save("saved")
    again = minasr.load_checkpoint("saved")
    assert again.model(again.collate([sung("do re"), "b.wav"], ["do re", "mi"])).loss == checkpoint.model(batch).loss
    auto = hf.AutoModelForCTC if name not in ("s2t", "whisper") else hf.AutoModelForSpeechSeq2Seq
    assert not any(auto.from_pretrained("saved", output_loading_info=True)[1].values())


@pytest.mark.parametrize("name", ["group", "s2t", "whisper"])
def test_the_loss_has_a_gradient_for_the_audio(folders, name):
    checkpoint = minasr.load_checkpoint(folders[name], language="de" if name == "whisper" else None)
    batch = checkpoint.collate([sung("do re")], ["do re"])
    batch.audio.requires_grad_()
    checkpoint.model(batch).loss.backward()
    assert batch.audio.grad.isfinite().all() and batch.audio.grad.any()


def test_a_pretrained_model_gives_hidden_states_without_text(folders):
    checkpoint = minasr.load_checkpoint(folders["pretrained"])
    assert checkpoint.model(checkpoint.collate([sung("do re mi fa")])).hidden_states.shape == (1, 46, 32)


def test_collate_names_what_it_cannot_do(folders):
    ctc = minasr.load_checkpoint(folders["group"])
    for texts, message in ((["do", "re"], "one transcript for each"), (["do 5"], "Recording 0 .* '5'")):
        with pytest.raises(minasr.UserError, match=message):
            ctc.collate([sung("do")], texts)
    with pytest.warns(UserWarning, match="says English"):
        minasr.load_checkpoint(folders["whisper"]).collate([sung("do")], ["do"])
