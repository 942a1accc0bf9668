"""What long recordings, word times, shallow fusion and noise do to accuracy. A manifest is JSON Lines.

python benchmarks/accuracy.py joined MANIFEST MODEL [--noise FOLDER]     its clips as one file, against clip by clip
python benchmarks/accuracy.py speech MANIFEST MODEL --noise FOLDER       how many clips and noises get any text
python benchmarks/accuracy.py times MANIFEST MODEL       one-word clips, joined with known gaps
python benchmarks/accuracy.py bias MANIFEST MODEL [--lm FILE] [--hotwords A,B | --rare-against MANIFEST]
python benchmarks/accuracy.py noisy MANIFEST MODEL --noise FOLDER [--snr 5]      clean, and mixed with noise
"""

import argparse
from collections import Counter
from itertools import cycle, groupby
from pathlib import Path

import numpy as np

import minasr
from minasr.core.text import basic
from minasr.data import audio
from minasr.data.augmentation import draw_noise, mix
from minasr.data.checks import measure
from minasr.data.formats.sources import open_corpus
from minasr.decoding.recordings import audio_files
from minasr.models.frozen import split
from minasr.options import ReadOptions
from minasr.records import Clip
from minasr.scoring.error_rates import aligned_words
from minasr.scoring.summary import percent, span
from minasr.training.activation_cache import ActivationCache, CachedLayers

from harness import print_table, read_manifest

DIGITS = dict(enumerate(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]))


def joined(asr: minasr.Recognizer, rows: list[dict], options: argparse.Namespace) -> None:
    """With 0.3 s of silence after each clip; and given noises, again with up to 5 s of one after every fourth clip."""
    waves = [np.pad(audio.read(Clip(row["audio"])), (0, 4800)) for row in rows]
    recordings = {"joined": waves}
    if options.noise:
        noises = cycle(audio.read(Clip(str(file)))[:80_000] for file in audio_files([options.noise]))
        recordings["with noises"] = [
            np.concatenate([wave, next(noises)]) if at % 4 == 3 else wave for at, wave in enumerate(waves)
        ]
    text = " ".join(row["text"] for row in rows)
    runs = [("clip by clip", options.manifest, "pauses")]
    for name, parts in recordings.items():
        whole = [{"audio": np.concatenate(parts), "sample_rate": 16000, "text": text}]
        runs += [(f"{name}, {method}", whole, method) for method in options.long_form]
    table = []
    for name, corpus, method in runs:
        result = minasr.evaluate(asr, corpus, language=options.language, long_form=method)
        speed = result.audio_seconds / result.decode_seconds
        table.append([name, f"{result.wer:.2%}", result.deletions, longest_deletion(result), f"{speed:.1f}"])
    print_table([options.model, "WER", "words missing", "most in a row", "audio s/s"], table)


def longest_deletion(result: minasr.Evaluation) -> int:
    """A sentence that was skipped shows as a long run of missing words."""
    missing = (not written for row in result.rows for _, written in aligned_words(*row.normalized))
    return max((len(list(run)) for is_missing, run in groupby(missing) if is_missing), default=0)


def speech(asr: minasr.Recognizer, rows: list[dict], options: argparse.Namespace) -> None:
    clips = [audio.read(Clip(row["audio"])) for row in rows]
    noises = [audio.read(Clip(str(file))) for file in audio_files([options.noise])]
    quiet = [wave * 10 ** (-30 / 20) for wave in clips[::10]]
    table = []
    for name, waves in (("noises", noises), ("clips", clips), ("every tenth clip, 30 dB quieter", quiet)):
        results = asr.transcribe(waves, 16000, language=options.language, words=False)
        table.append([name, f"{sum(bool(result.text) for result in results)} of {len(waves)}"])
    print_table([options.model, "with text"], table)


def times(asr: minasr.Recognizer, rows: list[dict], options: argparse.Namespace) -> None:
    random, parts, spans, now = np.random.default_rng(0), [], [], 0.0
    rows = [rows[index] for index in random.permutation(len(rows))[:150]]
    for row in rows:
        gap, wave = (np.zeros(round(random.uniform(0.2, 0.9) * 16000), np.float32), audio.read(Clip(row["audio"])))
        parts += [gap, wave]
        spans.append((now + len(gap) / 16000, now := now + (len(gap) + len(wave)) / 16000))
    words = asr.transcribe(np.concatenate(parts), 16000, words=True, language="en").words
    spelt = [basic(word.text).replace(" ", "") or "-" for word in words]
    spelt = [DIGITS.get(int(text), text) if text.isdecimal() else text for text in spelt]
    said, written, inside = iter(spans), iter(words), []
    for reference, hypothesis in aligned_words(" ".join(basic(row["text"]) for row in rows), " ".join(spelt)):
        span, word = next(said) if reference else None, next(written) if hypothesis else None
        if span and word and reference == hypothesis:
            inside.append(span[0] <= (word.start + word.end) / 2 <= span[1])
    print_table(
        [options.model, "recognised", "midpoint in its clip"],
        [[f"{len(rows)} words", len(inside), f"{np.mean(inside):.1%}"]],
    )


def bias(asr: minasr.Recognizer, rows: list[dict], options: argparse.Namespace) -> None:
    """The encoder's pass is the same for every search, so it is run once, and its time is added to each."""
    checkpoint, config = minasr.load_checkpoint(options.model), minasr.TrainConfig(train_layers=0)
    frozen = CachedLayers(split(checkpoint, 0)[1].lower, config, asr.device, ActivationCache(config.cache_gb * 1e9))
    asr = minasr.Recognizer(frozen.attach(checkpoint, low_precision=options.precision == "int8"), asr.device)
    language = options.language if asr.checkpoint.takes_language else None
    hotwords = rare_words(rows, read_manifest(options.rare_against)) if options.rare_against else options.hotwords
    searches = {"greedy": {}, f"beam {asr.decoder.fusion_beam}": {"beam": asr.decoder.fusion_beam}}
    searches |= {name: {name: value} for name, value in (("lm", options.lm), ("hotwords", hotwords)) if value}
    listed, table = set(basic(hotwords or "").split()), []
    with_encoder, without = (minasr.evaluate(asr, rows, language=language).decode_seconds for _ in range(2))
    for name, settings in searches.items():
        result = minasr.evaluate(asr, rows, language=language, normalizer="basic", **settings)
        words = Counter()  # by whether they are hotwords and whether they are right. An insertion is another word.
        for said, written in (pair for row in result.rows for pair in aligned_words(*row.normalized)):
            words[said in listed, said == written] += 1
        count = words[True, True] + words[True, False]
        others = words[False, False] / (sum(len(row.normalized[0].split()) for row in result.rows) - count)
        seconds = result.decode_seconds + with_encoder - without
        table.append([name, f"{result.wer:.2%}", f"{seconds:.0f}", f"{words[True, False]} of {count}", f"{others:.2%}"])
    print_table([options.model, "WER", "seconds", "hotwords missed", "other words' WER"], table)


def rare_words(rows: list[dict], others: list[dict]) -> str:
    """Long words that these clips have once and the others never; and 100 of the others' that nobody says."""
    own, elsewhere = (Counter(basic(" ".join(row["text"] for row in each)).split()) for each in (rows, others))
    rare = [word for word in own if own[word] == 1 and len(word) > 5 and word not in elsewhere]
    unsaid = [word for word in elsewhere if elsewhere[word] == 1 and len(word) > 5 and word not in own]
    return ",".join(rare + unsaid[:100])


def noisy(asr: minasr.Recognizer, rows: list[dict], options: argparse.Namespace) -> None:
    noises, random = open_corpus(options.noise, "train", ReadOptions(needs_text=False)), np.random.default_rng(0)
    measure(noises, "none")
    mixed, table = [], []
    for row in rows:
        wave = audio.read(Clip(row["audio"]))
        while (noise := draw_noise(noises, len(wave), random)).var() < 1e-10:  # some recordings end in silence
            pass
        mixed.append({"audio": mix(wave, noise, options.snr), "sample_rate": 16000, "text": row["text"]})
    for name, data in (("clean", rows), (f"{options.snr:g} dB", mixed)):
        result = minasr.evaluate(asr, data)
        table.append([name, percent(result.wer) + span(result.wer_interval)])
    print_table([options.model, "WER"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("joined", "speech", "times", "bias", "noisy"))
    parser.add_argument("manifest", type=Path)
    parser.add_argument("model")
    parser.add_argument("--long-form", nargs="+", default=["pauses"])
    parser.add_argument("--language", default="en")
    parser.add_argument("--noise")
    parser.add_argument("--snr", type=float, default=5)
    parser.add_argument("--lm")
    parser.add_argument("--hotwords")
    parser.add_argument("--rare-against", type=Path)
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    {"joined": joined, "speech": speech, "times": times, "bias": bias, "noisy": noisy}[options.what](
        minasr.load(options.model, precision=options.precision), read_manifest(options.manifest), options
    )


if __name__ == "__main__":
    main()
