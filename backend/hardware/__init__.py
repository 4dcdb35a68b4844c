"""The little that differs among devices and operating systems."""
