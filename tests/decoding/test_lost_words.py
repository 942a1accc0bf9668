"""No word is lost: to an empty result, a beam, a change of speaker, the wrong script or <unk>."""

import csv

import numpy as np
import pytest
import torch

import minasr
from minasr.core.text import basic
from minasr.data import audio
from minasr.data.corpus import Corpus
from minasr.decoding import transducer, vad
from minasr.decoding.recordings import as_recording
from minasr.decoding.scripts import tokens_to_ban, without_tokens
from minasr.models.loading import starting_checkpoint
from minasr.records import Clip, Decoded, Word

from helpers import SPEECH, noise, sung

PARAKEET, GRANITE = "nvidia/parakeet-tdt-0.6b-v3", "ibm-granite/granite-speech-5.0-470m-turboctc"


def decoding_with(asr, monkeypatch, result_for):
    """Stands in for the model. Returns the list of the waves that it is given."""
    seen = []

    def decode_batch(batch, options):
        seen.extend(piece.wave for piece in batch)
        return [result_for(piece) for piece in batch]

    monkeypatch.setattr(asr.decoder, "decode_batch", decode_batch)
    return seen


@pytest.mark.parametrize("name", ["layer", "tdt", "granite", "s2t"])
def test_speech_with_no_text_is_retried_and_keeps_its_times(folders, monkeypatch, name):
    def deaf_to_digital_silence(piece):
        return Decoded("do", [Word("do", 0.4, 1.0, 1.0)]) if piece.wave[-1] else Decoded("")

    asr, wave = minasr.load(folders[name]), np.pad(noise(8000), (0, 6400))
    seen = decoding_with(asr, monkeypatch, deaf_to_digital_silence)
    result = asr.transcribe(wave, 16000)
    assert (result.text, result.words, result.warnings, len(seen)) == ("do", [Word("do", 0.0, 0.5, 1.0)], [], 2)
    assert minasr.evaluate(asr, [{"audio": wave, "sample_rate": 16000, "text": "do"}]).wer == 0
    assert asr.transcribe(wave, 16000, guards=False).text == ""


@pytest.mark.parametrize("name", ["layer", "tdt"])
def test_speech_that_stays_empty_is_named_and_silence_is_not(folders, monkeypatch, name):
    asr = minasr.load(folders[name])
    decoding_with(asr, monkeypatch, lambda piece: Decoded(""))
    speech, silence = asr.transcribe([noise(8000), np.zeros(8000)], 16000)
    assert "writes no words" in speech.warnings[0] and not silence.warnings


def test_a_retry_that_the_model_is_unsure_of_is_not_taken(folders, monkeypatch):
    asr = minasr.load(folders["tdt"])
    decoding_with(asr, monkeypatch, lambda piece: Decoded("Uh" * (piece.seconds > 0.5), [Word("Uh", 0.5, 1.0, 0.6)]))
    result = asr.transcribe(noise(8000), 16000)
    assert not result.text and result.warnings


@pytest.mark.parametrize("name", ["tdt", "granite"])
def test_speech_that_a_short_clip_skips_is_decoded_again(folders, monkeypatch, name):
    def only_its_first_second(piece):
        return Decoded("sentence", [Word("sentence", 0.0, 1.3, 1.0)])

    asr = minasr.load(folders[name])
    decoding_with(asr, monkeypatch, only_its_first_second)
    wave = np.concatenate([noise(20_000), np.zeros(8000, np.float32), noise(20_000)])
    assert asr.transcribe(wave, 16000, words=False).text == "sentence sentence"


@pytest.mark.parametrize("name", ["tdt", "granite"])
def test_each_turn_of_a_long_recording_is_decoded_alone(folders, monkeypatch, name):
    asr, turns = minasr.load(folders[name]), [noise(samples) for samples in (24_000, 5000, 16_000) * 6]
    seen = decoding_with(asr, monkeypatch, lambda piece: Decoded("turn", [Word("turn", 0.0, piece.seconds, 1.0)]))
    words = asr.transcribe(np.concatenate([np.pad(turn, (0, 24_000)) for turn in turns]), 16000).words
    assert len(seen) == len(turns) and all(map(np.array_equal, seen, turns))
    starts = np.cumsum([0, *(len(turn) + 24_000 for turn in turns[:-1])]) / 16000
    assert [word.start for word in words] == pytest.approx(starts, abs=0.002)


@pytest.mark.parametrize("has_words", [True, False])
def test_a_beam_is_not_emptier_than_greedy_search(folders, monkeypatch, has_words):
    asr = minasr.load(folders["tdt"])
    greedy, token = asr.transcribe(SPEECH, 16000, guards=False).text, asr.checkpoint.tokenizer.encode("do")[0]
    wordy = transducer.Hypothesis((transducer.Emission(token, 0, 1, 0.0),) * 400, log_prob=-3.0)
    found = [transducer.Hypothesis(log_prob=-2.0), *[wordy] * has_words]
    monkeypatch.setattr(transducer, "beam_search", lambda *arguments: found)
    wanted = asr.checkpoint.tokenizer.decode(wordy.tokens) if has_words else greedy
    assert asr.transcribe(SPEECH, 16000, guards=False, beam=4).text == wanted != ""


def favouring(folder, tokens, tmp_path):
    """A tiny Parakeet that likes these tokens best, the first most. Characters are added if it lacks them."""
    label = " ".join(["do re mi fa", *(token for token in tokens if len(token) == 1)])
    config = minasr.TrainConfig(init=str(folder), model=minasr.load_checkpoint(folder).family.name)
    checkpoint = starting_checkpoint(config, Corpus([Clip("a.wav", label, 3.0)]))
    bias = checkpoint.model.get_parameter(checkpoint.family.token_weights[1]).data
    for rank, token in enumerate(tokens):
        bias[checkpoint.tokenizer.vocabulary[token]] += 100 - 30 * rank
    checkpoint.save(tmp_path / "biased")
    return minasr.load(tmp_path / "biased")


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("name", ["tdt", "parakeet-ctc"])
def test_a_language_keeps_the_text_to_its_script(folders, tmp_path, caplog, name, beam):
    asr, wave = favouring(folders[name], ["ж", "d"], tmp_path), noise(6000)
    for options, letter in (({}, "ж"), ({"language": "ru"}, "ж"), ({"language": "English"}, "d")):
        assert set(asr.transcribe(wave, 16000, beam=beam, **options).text) == {letter}
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("text", "language", "is_wrong"),
    [("Мой новый iPhone.", "ru", False), ("šest", "ru", True), ("I met Джордж there today.", "en", True)]
    + [("1º, 2ª.", "es", False), ("Да.", "el", True), ("Да.", "sr", False), ("", "en", False)],
)
def test_which_texts_are_in_the_wrong_script(folders, text, language, is_wrong):
    asr = minasr.load(folders["tdt"])
    assert (tokens_to_ban(text, asr.checkpoint, asr.options(language=language)) is not None) == is_wrong


def test_a_banned_tokens_probability_goes_to_the_other_tokens_and_not_to_the_blank():
    probs = without_tokens(torch.tensor([[0.6, 0.1, 0.1, 0.2]]).log(), torch.tensor([True, False, False, False]), 3)
    torch.testing.assert_close(probs.exp(), torch.tensor([[0, 0.4, 0.4, 0.2]]))


@pytest.mark.parametrize("name", ["tdt", "parakeet-ctc"])
def test_an_unknown_token_is_marked(folders, tmp_path, name):
    asr = favouring(folders[name], ["<unk>"], tmp_path)
    marked, plain = asr.transcribe(noise(6000), 16000), asr.transcribe(noise(6000), 16000, guards=False, words=True)
    assert set(marked.text) == {"⁇"} and marked.words[0].text == marked.text and "⁇ marks" in marked.warnings[-1]
    assert (plain.text, plain.words, plain.warnings) == ("", [], [])


@pytest.mark.real_vad
def test_the_voice_detector_keeps_a_lone_word(corpora):
    assert vad.speech_in_clip(audio.read(Clip(str(corpora / "accented/valid/000010168.ogg"))))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.real_vad
def test_parakeet_loses_no_short_utterance(corpora):
    def librispeech(name):
        return audio.read(Clip(str(next(corpora.glob(f"librispeech/valid/*/*/{name}.flac")))))

    asr = minasr.load(PARAKEET)
    cuts = {"174-168635-0018": "prison", "2078-142845-0012": "italy", "2428-83705-0012": "somebody"}
    for name, word in cuts.items():
        assert word in basic(asr.transcribe(np.pad(librispeech(name)[16_000:51_200], (0, 6400)), 16000).text)
    assert len(asr.transcribe(librispeech("3752-4944-0016")[:48_000], 16000, hotwords="Kubernetes").words) >= 11
    assert asr.transcribe(np.pad(librispeech("3081-166546-0008"), (8000, 0)), 16000, language="en").text == "George."
    assert asr.transcribe(corpora / "accented/valid/000010168.ogg").text == "Bye."


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.real_vad
@pytest.mark.parametrize("name", [PARAKEET, GRANITE])
def test_many_speakers_joined_score_as_they_do_one_by_one(corpora, name):
    asr, folder = minasr.load(name, precision="int8"), corpora / "common-voice/de"
    with open(folder / "validated.tsv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    waves = [np.pad(audio.read(Clip(str(folder / "clips" / row["path"]))), (0, 4800)) for row in rows]
    joined = {"audio": np.concatenate(waves), "sample_rate": 16000, "text": " ".join(row["sentence"] for row in rows)}
    assert minasr.evaluate(asr, [joined]).wer < minasr.evaluate(asr, folder).wer + 0.01


@pytest.mark.parametrize("seconds", [28.5, 29.99, 30])
def test_a_retry_fits_whispers_window(folders, monkeypatch, seconds):
    asr = minasr.load(folders["whisper"])
    seen = decoding_with(asr, monkeypatch, lambda piece: Decoded("..."))
    assert asr.transcribe(noise(round(seconds * 16000)), 16000).warnings
    assert len(seen) == 4 and max(map(len, seen)) <= 30 * 16000


def test_a_model_that_does_without_the_vad_keeps_its_words_in_phrases(tone_model, monkeypatch):
    monkeypatch.setattr(vad, "speech_probs", lambda wave: np.zeros(len(wave) // vad.FRAME + 1))
    asr = minasr.load(tone_model)
    asr.checkpoint.meta.vad = False
    phrases, _ = asr.phrases(as_recording(sung("do re mi"), 16000), asr.options())
    assert [word.text for phrase in phrases for word in phrase.words] == ["do", "re", "mi"]
