"""Watch one forward and backward pass of any module. Nothing here judges."""

from initlab.tracing.calls import Call
from initlab.tracing.interceptor import Interceptor, unwatched
from initlab.tracing.recorder import Recorder
from initlab.tracing.sizes import Size, measurable, norm, size_of

__all__ = [
    "Call",
    "Interceptor",
    "Recorder",
    "Size",
    "measurable",
    "norm",
    "size_of",
    "unwatched",
]
