"""How well an audit ranks wrong labels, and what it costs: python benchmarks/audit.py CORPUS.jsonl [MORE.jsonl ...]

A row's `truth` is its right text, and is hidden from the audit. A row with none counts as right. Several corpora are
audited as one.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import minasr
from minasr.auditing.audit import BAD_SCORE

from harness import print_table, read_manifest


def quality(rows: list[dict], result: minasr.Audit) -> dict[str, object]:
    """Of the worst fifth of the rows that have a `truth`, the share that is ranked in the top fifth of all."""
    known = [number for number, row in enumerate(rows) if "truth" in row]
    rates = {number: minasr.score(rows[number]["truth"], rows[number]["text"]).wer for number in known}
    worst = sorted(known, key=rates.__getitem__, reverse=True)[: len(known) // 5]
    top = {int(row["number"]) for row in result.rows[: len(rows) // 5]}
    return {
        "rows": len(rows),
        "worst fifth found": f"{np.mean([number in top for number in worst]):.1%}" if worst else "",
        "bad labels": sum(rate >= BAD_SCORE for rate in rates.values()),
        "estimated": result.bad_labels,
        "findings": result.findings,
    }


def without_truth(rows: list[dict]) -> list[dict]:
    return [{name: row[name] for name in row if name != "truth"} | {"number": at} for at, row in enumerate(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--checkpoint", default="ibm-granite/granite-speech-5.0-470m-turboctc")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--time", action="store_true", help="also run `evaluate`, to compare their CPU times")
    arguments = parser.parse_args()
    rows = [row for path in arguments.corpora for row in read_manifest(path)]
    asr = minasr.load(arguments.checkpoint, precision=arguments.precision)

    began = time.process_time()
    figures = quality(rows, minasr.audit(asr, without_truth(rows)))
    if arguments.time:
        audited = time.process_time()
        minasr.evaluate(asr, rows)
        figures["time, against eval's"] = f"{(audited - began) / (time.process_time() - audited):.2f}x"
    print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
