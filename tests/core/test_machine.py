import pytest

from support.machine import BufferMachine
from support.storage_machines import FrameMachine, OnDevice, WithItems
from support.systems import CAN_SHARE, needs_sharing

pytestmark = pytest.mark.filterwarnings("ignore:most steps begin a new episode")


class ChannelsLastOnDisk(FrameMachine):
    axis, on_disk = -1, True


class Compressed(FrameMachine):
    compress = True


class CompressedOnDisk(FrameMachine):
    axis, compress, on_disk = 1, True, True


class SharedCompressedOnDisk(FrameMachine):
    compress, on_disk, shared = True, True, CAN_SHARE


class Shared(BufferMachine):
    def storage_options(self):
        return {"shared": True}


class ItemsSharedCompressedOnDisk(WithItems, SharedCompressedOnDisk):
    pass


TestInMemory = BufferMachine.TestCase
TestFrames = pytest.mark.slow(FrameMachine.TestCase)
TestItems = pytest.mark.slow(WithItems.TestCase)
TestOnDevice = pytest.mark.slow(OnDevice.TestCase)
TestChannelsLastOnDisk = pytest.mark.slow(ChannelsLastOnDisk.TestCase)
TestCompressed = pytest.mark.slow(Compressed.TestCase)
TestCompressedOnDisk = pytest.mark.slow(CompressedOnDisk.TestCase)
TestShared = pytest.mark.slow(needs_sharing(Shared.TestCase))
TestItemsSharedCompressedOnDisk = pytest.mark.slow(ItemsSharedCompressedOnDisk.TestCase)
