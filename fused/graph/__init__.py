"""Graph passes: capture a model, replace patterns by fused ops, explain it, export it."""

from fused.graph.capture import CaptureError
from fused.graph.onnx_export import OnnxExport, export_onnx
from fused.graph.passes import fuse
from fused.graph.report import Report, explain

__all__ = ["CaptureError", "OnnxExport", "Report", "explain", "export_onnx", "fuse"]
