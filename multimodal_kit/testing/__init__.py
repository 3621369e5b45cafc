"""Test doubles and checks for applications and for adapters of your own."""

from multimodal_kit.testing.checks import check_request
from multimodal_kit.testing.conformance import CONFORMANCE, check_adapter
from multimodal_kit.testing.scripted import ScriptedModel, call

__all__ = ["CONFORMANCE", "ScriptedModel", "call", "check_adapter", "check_request"]
