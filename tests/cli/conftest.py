import pytest

from tests.cli.cohort import Cohort


@pytest.fixture
def cohort(tmp_path):
    return Cohort(tmp_path)
