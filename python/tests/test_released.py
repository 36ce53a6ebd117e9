"""A program written against the released package still works, and `load` says what an old folder lost."""

import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pytest
import superopt

RELEASED = Path(__file__).parents[2] / "tests/released"


@pytest.mark.parametrize("part", ["programs", "modules", "commands"])
def test_the_released_caller(part, tmp_path):
    runpy.run_path(str(RELEASED / "caller.py"))[part](tmp_path)


def test_load_warns_only_of_what_is_lost(tmp_path, caplog):
    folder = shutil.copytree(RELEASED / "folders/layer", tmp_path / "layer")
    assert superopt.load(folder, device="emulator").report["rebuilt"]["lost"] is None
    assert not caplog.records

    certificate = json.dumps(json.loads((folder / "certificate.json").read_text()) | {"recipes": "of another age"})
    report = json.loads((folder / "report.json").read_text())
    report["files"]["certificate.json"] = hashlib.sha256(certificate.encode()).hexdigest()
    (folder / "certificate.json").write_text(certificate)
    (folder / "report.json").write_text(json.dumps(report))
    superopt.load(folder, device="emulator")
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "lost the tuned choices" in caplog.text
