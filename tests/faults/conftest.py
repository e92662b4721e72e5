import gc

import pytest


@pytest.fixture(autouse=True)
def cheap_collections():
    """The Trainer collects garbage at every start, and would walk through all the imported libraries each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def small(shared_folder, planted):
    """A dataset of 19 training and 5 validation patients: odd numbers, which two processes cannot share evenly."""
    return shared_folder("small", lambda folder: planted.write(folder, patients=31)) / "planted"
