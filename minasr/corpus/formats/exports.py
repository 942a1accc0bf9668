"""Rows that other tools nest inside each other, as flat rows: Lhotse's cuts, and Label Studio's tasks."""

import math
import os
from collections.abc import Iterator
from typing import Any

from minasr.corpus.audio import AUDIO_SUFFIXES

Row = dict[str, Any]


def flattened(row: Row) -> list[Row]:
    """Any other row comes back as it is. Raises ValueError, with the cure, for an export that cannot be used."""
    try:
        if isinstance(row.get("supervisions"), list):
            return list(_from_cut(row))
        if isinstance(row.get("annotations"), list) and isinstance(row.get("data"), dict):
            return list(_from_task(row))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this export lacks a part ({error!r}). Export it again") from None
    is_part_of_lhotse = {"sources", "sampling_rate"} <= row.keys() or {"recording_id", "start", "channel"} <= row.keys()
    if "tracks" in row and row.get("type") == "MixedCut":
        raise ValueError("a mixed Lhotse cut has no file of its own. Save the cuts' audio with `save_audios`")
    if is_part_of_lhotse and not any(_is_path(cell) for cell in row.values()):
        raise ValueError("this is one of Lhotse's manifests, but not its cuts. Make those with `lhotse cut simple`")
    return [row]


def _is_path(cell: Any) -> bool:
    return isinstance(cell, str) and os.path.splitext(cell)[1].lower() in AUDIO_SUFFIXES


def _from_cut(cut: Row) -> Iterator[Row]:
    """A supervision's times count from its cut's start."""
    if cut["recording"].get("transforms"):
        raise ValueError("this cut's audio is made by a transform. Save the cuts' audio with `save_audios`")
    for said in cut["supervisions"] or [{"start": 0, "duration": cut["duration"]}]:
        channels = said.get("channel", cut.get("channel", 0))
        channels = channels if isinstance(channels, list) else [channels]
        source = next(each for each in cut["recording"]["sources"] if channels[0] in each["channels"])
        if source["type"] != "file":
            raise ValueError(f"its audio comes from a {source['type']}, which minasr never runs or fetches. Use files")
        start = max(round(float(cut["start"]) + float(said["start"]), 6), 0.0)
        if math.isnan(start):
            raise ValueError("this cut's start is not a number. Export it again")
        row = {"audio": source["source"], "text": said.get("text") or "", "start": start, "duration": said["duration"]}
        row["channel"] = [source["channels"].index(channel) for channel in channels if channel in source["channels"]]
        yield row | {name: said.get(name) for name in ("id", "speaker", "language")}


def _from_task(task: Row) -> Iterator[Row]:
    """Its newest annotation: one text for the recording, or one for each region."""
    audio = next(filter(_is_path, task["data"].values()), None) or task["data"]["audio"]
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    values = [each["value"] for each in (done[-1]["result"] if done else ()) if each["type"] == "textarea"]
    for value in values or [{"text": []}]:
        times = {name: value[name] for name in ("start", "end") if name in value}
        yield {"audio": audio, "text": " ".join(value["text"]), "id": task.get("id"), **times}
