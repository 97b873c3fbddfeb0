import pandas as pd
import pytest

import workbench as wb


@pytest.fixture(scope="session")
def examples():
    """Every reply is the same few words, which even a random model can be made to write."""
    return pd.DataFrame({"prompt": wb.read_text("instructions")[:10], "reply": "and the of"})
