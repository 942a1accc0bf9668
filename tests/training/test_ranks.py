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

from helpers import (
    DYING,
    NO_RANDOMNESS,
    ROOT,
    WRITTEN_AT,
    child_environment,
    flags_of,
    posix_only,
    read_jsonl,
    run_training,
    stored_copy,
    stored_settings,
    tone_corpus,
    weights_of,
)

pytestmark = pytest.mark.slow
# Trains, then writes down what this rank ended with. FAULT makes rank 1 misbehave at step 5.
RANK = """
import json, os, sys, torch, minasr
from minasr.training import trainer as run
loop, record, rank, fault = run.train_loop, run.Trainer.record_step, os.environ["RANK"], os.environ.get("FAULT")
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
def watched(trainer, step, result):
    number, model = trainer.state.step + 1, trainer.model
    with open(f"clips{rank}.txt", "a") as file:
        print(number, *(clip.line for clip in step.clips), file=file)
    skipped.extend([] if result.updated else [number])
    weights = torch.cat([each.flatten() for each in model.parameters()])
    gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
    torch.save({"gradient": gradient, "weights": weights, "skipped": skipped}, f"rank{rank}.pt")
    return record(trainer, step, result)
run.train_loop, run.Trainer.record_step = faulty, watched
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
        "--no-vad",
        "--device",
        "cpu",
    )
    alone = minasr.evaluate(minasr.load(quick["init"]), quick["valid"], vad=False)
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


# Ends while one of Gloo's threads waits for the GIL to free a tensor, as happens by chance on a busy machine.
LATE_THREAD = """
import sys, time, torch
from minasr.distributed import join_world
torch.distributed.init_process_group("gloo")
with join_world(torch.device("cpu")) as world:
    world.gather(None)
    sys.setswitchinterval(0.4)
    torch.distributed.all_reduce(torch.zeros(1 << 20), async_op=True)
    until = time.monotonic() + 0.3
    while time.monotonic() < until:
        pass
"""


def test_a_rank_ends_cleanly_while_gloo_is_still_freeing_a_tensor(torchrun):
    Path("late.py").write_text(LATE_THREAD)
    done = torchrun(2, "late.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("model", "name"), [("whisper", "whisper"), ("pretrain", "pretrained")])
def test_two_nodes_train_together(folders, quick, torchrun, model, name):
    settings = quick | {"model": model, "init": folders[name], "max_steps": 3}
    done = torchrun(1, ROOT / "train.py", *flags_of(**settings), nodes=2)
    assert done.returncode == 0 and done.stdout.count("Finished at step 3") == 1 and "2 ranks" in done.stderr
    assert [report.kind for report in run_training(**settings)] == ["start", "end"]


# Trains several runs in one launch, since starting the ranks takes longer than a tiny run.
RUNS = """
import json, os, sys, numpy, torch, minasr
from minasr.training.trainer import Trainer
from minasr.decoding import vad
vad.speech_probs = lambda wave: numpy.ones(-(-len(wave) // vad.FRAME), numpy.float32)  # tones count as speech
torch.distributed.init_process_group("gloo")
record, held = Trainer.record_step, {}
def own_bytes(tensors):
    local = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in local}.values())
def watched(trainer, step, result):
    state = [each for own in trainer.optimizer.state.values() for each in own.values() if each.dim()]
    weights = [*trainer.strategy.parameters(), *trainer.checkpoint.model.parameters()]
    held[trainer.folder.path.name] = own_bytes(weights + state)
    return record(trainer, step, result)
Trainer.record_step = watched
for settings in json.loads(sys.argv[1]):
    list(minasr.train(minasr.TrainConfig(**settings)))
json.dump(held, open(f"held{os.environ['RANK']}.json", "w"))
"""
VARIANTS = {
    "layer": {"layerdrop": 0.3, "freeze": "front-end"},
    "wavlm": {"checkpointing": True},
    "s2t": {},
    "whisper-deep": {"lora": 2, "checkpointing": True, "language": "en"},
    "tdt": {"train_layers": 1},
    "parakeet-ctc": {"train_layers": 2},
    "w2v-bert": {"freeze": "none"},
}


@pytest.fixture
def run_all(torchrun):
    def run(ranks, runs):
        Path("runs.py").write_text(RUNS)
        done = torchrun(ranks, "runs.py", json.dumps(runs, default=str))
        assert done.returncode == 0, done.stderr[-6000:]

    return run


def assert_close_weights(first, second):
    torch.testing.assert_close(weights_of(f"{first}/last"), weights_of(f"{second}/last"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_plain_and_sharded_ranks_give_one_processs_weights(folders, quick, run_all, ranks):
    # Where a gradient is nearly 0, AdamW makes a rounding error a part of a full step. So the steps are small.
    common = quick | NO_RANDOMNESS | {"max_steps": 10, "eval_every": 10, "lr": 3e-5, "device": "cpu", "fast": False}
    common |= {"batch_seconds": 2.6}  # so that an epoch's last step leaves a rank with no batch
    runs = {name: common | {"init": folders[name]} | changes for name, changes in VARIANTS.items()}
    ways = {"plain": False, "sharded": True}
    run_all(ranks, [runs[name] | {"out": f"{name}-{way}", "shard": ways[way]} for name in runs for way in ways])
    for name, settings in runs.items():
        run_training(**settings | {"out": name, "accumulate": ranks})
        assert_close_weights(name, f"{name}-plain"), assert_close_weights(name, f"{name}-sharded")
        for rank in range(ranks):
            held = json.loads(Path(f"held{rank}.json").read_text())
            assert held[f"{name}-sharded"] <= 0.55 * held[f"{name}-plain"]


def test_a_run_resumes_with_other_ranks_sharded_or_not(quick, run_all):
    settings = quick | NO_RANDOMNESS | {"lr": 1e-4, "device": "cpu", "fast": False, "start_share": 0.2, "warmup": 0}
    for out, stages in {"alone": [{}, {}, {}], "moved": [{"shard": True}, {}, {"shard": True}]}.items():
        for number, changes in enumerate(stages, 1):
            stage = settings | changes | {"out": out, "max_steps": 3 * number}
            run_all(2, [stage]) if changes else run_training(**stage, accumulate=2)
    assert_close_weights("alone", "moved")


@posix_only
@pytest.mark.parametrize("shard", [False, True])
def test_a_rank_that_is_killed_during_a_save_loses_nothing_saved_before(quick, torchrun, shard):
    Path("dying.py").write_text(DYING)
    settings = quick | {"max_steps": 9, "shard": shard}
    died = torchrun(2, "dying.py", "torch", "save", 3, 9, *flags_of(**settings))
    assert died.returncode != 0 and "step 3:" in died.stderr, died.stderr
    assert run_training(**settings)[0].step == 3


@pytest.mark.parametrize("release", WRITTEN_AT)
def test_runs_that_a_release_stored_resume_on_two_ranks(run_all, tmp_path, release):
    stored = stored_copy(release, tmp_path)
    names = ["ctc", "s2t", "whisper", "pretrain"]
    runs = [stored_settings(stored, name) | {"out": stored / name, "max_steps": 6, "device": "cpu"} for name in names]
    run_all(2, [settings | {"shard": bool(at % 2)} for at, settings in enumerate(runs)])
    for name in names:
        lines = read_jsonl(stored / name / "steps.jsonl")
        assert [line["step"] for line in lines] == list(range(1, 7)) and not any(line["skipped"] for line in lines)


def test_labelling_is_shared_among_the_ranks(quick, tone_model, run_all, tmp_path):
    tone_corpus(tmp_path / "raw", "raw", 40, seed=5).unlink()
    settings = quick | {"train": None, "unlabelled": "raw", "teacher": tone_model, "max_steps": 1, "device": "cpu"}
    run_all(2, [settings])
    run_training(**settings | {"out": "alone"})
    assert read_jsonl("run/model-labelled.jsonl") == read_jsonl("alone/model-labelled.jsonl")
