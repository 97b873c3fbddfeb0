"""What a PDF shows, read by poppler."""

import html
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest


def words(path):
    """Each word of the first page, with its left, top, right and bottom in points."""
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is absent: install poppler")
    boxes = subprocess.check_output(["pdftotext", "-bbox", "-l", "1", path, "-"], text=True)
    found = re.findall(r'xMin="(.+?)" yMin="(.+?)" xMax="(.+?)" yMax="(.+?)">(.+?)</word>', boxes)
    return [(html.unescape(word), np.array(box, dtype=float)) for *box, word in found]


def inches(path):
    box = re.search(rb"/MediaBox \[0 0 ([\d.]+) ([\d.]+)\]", path.read_bytes())
    return float(box[1]) / 72, float(box[2]) / 72


def sizes(path):
    """The sizes of its text, in points."""
    xml = subprocess.check_output(["pdftohtml", "-xml", "-i", "-stdout", "-zoom", "3", path], text=True)
    return {int(size) / 3 for size in re.findall(r'<fontspec[^>]* size="(\d+)"', xml)}


def faults(path):
    """The words that pass the paper's edge, and the pairs that overlap. A box holds a point of air."""
    inked = [(word, box + np.array([1, 1, -1, -1])) for word, box in words(path)]
    paper = 72 * np.array(inches(path))
    clipped = [word for word, box in inked if (box[:2] < 0).any() or (box[2:] > paper).any()]
    pairs = itertools.combinations(inked, 2)
    return clipped + [
        (a, b) for (a, one), (b, two) in pairs if (one[:2] < two[2:]).all() and (two[:2] < one[2:]).all()
    ]
