"""A result file holds only JSON."""

import json
from types import SimpleNamespace

from tp_engine.entrypoints.cli.result_files import ResultFile


def test_an_id_that_json_cannot_hold_becomes_null(capsys):
    results = ResultFile(None, SimpleNamespace(hash=str), resume=False, overwrite=False)
    with results.open({}):
        results.add(0, json.loads('{"id": NaN, "custom_id": [1e999, "NaN", 1.5], "error": null}'))
    written = json.loads(capsys.readouterr().out)
    assert (written["id"], written["custom_id"]) == (None, [None, "NaN", 1.5])
