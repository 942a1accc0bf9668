"""The bundled sample, and the scripts beside it."""

import functools
import hashlib
import http.server
import tarfile
import threading
from pathlib import Path

import soundfile

from minasr.data.formats.sources import open_corpus
from minasr.options import ReadOptions

from helpers import ROOT, SAMPLE, noise, read_jsonl, run_python


def test_the_sample_is_small_and_its_splits_share_no_sentence():
    texts = [row["text"] for split in ("train", "valid", "test") for row in read_jsonl(SAMPLE / f"{split}.jsonl")]
    assert len(texts) == len(set(texts)) > 100
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*")) < 4e6


def test_the_librispeech_recipe_against_a_local_server(tmp_path):
    chapter = tmp_path / "site" / "LibriSpeech" / "dev-clean" / "1" / "2"
    chapter.mkdir(parents=True)
    soundfile.write(chapter / "1-2-0000.flac", noise(8000), 16000)
    (chapter / "1-2.trans.txt").write_text("1-2-0000 HELLO THERE\n")
    with tarfile.open("site/dev-clean.tar.gz", "w:gz") as archive:
        archive.add("site/LibriSpeech", "LibriSpeech")
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def fetch(checksum):
        Path("site/md5sum.txt").write_text(f"{checksum}  dev-clean.tar.gz\n")
        mirror = f"http://127.0.0.1:{server.server_port}"
        return run_python(ROOT / "data" / "fetch_librispeech.py", "dev-clean", "--mirror", mirror, no_proxy="127.0.0.1")

    try:
        assert "checksum" in fetch("0").stderr and not Path("corpora/LibriSpeech/dev-clean").exists()
        done = fetch(hashlib.md5(Path("site/dev-clean.tar.gz").read_bytes()).hexdigest())
    finally:
        server.shutdown()
    assert [clip.text for clip in open_corpus(done.stdout.strip(), "train", ReadOptions())] == ["HELLO THERE"]
