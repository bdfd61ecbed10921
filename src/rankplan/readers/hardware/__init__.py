"""A job's `cluster` section, and the hardware that it stands for."""

from rankplan.readers.hardware.resolve import resolve_hardware
from rankplan.readers.hardware.section import ClusterSection

__all__ = ["ClusterSection", "resolve_hardware"]
