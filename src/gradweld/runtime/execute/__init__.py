"""Running a step program, on the host or on a device."""
