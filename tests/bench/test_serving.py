from published import downloaded, public_task

from dlm_helpers.bench import serving


def test_every_measure_of_serving_runs_at_a_tiny_size(tiny, monkeypatch):
    public_task("calls")
    model = downloaded(serving.CHAT_MODEL, dtype="int8")
    monkeypatch.setattr(serving, "REPEATS", 1)
    monkeypatch.setattr(serving, "NEW_TOKENS", 2)
    report = {
        "model": serving.CHAT_MODEL,
        "turns": serving.later_turn(model, 100),
        "server": serving.server_cost(model, 2),
        "endurance": serving.endurance(15),
        "starts": {"tiny": serving.starts(str(tiny("llama")[0]))},
    }
    first, later = report["turns"].values()
    assert first["cached_tokens"] == 0 and later["cached_tokens"] >= first["prompt_tokens"] >= 100
    assert "Of the 13 that did not hang up, 13 got" in serving.describe_serving(report)
