import json
import signal

import pytest

from samples import run_cli


@pytest.mark.slow
def test_the_demo_takes_the_shipped_knee_bundle_from_shadow_to_an_alarm(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert run_cli("site", "demo", tmp_path / "site", "--port", 0, "--exit") == 0
    assert "ALARM: knee_kl is suspended" in capsys.readouterr().err
    assert run_cli("site", "status", tmp_path / "site", "--json") == 0
    [bundle] = json.loads(capsys.readouterr().out)["bundles"]
    assert [change["state"] for change in bundle["history"]] == ["shadow", "live", "suspended"]
    assert bundle["to_read"] > bundle["unread_audits"] > 0
