import json
import os
import re
import signal
import subprocess
import sys

import pytest
from support.checkpoints import SCRIPTS, scripted_model, tiny_chat_model, tiny_model

import crossrank.engine.llm
from crossrank.bench.generate.shapes import QWEN3_5, write_config
from crossrank.cli import main


def generate(capsys, *words, model=None):
    status = main(["generate", str((model or tiny_chat_model()).folder), "--device", "cpu", *map(str, words)])
    return status, *capsys.readouterr()


def answer(text, count):
    model = tiny_chat_model()
    return model.greedy(model.tokenizer.encode(f"<user>{text}<assistant>"), count)


def test_texts_are_streamed_in_order_with_progress_and_speeds(capsys):
    status, out, err = generate(capsys, "--ranks", 2, "--prompt", "Hi", "--prompt", "Ünï", "--max-new-tokens", 5)
    first, second = (tiny_chat_model().tokenizer.decode(answer(text, 5)) for text in ("Hi", "Ünï"))
    assert (status, out) == (0, f"{first}\n\n{second}\n")
    loading, compiling, speeds = err.splitlines()
    assert loading.startswith("loading") and compiling.startswith("compiling")
    assert "prefill: 41 tokens at" in speeds and "decode: 8 tokens at" in speeds


def test_a_file_of_prompts_gives_json_lines_in_order(capsys, tmp_path):
    texts = ["a", "世界" * 9, "b c"] * 100
    lines = [json.dumps({"id": number, "prompt": text}) for number, text in enumerate(texts)]
    lines[1] = json.dumps({"id": 1, "messages": [{"role": "user", "content": texts[1]}]})
    (tmp_path / "prompts.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    options = "--ranks", 2, "--parallel", "data", "--max-new-tokens", 3, "--max-batch", 5, "--quiet"
    status, out, err = generate(capsys, "--prompts", tmp_path / "prompts.jsonl", *options)
    results = [json.loads(line) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert [(r["index"], r["id"], r["token_ids"]) for r in results] == [
        (n, n, answer(t, 3)) for n, t in enumerate(texts)
    ]


def test_under_torchrun_rank_0_prints_the_json():
    model = tiny_model("granitemoe")
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    options = "--device", "cpu", "--prompt-ids", "5,17,2", "--max-new-tokens", "4", "--json"
    done = subprocess.run([*launcher, "-m", "crossrank", "generate", model.folder, *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    result = json.loads(done.stdout)
    assert [output["token_ids"] for output in result["outputs"]] == [model.greedy([5, 17, 2], 4)]
    assert (result["prefill_tokens"], result["decode_tokens"]) == (3, 3) and result["decode_tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt", "a" * 161, "--raw"], "the prompt has 161 tokens, and the context holds 160"),
        (["--prompt", "a", "--prompt", ""], "prompt 2: the prompt is empty"),
        (["--prompt", "a", "--ranks", 3], "3 ranks don't divide"),
        (["--prompt", "a", "--max-new-tokens", 0], "--max-new-tokens must be at least 1"),
        (["--prompt", "a", "--temperature", -1], "temperature must be 0 or more"),
        (["--prompt", "a", "--device", "tpu"], "the device must be"),
        (["--prompts", "absent.txt"], "No such file"),
        (["--prompts", "long.txt"], "long.txt, line 3: the prompt has 217 tokens"),
    ],
)
def test_bad_input_gets_one_line_before_any_rank_starts(capsys, monkeypatch, tmp_path, words, message):
    monkeypatch.setattr(crossrank.engine.llm, "OwnRanks", lambda *args: pytest.fail("ranks were started"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_text("a\n\n" + "b" * 200)
    status, out, err = generate(capsys, *words)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("crossrank: ") and message in err


def test_a_model_that_doesnt_fit_gets_one_line(capsys, tmp_path):
    write_config(tmp_path, QWEN3_5 | {"num_experts": 1 << 16})
    assert main(["generate", str(tmp_path), "--random-weights", "--device", "cpu", "--prompt-ids", "1", "--quiet"]) == 1
    assert re.fullmatch(
        r"crossrank: each rank needs 16508.\d+ GB for its weights, and has .* free.*\n", capsys.readouterr().err
    )


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("closed pipe", 141)])
def test_ending_early_is_quiet_and_leaves_no_process(tmp_path, ending, status):
    (tmp_path / "ids.jsonl").write_text('{"prompt": [1, 2]}\n' * 20_000)
    options = "--device", "cpu", "--ranks", "2", "--quiet", "--prompts", tmp_path / "ids.jsonl"
    command = sys.executable, "-m", "crossrank", "generate", tiny_model("granitemoe").folder, *options
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        assert json.loads(process.stdout.readline())["index"] == 0
        if ending == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("parallel", ["tensor", "data"])
def test_on_a_gpu(capsys, parallel):
    options = "--device", "cuda", "--ranks", 2, "--parallel", parallel, "--max-new-tokens", 6, "--json"
    status, out, _ = generate(capsys, "--prompt", "Hi", "--prompt", "Ünï", *options)
    assert status == 0
    assert [output["token_ids"] for output in json.loads(out)["outputs"]] == [answer("Hi", 6), answer("Ünï", 6)]


def test_mps_is_refused_under_a_launcher(capsys, monkeypatch):
    monkeypatch.setattr("crossrank.cli.generate.under_launcher", lambda: True)
    status, _, err = generate(capsys, "--prompt", "a", "--mps")
    assert status == 1 and "start MPS before the launcher" in err


def test_a_lines_settings_are_honoured_and_unknown_keys_warned_of(capsys, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"cue": "thinks"}}
    lines = [chat, chat | {"stop": "see", "temprature": 1}, {"prompt": "Hi", "max_tokens": 2, "logprobs": 0}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, out, err = generate(capsys, "--prompts", tmp_path / "a.jsonl", "--quiet", model=scripted_model())
    results = [json.loads(line) for line in out.splitlines()]
    assert [result["text"] for result in results] == ["".join(SCRIPTS["thinks"]), "<think>\nLet me ", "Sunny and"]
    assert [len(result.get("logprobs", ())) for result in results] == [0, 0, 2]
    assert status == 0 and err.endswith("a.jsonl, line 2: the unknown key 'temprature' is ignored\n")
