"""The package keeps its shape, and the reading guide follows it."""

import ast
import graphlib
import re
import sys
from functools import cache
from pathlib import Path

import pytest

from minasr.models.registry import BUILT_IN

from helpers import ROOT, flags_of, run_example, run_python

PACKAGE = ROOT / "minasr"
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
# Each may import only from those before it.
ORDER = ["core", "records", "options", "utils", "files", "migrate", "distributed", "text", "data", "config", "models"]
ORDER += ["fast", "devices", "align", "decoding", "prepare", "transcribe", "scoring", "auditing", "training"]
ORDER += ["pseudo_label", "lm", "tuning", "exporting", "cli"]
GUIDE = (ROOT / "docs" / "reading-guide.md").read_text(encoding="utf-8")


@cache
def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))))


def imports_of(module, at_run_time=False):
    nodes, names = nodes_of(module), set()
    if at_run_time:
        only_for_types = (
            node for node in nodes if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        )
        nodes = set(nodes).difference(*map(ast.walk, only_for_types))
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & MODULES.keys()


def test_no_import_runs_from_a_lower_folder_to_a_higher_one():
    for module in MODULES.keys() - {"minasr.__init__", "minasr.__main__"}:
        allowed = ORDER[: ORDER.index(module.split(".")[1]) + 1]
        assert {other for other in imports_of(module) if other.split(".")[1] not in allowed} == set(), module


def test_the_core_is_small():
    assert sum(len(path.read_text(encoding="utf-8").splitlines()) for path in (PACKAGE / "core").glob("*.py")) <= 2800


def test_no_file_is_long():
    assert [module for module, path in MODULES.items() if len(path.read_bytes().splitlines()) > 400] == []


def test_the_core_trains_and_scores_with_only_its_own_packages():
    hidden = "av huggingface_hub matplotlib psutil python_calamine regex soundfile tokenizers"
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden.split()})); runpy.run_path(sys.argv[1])"
    done = run_python("-c", hide, ROOT / "tests" / "core" / "core_only.py")
    assert done.returncode == 0 and "beam WER" in done.stdout, done.stderr


def test_only_models_decoding_and_the_fast_path_ask_which_model_they_have():
    kinds = r"Whisper|Seq2Seq|Speech2Text|Wav2Vec2|CTCModel|CTCFamily|Tokenizer|Parakeet|Transducer"
    for module in MODULES:
        for node in nodes_of(module) if module.split(".")[1] not in ("migrate", "models", "decoding", "fast") else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
                assert not re.search(kinds, ast.unparse(node.args[1])), module
            if isinstance(node, ast.Compare):
                assert not re.search(rf"'({'|'.join(BUILT_IN)})'|{kinds}", ast.unparse(node)), module


def test_there_are_no_import_cycles():
    graph = {module: imports_of(module, at_run_time=True) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_nothing_reaches_into_private_members_swaps_classes_or_hooks_modules():
    public = {"_replace", "_make", "_asdict"}  # namedtuple's
    private_to_torch = {"_linear_pointwise", "_reorder_linear_weight", "_weight_int8pack_mm"}  # the fast path's kernels
    for module in MODULES:
        for node in nodes_of(module):
            if isinstance(node, ast.ImportFrom):
                assert not any(alias.name.startswith("_") for alias in node.names), module
            if isinstance(node, ast.Attribute):
                assert node.attr != "__class__" and "_hook" not in node.attr.replace("saved_tensors_hooks", ""), module
                if re.match("_[a-z]", node.attr) and node.attr not in public | private_to_torch:
                    assert ast.unparse(node.value) == "self" or module == "minasr.data.corpus", (module, node.attr)


def files_run_by(work):
    """The package's files whose code runs."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    return {Path(file).relative_to(PACKAGE).as_posix() for file in files if Path(file).is_relative_to(PACKAGE)}


def listed_under(heading):
    section = GUIDE.split(heading)[1].split("\n#")[0]
    return set(re.findall(r"^\|[^|]*\| `([\w/]+\.py)` \|", section, re.M))


@pytest.mark.parametrize(("name", "heading"), [("group", "### With CTC"), ("whisper", "### With Whisper")])
def test_the_guide_lists_every_file_that_the_first_example_runs(folders, tones, monkeypatch, name, heading):
    arguments = folders[name], tones["train"], tones["valid"], "out", "--steps", 1
    files = files_run_by(lambda: run_example("minimal.py", monkeypatch, *arguments))
    assert files == {f"core/{file}" for file in listed_under("### With either") | listed_under(heading)}


def test_the_guide_takes_a_real_run_through_ten_files_that_it_does_run(quick, cli):
    listed = listed_under("## A real run")
    assert len(listed) == 10 and listed <= files_run_by(lambda: cli("train", *flags_of(**quick | {"max_steps": 1})))


def test_every_file_that_the_docs_name_exists():
    paths = [path.as_posix() for path in ROOT.glob("[a-z]*/**/*.py")] + [path.as_posix() for path in ROOT.glob("*.py")]
    for page in (ROOT / "docs").glob("*.md"):
        for name in re.findall(r"`([a-z_0-9/]+\.py)`", page.read_text(encoding="utf-8")):
            assert any(path.endswith(f"/{name}") for path in paths), (page.name, name)


def test_the_package_never_imports_transformers():
    for module in MODULES:
        for node in nodes_of(module):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "transformers" not in ast.unparse(node), module
