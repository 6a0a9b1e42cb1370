import pytest

from support.machine import BufferMachine
from support.storage_machines import FrameMachine, OnDevice

pytestmark = pytest.mark.filterwarnings("ignore:most steps begin a new episode")


class ChannelsLastOnDisk(FrameMachine):
    axis, on_disk = -1, True


class Compressed(FrameMachine):
    compress = True


class CompressedOnDisk(FrameMachine):
    axis, compress, on_disk = 1, True, True


class SharedCompressedOnDisk(FrameMachine):
    compress = on_disk = shared = True


class Shared(BufferMachine):
    def storage_options(self):
        return {"shared": True}


TestOnDevice = OnDevice.TestCase
TestInMemory = BufferMachine.TestCase
TestFrames = FrameMachine.TestCase
TestChannelsLastOnDisk = ChannelsLastOnDisk.TestCase
TestCompressed = Compressed.TestCase
TestCompressedOnDisk = CompressedOnDisk.TestCase
TestShared = Shared.TestCase
TestSharedCompressedOnDisk = SharedCompressedOnDisk.TestCase
