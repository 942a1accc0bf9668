from huggingface_hub import metadata_load

from helpers import copy_of, run_training


def test_the_card_has_the_inherited_licence_the_test_result_and_how_to_load_it(quick):
    start = copy_of(quick["init"])
    (start / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    test = run_training(**quick | {"init": start, "valid": None, "test": quick["valid"], "max_steps": 1})[-1].metrics[
        "test"
    ]
    card = quick["out"] / "best" / "README.md"
    assert metadata_load(card)["license"] == "cc-by-nc-4.0" and "minasr.load(" in card.read_text()
    assert (
        f"| cer | {test['start']['cer']:.4f} | {test['best']['cer']:.4f} |" in card.read_text().split("test figures")[1]
    )


def test_the_card_says_when_the_licence_is_not_known(quick):
    run_training(**quick | {"max_steps": 1})
    card = quick["out"] / "best" / "README.md"
    assert "license" not in metadata_load(card) and "licence, which was not found" in card.read_text()
