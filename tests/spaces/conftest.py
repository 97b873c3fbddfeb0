from types import SimpleNamespace

import calls
import pytest


@pytest.fixture(scope="session")
def toy():
    made = calls.toy()
    train, test = made.statements.sample(192).split(0.5)
    return SimpleNamespace(**vars(made), train=train, test=test)
