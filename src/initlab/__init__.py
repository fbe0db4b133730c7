"""Check and repair how a PyTorch model starts."""

from initlab.calibration import CalibrationError, calibrate_
from initlab.connections import fans
from initlab.diagnosis import Finding, Report, diagnose

__all__ = ["CalibrationError", "Finding", "Report", "calibrate_", "diagnose", "fans"]
