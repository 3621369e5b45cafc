from .otel import OpenTelemetry as OpenTelemetry
from .spans import Span as Span
from .spans import SpanSink as SpanSink
from .spans import Trace as Trace
from .spans import current_span as current_span
from .spans import dump_trace as dump_trace
from .spans import load_trace as load_trace
from .spans import span as span
