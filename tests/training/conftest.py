import pytest

from helpers import read_jsonl, write_jsonl


@pytest.fixture(scope="session")
def one_clip(tones):
    """A validation set for tests that do not look at its scores, since decoding is most of a tiny run's time."""
    return write_jsonl(tones["valid"].with_name("one-clip.jsonl"), read_jsonl(tones["valid"])[:1])


@pytest.fixture
def quicker(quick, one_clip):
    return quick | {"valid": one_clip}
