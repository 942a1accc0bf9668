"""No reader skips what it cannot parse: a damaged file gives the same rows, or is named. And what is too large."""

import gzip
import io
import re
import tarfile
from pathlib import Path

import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minasr.core.types import UserError
from minasr.data import audio
from minasr.data.formats import textfile
from minasr.data.formats.sources import expand_braces, open_corpus
from minasr.decoding.ngrams import TokenModel
from minasr.lm import kneser_ney
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.transcript_files import read_references

from helpers import noise

ROWS = [(0.5, 1.5, "do re"), (2.5, 3.5, "mi"), (4.5, 5.5, "fa so")]
few = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def each_row(line):
    return "".join(line.format(start, end, text, at=at) + "\n" for at, (start, end, text) in enumerate(ROWS))


def corpus(name):
    return open_corpus(name, "train", ReadOptions(precut=False))


def references(name):
    return read_references(name, ReadOptions()).clips


def assert_same_or_named(read, name, data, damaged, caplog):
    def rows(content):
        Path(name).write_bytes(content)
        return [(clip.audio, clip.start, clip.end, clip.text) for clip in read(name)]

    whole = rows(data)
    assert [text for *_, text in whole] == [text for *_, text in ROWS]
    caplog.clear()
    try:
        assert rows(damaged) == whole or name in caplog.text
    except UserError as error:
        assert name in str(error)


TEXTGRID = '"ooTextFile"\n"TextGrid"\n0.0 6.0 <exists> 1\n"IntervalTier" "tx" 0.0 6.0 3\n'
RECORDING = '"recording": {{"sources": [{{"type": "file", "channels": [0], "source": "talk.wav"}}]}}'
CUT = '{{"start": {0}, "supervisions": [{{"start": 0, "duration": 1.0, "text": "{2}"}}], ' + RECORDING + "}}"
RESULT = '"result": [{{"type": "textarea", "value": {{"start": {}, "end": {}, "text": ["{}"]}}}}]'
TASK = '{{"data": {{"audio": "talk.wav"}}, "annotations": [{{' + RESULT + "}}]}}"
TIME = r"\d\.\d"
# A file's text, its reader, and the parts to damage. No reader can tell that a label itself was changed.
FILES = {
    "t.csv": ("audio,start,end,text\n" + each_row("talk.wav,{},{},{}"), corpus, f"{TIME}|,"),
    "t.jsonl": (each_row('{{"audio": "talk.wav", "start": {}, "end": {}, "text": "{}"}}'), corpus, TIME + r'|["{}:,]'),
    "cuts.jsonl": (each_row(CUT), corpus, TIME + "|start|supervisions|duration|recording|sources?|channels|type"),
    "tasks.json": (each_row(TASK), corpus, TIME + r"|data|annotations|result|type|value|text\b"),
    "t.stm": (each_row("talk 1 anna {} {} <o> {}"), corpus, TIME),
    "segments": (each_row("u{at} talk {} {}"), lambda _: corpus("."), f"{TIME}|talk"),
    "talk.txt": (each_row("tx\tanna\t{}\t{}\t1.0\t{}"), corpus, TIME),
    "talk.TextGrid": (TEXTGRID + each_row('{} {} "{}"'), corpus, f'{TIME}|"'),
    "kaldi.txt": (each_row("u{at} {2}"), references, r"u\d"),
    "sclite.trn": (each_row("{2} (u{at})"), references, r"[()]"),
}


@pytest.mark.parametrize("name", FILES)
@few
@given(st.data(), st.sampled_from(["garble", "add a line", "cut"]), st.sampled_from(["?", "n.n", "<<<<<<< HEAD"]))
def test_a_damaged_text_file(name, caplog, data, damage, junk):
    text, read, parts = FILES[name]
    (
        Path("talk.wav").touch(),
        Path("wav.scp").write_text("talk talk.wav"),
        Path("text").write_text(each_row("u{at} {2}")),
    )
    first, last = data.draw(st.sampled_from([part.span() for part in re.finditer(parts, text)]))
    line = text.rfind("\n", 0, first) + 1
    if damage == "add a line":
        damaged = f"{text[:line]}{junk}\n{text[line:]}"
    elif damage == "cut" and first > line > 0 and read is not references:  # a cut between lines leaves a valid file
        damaged = text[:first]
    else:
        damaged = text[:first] + junk + text[last:]
    assert_same_or_named(read, name, text.encode(), damaged.encode(), caplog)


@few
@given(st.data(), st.sampled_from(["garble", "add a line", "cut"]), st.sampled_from(["?", "n.n", "<<<<<<< HEAD"]))
def test_a_damaged_language_model(data, damage, junk):
    header = {"weight": 1, "bonus": 0, "characters": True}
    text = "".join(kneser_ney.arpa_lines(kneser_ney.estimate([[0, 1, 2], [2, 0]], 3, 3), "abc"))

    def log_probs(content):
        Path("lm.arpa").write_text(content)
        return TokenModel(Path("lm.arpa"), header, [b"a", b"b", b"c"]).log_probs

    whole = log_probs(text)
    first, last = data.draw(st.sampled_from([part.span() for part in re.finditer(r"(?m)^-[\d.]+", text)]))
    ends = {"garble": junk + text[last:], "add a line": f"{junk}\n{text[first:]}", "cut": ""}
    try:
        assert log_probs(text[:first] + ends[damage]) == whole
    except UserError as error:
        assert "lm.arpa" in str(error)


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.ogg", "a.mp3"])
@few
@given(st.integers(0, 90))
def test_a_recording_that_is_cut_anywhere_is_named(name, percent):
    soundfile.write(file := io.BytesIO(), noise(8 * 16000), 16000, format=Path(name).suffix[1:])
    Path(name).write_bytes(file.getvalue()[: len(file.getvalue()) * percent // 100])
    with pytest.raises(audio.AudioError, match=name):
        audio.read(Clip(name))


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def clips_as(*names):
    """A sound and a text for each row, under these two patterns."""
    pairs = (zip(names, (b"sound", text.encode()), strict=True) for *_, text in ROWS)
    return [(name.format(at), data) for at, pair in enumerate(pairs) for name, data in pair]


@few
@given(st.integers(0, 5), st.integers(0, 511), st.sampled_from(["cut", "cut before", "garble", "zero", "remove"]))
def test_a_damaged_shard(caplog, member, byte, damage):
    data, header = tar_of(clips_as("{}.wav", "{}.txt")), 1024 * member  # each member is a header and one block
    damaged = {
        "cut": data[: header + 2 * byte],
        "cut before": data[:header],
        "garble": data[: header + byte] + b"?" + data[header + byte + 1 :],
        "zero": data[:header] + bytes(512) + data[header + 512 :],
        "remove": data[:header] + data[header + 512 :],
    }
    assert_same_or_named(corpus, "a.tar", data, damaged[damage], caplog)


@pytest.mark.parametrize(
    "names", [("a.{}.wav", "a.{}.txt"), ("v1.0/{}.audio.WAV", "v1.0/{}.txt"), ("{}.wav", "{}.wav.txt")]
)
def test_shards_may_be_joined_and_their_keys_may_have_dots(names):
    Path("a.tar").write_bytes(tar_of(clips_as(*names)) + tar_of(sorted(clips_as(*names), key=lambda pair: pair[1])))
    clips = corpus("a.tar")
    assert [clip.text for clip in clips] == 2 * [text for *_, text in ROWS]
    assert {Path("a.tar").read_bytes()[clip.embedded[1] :][:5] for clip in clips} == {b"sound"}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.wav", b""), ("a.txt", gzip.compress(b"do re")[:-9])], "a.txt cannot be unpacked"),
        ([("a.wav", b""), ("a.json", b"[" * 200_000)], "JSON of a.wav cannot be read"),
        ([("a.wav", b""), ("b.txt", b"do")], "b.txt: it is no recording's text"),
        ([("a.wav", b""), ("a.txt", b"do"), ("a.txt", b"re")], "a.txt: .*comes twice"),
    ],
    ids=["gzip", "nesting", "no recording", "twice"],
)
def test_a_shards_bad_member_is_named(members, message):
    Path("a.tar").write_bytes(tar_of(members))
    with pytest.raises(UserError, match=message):
        corpus("a.tar")


def test_what_is_no_clip_in_a_shard_is_named(caplog):
    Path("a.tar").write_bytes(tar_of([("README.txt", b"hello"), *clips_as("{}.wav", "{}.txt")]))
    assert len(corpus("a.tar")) == 3 and "a.tar, README.txt" in caplog.text


def test_a_file_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(textfile, "MAX_UNPACKED", 1000)
    Path("t.csv.gz").write_bytes(gzip.compress(bytes(20_000_000)))
    with pytest.raises(UserError, match="t.csv.gz unpacks to over 100 times its size"):
        corpus("t.csv.gz")


@pytest.mark.parametrize("pattern", ["{0..999999999}.tar", "{a,b}" * 40, "{9..1}.tar"])
def test_a_pattern_of_too_many_shards_or_none_is_refused(pattern):
    with pytest.raises(UserError, match="1 to 1,000,000 files"):
        expand_braces(pattern)
