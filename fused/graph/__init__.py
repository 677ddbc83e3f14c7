"""Graph passes: capture a model, replace patterns by fused ops, explain it, export it."""

from fused.graph.capture import CaptureError
from fused.graph.explain_report.report import Report, explain
from fused.graph.guards import CaptureWarning, FallbackWarning
from fused.graph.onnx.export import OnnxExport, export_onnx
from fused.graph.passes import fuse

__all__ = [
    "CaptureError",
    "CaptureWarning",
    "FallbackWarning",
    "OnnxExport",
    "Report",
    "explain",
    "export_onnx",
    "fuse",
]
