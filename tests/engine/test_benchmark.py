import json

import pytest
from support.checkpoints import tiny_model

from crossrank.bench.generate import shapes
from crossrank.bench.generate.work import Work
from crossrank.cli import main
from crossrank.engine.setup import Setup


def test_the_floors_count_qwen3_5s_published_sizes(tmp_path):
    work = Work(Setup(shapes.write_config(tmp_path, shapes.QWEN3_5), 1, random_weights=True))
    assert work.weight_bytes == pytest.approx(69.3e9, rel=0.002)
    assert work.decode_bytes(0, 0, experts_used=8) == pytest.approx(5.9e9, rel=0.002)
    assert work.decode_bytes(1, 1000, 8) - work.decode_bytes(1, 0, 8) == 1000 * 10 * 2 * 2 * 256 * 2


@pytest.mark.parametrize("random_weights", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_suite_runs(tmp_path, random_weights):
    model = [] if random_weights else ["--model", str(tiny_model("granitemoe").folder)]
    assert (
        main(["bench", "generate", *model, "--device", "cpu", "--ranks", "1", "--quick", "--report", str(tmp_path)])
        == 0
    )
    speed, scaling = json.loads((tmp_path / "generate.json").read_text())["tables"]
    assert [list(row["peers"]) for row in speed["rows"]] == ([[]] * 3 if random_weights else [["transformers"]] * 2)
    assert all(row["ours"] > 0 for row in speed["rows"] + scaling["rows"])


@pytest.mark.slow
def test_the_serving_section_runs(tmp_path):
    pytest.importorskip("fastapi")
    assert main(["bench", "generate", "--only", "serving", "--ranks", "1", "--quick", "--report", str(tmp_path)]) == 0
    tables = json.loads((tmp_path / "generate.json").read_text())["tables"]
    assert [list(row["peers"]) for table in tables for row in table["rows"]] == [["generate"], ["first turn"]]


@pytest.mark.slow
def test_the_saturated_section_runs(tmp_path):
    pytest.importorskip("fastapi")
    assert main(["bench", "generate", "--only", "saturated", "--quick", "--report", str(tmp_path)]) == 0
    plain, fp8 = json.loads((tmp_path / "generate.json").read_text())["tables"]
    assert "fp8" in fp8["title"] and plain["rows"][0]["ours"] > 0 and fp8["rows"][0]["ours"] > 0
