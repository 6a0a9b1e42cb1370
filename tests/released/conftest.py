import pytest

from support.releases import FOLDERS


@pytest.fixture(params=FOLDERS)
def commit(request):
    """The released commit that wrote the files."""
    return request.param


@pytest.fixture
def folder(commit):
    return FOLDERS[commit]
