"""Real processes under torchrun, on loopback."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import minasr

from helpers import NO_RANDOMNESS, ROOT, child_environment, flags_of, read_jsonl, run_training, tone_corpus

pytestmark = pytest.mark.slow
# Trains, then writes down what this rank ended with. FAULT makes rank 1 misbehave at step 5.
RANK = """
import json, os, sys, torch, minasr
from minasr.run import steps as run
loop, record, rank, fault = run.train_loop, run._record_step, os.environ["RANK"], os.environ.get("FAULT")
def faulty(model, steps, *arguments, **options):
    def spoilt():
        for number, batches in enumerate(steps, options["steps_done"] + 1):
            if rank == "1" and number == 5 and fault == "die":
                os.kill(os.getpid(), 9)
            if rank == "1" and number == 5 and fault == "nan":
                batches[0].audio[0, 0] = torch.nan
            yield batches
    return loop(model, spoilt(), *arguments, **options)
skipped = []
def watched(job, step, result):
    number, model = job.state.step + 1, job.learner.model
    with open(f"clips{rank}.txt", "a") as file:
        print(number, *(clip.line for clip in step.clips), file=file)
    skipped.extend([] if result.updated else [number])
    weights = torch.cat([each.flatten() for each in model.parameters()])
    gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
    torch.save({"gradient": gradient, "weights": weights, "skipped": skipped}, f"rank{rank}.pt")
    return record(job, step, result)
run.train_loop, run._record_step = faulty, watched
own = {}
if os.environ.get("OWN_LOSS"):
    import runpy
    own["loss"] = runpy.run_path(os.environ["OWN_LOSS"])["intermediate_ctc"]
    own["checkpoint"] = minasr.load_checkpoint(json.loads(sys.argv[1])["init"])
list(minasr.train(minasr.TrainConfig(**json.loads(sys.argv[1])), **own))
"""


@pytest.fixture
def torchrun(loopback_only):
    def run(ranks, *arguments, nodes=1, **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
        launcher += ["--nnodes", nodes, "--nproc-per-node", ranks]
        first, *others = (shlex.join(map(str, [*launcher, "--node-rank", node, *arguments])) for node in range(nodes))
        script = "".join(f"{other} & " for other in others) + first + "; status=$?; wait; exit $status"
        environment = child_environment(
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0", OMP_NUM_THREADS="1", **environment
        )
        return subprocess.run(
            [*loopback_only, "sh", "-c", script], capture_output=True, text=True, env=environment, timeout=400
        )

    return run


@pytest.fixture
def train_on(torchrun):
    Path("rank.py").write_text(RANK)
    return lambda ranks, settings, **environment: torchrun(
        ranks, "rank.py", json.dumps({"device": "cpu", **settings}, default=str), **environment
    )


def ended_with(rank):
    return torch.load(f"rank{rank}.pt", weights_only=True)


@pytest.mark.parametrize("own_loss", ["", str(ROOT / "examples" / "intermediate_ctc.py")], ids=["plain", "own loss"])
def test_two_ranks_equal_one_large_batch(quick, train_on, tmp_path, own_loss):
    settings = (
        quick
        | NO_RANDOMNESS
        | {"train": tone_corpus(tmp_path / "eight", "t", 8), "max_steps": 1, "freeze": "none", "clip_norm": 1e9}
    )
    assert train_on(1, settings | {"batch_seconds": 100, "out": "one"}, OWN_LOSS=own_loss).returncode == 0
    whole = ended_with(0)["gradient"]
    assert train_on(2, settings | {"batch_seconds": 2, "accumulate": 4}, OWN_LOSS=own_loss).returncode == 0
    assert 1 < len(Path("clips1.txt").read_text().split()) < 9
    for rank in (0, 1):
        torch.testing.assert_close(ended_with(rank)["gradient"], whole, atol=1e-5, rtol=1e-5)


def test_ranks_stay_equal_through_layerdrop_and_a_nan(quick, train_on, tmp_path):
    settings = quick | {
        "train": tone_corpus(tmp_path / "many", "t", 101),
        "max_steps": None,
        "epochs": 1,
        "eval_every": 100,
    }
    done = train_on(2, settings | {"layerdrop": 0.5, "checkpointing": True, "freeze": "front-end"}, FAULT="nan")
    assert done.returncode == 0, done.stderr
    assert torch.equal(ended_with(0)["weights"], ended_with(1)["weights"]) and ended_with(0)["weights"].isfinite().all()
    assert ended_with(0)["skipped"] == ended_with(1)["skipped"] == [5]
    steps = [Path(f"clips{rank}.txt").read_text().splitlines() for rank in (0, 1)]
    assert len(steps[0]) == len(steps[1])
    assert sorted(int(clip) for lines in steps for line in lines for clip in line.split()[1:]) == list(range(1, 102))
    last = read_jsonl(quick["out"] / "metrics.jsonl")[-1]
    assert (
        last["utterances"] == 7
        and last["cer"] == minasr.evaluate(minasr.load(quick["out"] / "last"), quick["valid"]).cer
    )


def test_evaluation_counts_each_clip_once_on_three_ranks(quick, torchrun):
    done = torchrun(
        3,
        ROOT / "eval.py",
        "--checkpoint",
        quick["init"],
        "--data",
        quick["valid"],
        "--json",
        "--hypotheses",
        "h.jsonl",
        "--device",
        "cpu",
    )
    alone = minasr.evaluate(minasr.load(quick["init"]), quick["valid"])
    assert (json.loads(done.stdout)["utterances"], json.loads(done.stdout)["cer"]) == (7, alone.cer)
    assert [row["hypothesis"] for row in read_jsonl("h.jsonl")] == alone.hypotheses


def test_a_run_resumes_on_fewer_ranks_after_one_dies(quick, train_on):
    settings = quick | {"max_steps": None, "epochs": 1, "batch_seconds": 1}
    assert train_on(2, settings, FAULT="die").returncode != 0
    before = [
        clip
        for rank in (0, 1)
        for line in Path(f"clips{rank}.txt").read_text().splitlines()[:3]
        for clip in line.split()[1:]
    ]
    Path("clips0.txt").unlink()
    assert train_on(1, settings).returncode == 0
    after = [clip for line in Path("clips0.txt").read_text().splitlines() for clip in line.split()[1:]]
    assert sorted(map(int, before + after)) == list(range(1, 25))


@pytest.mark.parametrize(("model", "name"), [("whisper", "whisper"), ("pretrain", "pretrained")])
def test_two_nodes_train_together(folders, quick, torchrun, model, name):
    settings = quick | {"model": model, "init": folders[name], "max_steps": 3}
    done = torchrun(1, ROOT / "train.py", *flags_of(**settings), nodes=2)
    assert done.returncode == 0 and done.stdout.count("Finished at step 3") == 1 and "2 ranks" in done.stderr
    assert [report.kind for report in run_training(**settings)] == ["start", "end"]
