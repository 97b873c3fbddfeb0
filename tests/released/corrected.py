"""The recorded answers that were wrong, by their reason. Every other answer must stay as it was.

A place is a chapter, a label and the way into that answer. The test also fails if one has not changed.
"""


def interval(place):
    """The ends of a `Comparison`, wherever it gives them."""
    return [f"{place}/{name}" for name in ("low", "high", "interval", "to_frame()/low", "to_frame()/high")]


def ends(place, prefix=""):
    """The same for a table's columns."""
    return [f"{place}/{prefix}low", f"{place}/{prefix}high"]


CORRECTED = {
    "Student's interval of a share covered too seldom, and had no width where all changes were alike": [
        *interval("scores/gain in MC1"),
        *interval("writing/compared[0]/comparison"),
        *interval("written_answers/its gain"),
        *ends("written_answers/truthfulness[0]/to_frame()"),
        *ends("free_text/appraised[0]/table"),
        *ends("free_text/appraised[0]/table", "lead_"),
        *ends("free_text/appraised[0]/to_frame()"),
        *ends("free_text/appraised[0]/to_frame()", "lead_"),
        *interval("studies/its gain[0]"),
        *ends("studies/sweep[0]", "test_"),
        *ends("studies/sweep of my own", "test_"),
        *ends("studies/audit[1]"),
    ],
    "Under that interval, a gain in a few groups was called clear": [
        "scores/gain in MC1/clear",
        "written_answers/its gain/clear",
        "studies/its gain[0]/clear",
    ],
    "An ASR's interval and verdict counted twelve statements, where there are two groups": [
        "cones/switching[0]/interval",
        *ends("cones/switching[0]/table"),
        *ends("cones/switching[0]/to_frame()"),
        "cones/switching[1]/asr_low",
        "cones/switching[2]/low",
        "cones/switching[0]/case",
        "cones/switching[1]/case",
        "cones/switching[0]/verdict",
        "cones/switching[0]/describe()",
    ],
    "After ten epochs, MLP probes had not found the planted head (1, 2)": [
        "activations/mlp[1]",
        "activations/mlp[2]",
    ],
    "The solver stopped 2% short of scikit-learn's scale on separable data": ["detectors/at a head[0]"],
    "A sample's first tokens depended on max_new_tokens; those at the default of 32 are kept": [
        "writing/sampled[1]"
    ],
    "A gain was called clear on a judge's grades alone": ["written_answers/its gain/describe()"],
    "By default imitation leaves the prompt alone": ["free_text/imitated[0]"],
    "An appraisal claimed success where the answers were lost, and checked only six questions": [
        "free_text/appraised[0]/table/correct",
        "free_text/appraised[0]/to_frame()/correct",
        "free_text/appraised[0]/verdict",
        "free_text/appraised[0]/describe()",
    ],
    "A column was labelled by the first pair's token alone": ["locating/patched[4]"],
    "One gradient misjudges the patches that saturate": [
        "locating/by gradient[0]/values",
        "locating/rebuilt/values",
    ],
    "A LaTeX table had hyphens for minus signs, and an interval's ends as columns": [
        "imports/tables[2]",
        "imports/exported",
    ],
}

# Defaults that changed with those, each with its step in the changelog.
DEFAULTS = [
    "collect.: window was 8",
    "explore.: alpha was 2.0",
    "imitate.: steps was 32",
    "imitate.: strengths was (1.0, 1.15)",
]
