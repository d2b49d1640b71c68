from qexport import Report


def test_a_reports_numbers_for_a_logger():
    report = Report(3, 1000, 0.5, {"encode": 0.25, "send": 0.125}, notes=("A note.",), changed=0.0)
    assert report.as_dict() == {
        "version": 3,
        "bytes_sent": 1000,
        "bytes_saved": 0,
        "seconds": 0.5,
        "clipped": 0.0,
        "changed": 0.0,
        "encode_seconds": 0.25,
        "send_seconds": 0.125,
    }
