"""Puts the stages of front end 1 together."""

from fpvit.front_ends.interface import FrontEnd
from fpvit.front_ends.v1.analysis import make_print
from fpvit.front_ends.v1.drawing import make_canvas, window_corner
from fpvit.front_ends.v1.extractor import extract
from fpvit.front_ends.v1.maps import canvas_map

FRONT_END = FrontEnd(
    make_print=make_print,
    find_minutiae=lambda print_: extract(print_.ridges, print_.mask),
    window_corner=window_corner,
    make_canvas=make_canvas,
    canvas_map=canvas_map,
)
