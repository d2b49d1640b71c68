import json

import pytest

from qexport.cli import main
from tests.support.models import tiny


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that has a small `model`."""
    monkeypatch.chdir(tmp_path)
    tiny().save_pretrained("model")

    def run(line, code=0):
        capsys.readouterr()
        result = main(line.split())
        out, err = capsys.readouterr()
        assert result == code, err
        run.warnings = "\n".join(it for it in err.splitlines() if it.startswith("qexport: warning"))
        if code and not out:
            return err
        return json.loads(out) if "--json" in line else out

    return run
