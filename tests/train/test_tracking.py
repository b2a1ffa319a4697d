import pytest

from shoal.train.tracking import choose_mode


@pytest.mark.parametrize(
    ("configured", "environment", "expected"),
    [
        ("auto", {}, "offline"),
        ("auto", {"WANDB_API_KEY": "x"}, "offline"),
        ("auto", {"WANDB_SWEEP_ID": "abc"}, "online"),
        ("auto", {"WANDB_SWEEP_ID": "abc", "WANDB_MODE": "offline"}, "offline"),
        ("online", {}, "online"),
        ("disabled", {"WANDB_SWEEP_ID": "abc"}, "disabled"),
    ],
)
def test_a_run_is_online_only_when_asked_for(monkeypatch, configured, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert choose_mode(configured) == expected
