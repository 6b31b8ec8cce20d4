"""The slots' memory on the device, and the order in which streams write and read it."""
