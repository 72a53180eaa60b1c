import threading

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from fastseg.report.figures import drawing


def test_overlapping_figure_styles_restore_rcparams():
    entered_event, exited_event = threading.Event(), threading.Event()

    def draw_figure():
        with drawing.apply_style():
            entered_event.set()
            exited_event.wait()

    with matplotlib.rc_context({"font.size": 17}):
        thread = threading.Thread(target=draw_figure)
        with drawing.apply_style():
            thread.start()
            entered_event.wait(0.1)
        exited_event.set()
        thread.join()
        assert matplotlib.rcParams["font.size"] == 17


def test_figure_is_drawn_once_and_released():
    renderers = []

    class RecordingArtist(Artist):
        def draw(self, renderer):
            renderers.append(renderer)

    figure = Figure(layout="constrained")
    axes = figure.add_subplot()
    axes.add_artist(RecordingArtist())
    drawing.FigureExporter(None).export_figure("chart", figure)
    assert len(renderers) == 1
    assert not figure.axes
