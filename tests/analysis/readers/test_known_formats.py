import pytest
from sample_logs import write

from twinrun import InputError, read
from twinrun.analysis.readers import known_formats
from twinrun.analysis.readers.log import Log, SeriesBuilder
from twinrun.analysis.readers.log_format import LogFormat


def read_tally(file, start, metric, run):
    if not start.startswith("TALLY"):
        return None
    recorder = SeriesBuilder()
    for step, strokes in enumerate(file.document().split()[1:], 1):
        recorder.add("loss", step, len(strokes))
    return [Log(format="tally", series=recorder.series())]


def test_a_format_needs_one_entry_in_one_list(tmp_path, monkeypatch):
    tally = write(tmp_path, "TALLY III II I")
    with pytest.raises(InputError, match="no loss line"):
        read(tally)
    added = [*known_formats.FORMATS, LogFormat("tally marks", document=read_tally)]
    monkeypatch.setattr(known_formats, "FORMATS", added)
    assert read(tally)[0].values.tolist() == [3, 2, 1]
    with pytest.raises(InputError, match="; tally marks;"):
        read(write(tmp_path, "something else", "other.log"))
