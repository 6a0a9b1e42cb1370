import pytest
from machine import BufferMachine

pytestmark = pytest.mark.filterwarnings("ignore:most steps begin a new episode")

TestInMemory = BufferMachine.TestCase
