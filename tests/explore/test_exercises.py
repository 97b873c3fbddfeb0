import pytest
import torch

from workbench.explore.exercises import PASSED, UNUSABLE, exercise, expect_close


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (torch.ones(6, 8), PASSED),
        (torch.ones(1, 6, 8), "The shape is [1, 6, 8], not [6, 8]. A hint."),
        ([torch.ones(6, 8)], "gave a list; return one tensor of shape [6, 8]"),
        ("text", "gave a str"),
        (None, "gave None"),
        (torch.full((6, 8), torch.nan), "off by up to nan"),
    ],
)
def test_a_result_is_explained(found, words, capsys):
    with exercise(1):
        expect_close(found, torch.ones(6, 8), "A hint.")
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "words"),
    [("1 / 0", "raised ZeroDivisionError"), ("None", UNUSABLE), ("absent", "raised NameError")],
)
def test_only_the_students_own_error_is_shown_raw(answer, words, capsys):
    code = f"def mine(): return {answer}\nwith exercise(1): [mine().shape for _ in 'a']"
    exec(code, {"__name__": "__main__", "exercise": exercise})
    assert words in capsys.readouterr().out
