from tests.local.models import (  # noqa: F401
    default_model,
    embedder,
    ocr,
    speaker,
    text_model,
    tool_template_model,
    transcriber,
    vision_model,
)
