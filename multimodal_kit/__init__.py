"""Agents and conversations over text, images, audio, video and documents, by key."""

import sys
from typing import TYPE_CHECKING

from multimodal_kit import adapters
from multimodal_kit._imports import lazy_exports

if TYPE_CHECKING:
    from multimodal_kit.agent import (
        AfterModel,
        AfterTool,
        Agent,
        BeforeModel,
        BeforeTool,
        HookEvent,
        Reply,
        RunContext,
        Tool,
        TurnStream,
        find_references,
        image_tools,
        replace_references,
        tool,
    )
    from multimodal_kit.assets import (
        Asset,
        AssetRegistry,
        AudioAsset,
        DocumentAsset,
        Erasure,
        ImageAsset,
        Media,
        VideoAsset,
    )
    from multimodal_kit.context import ContextPolicy
    from multimodal_kit.errors import (
        AssetKeyError,
        AssetNotFoundError,
        AuthenticationError,
        ConfigurationError,
        ContentFilterError,
        ContextOverflowError,
        DamagedMediaError,
        HistoryError,
        LimitError,
        LowConfidenceError,
        MediaError,
        MediaLimitError,
        MediaRejectedError,
        MissingExtraError,
        MultimodalKitError,
        OutputError,
        ProviderConnectionError,
        ProviderError,
        ProviderOverflowError,
        ProviderTimeoutError,
        RateLimitError,
        RefusedError,
        SessionBusyError,
        StorageError,
        ToolError,
        UnsupportedMediaError,
    )
    from multimodal_kit.events import (
        AssetAdded,
        AssetReferenced,
        AudioDelta,
        Degraded,
        Event,
        ReasoningDelta,
        ResponseEnd,
        StreamEvent,
        TextDelta,
        ToolFinished,
        ToolStarted,
        TurnEnd,
        TurnError,
        TurnStart,
        event_schema,
        parse_event,
    )
    from multimodal_kit.limits import Limits
    from multimodal_kit.messages import (
        AssetInfo,
        Attachment,
        AudioPart,
        Box,
        Capabilities,
        ContentPart,
        Degradation,
        DocumentPart,
        FilePart,
        GenerateRequest,
        GenerateResponse,
        ImagePart,
        Message,
        ModelSettings,
        Point,
        ReasoningPart,
        TextPart,
        ToolCallPart,
        ToolResultPart,
        ToolSpec,
        VideoPart,
    )
    from multimodal_kit.protocols import ModelAdapter
    from multimodal_kit.routing import BestOf, ModalityRouter
    from multimodal_kit.sessions import Session, Store
    from multimodal_kit.usage import Usage
else:  # so that the command can show its help without them
    __getattr__ = lazy_exports(
        __name__,
        {
            "agent": "AfterModel AfterTool Agent BeforeModel BeforeTool HookEvent Reply RunContext "
            "Tool TurnStream find_references image_tools replace_references tool",
            "assets": "Asset AssetRegistry AudioAsset DocumentAsset Erasure ImageAsset Media "
            "VideoAsset",
            "context": "ContextPolicy",
            "errors": "AssetKeyError AssetNotFoundError AuthenticationError ConfigurationError "
            "ContentFilterError ContextOverflowError DamagedMediaError HistoryError "
            "LimitError LowConfidenceError MediaError MediaLimitError MediaRejectedError "
            "MissingExtraError MultimodalKitError OutputError ProviderConnectionError "
            "ProviderError ProviderOverflowError ProviderTimeoutError RateLimitError "
            "RefusedError SessionBusyError StorageError ToolError UnsupportedMediaError",
            "events": "AssetAdded AssetReferenced AudioDelta Degraded Event ReasoningDelta "
            "ResponseEnd StreamEvent TextDelta ToolFinished ToolStarted TurnEnd TurnError "
            "TurnStart event_schema parse_event",
            "limits": "Limits",
            "messages": "AssetInfo Attachment AudioPart Box Capabilities ContentPart Degradation "
            "DocumentPart FilePart GenerateRequest GenerateResponse ImagePart Message "
            "ModelSettings Point ReasoningPart TextPart ToolCallPart ToolResultPart "
            "ToolSpec VideoPart",
            "protocols": "ModelAdapter",
            "routing": "BestOf ModalityRouter",
            "sessions": "Session Store",
            "usage": "Usage",
        },
    )

__all__ = [
    "AfterModel",
    "AfterTool",
    "Agent",
    "Asset",
    "AssetAdded",
    "AssetInfo",
    "AssetKeyError",
    "AssetNotFoundError",
    "AssetReferenced",
    "AssetRegistry",
    "Attachment",
    "AudioAsset",
    "AudioDelta",
    "AudioPart",
    "AuthenticationError",
    "BeforeModel",
    "BeforeTool",
    "BestOf",
    "Box",
    "Capabilities",
    "ConfigurationError",
    "ContentFilterError",
    "ContentPart",
    "ContextOverflowError",
    "ContextPolicy",
    "DamagedMediaError",
    "Degradation",
    "Degraded",
    "DocumentAsset",
    "DocumentPart",
    "Erasure",
    "Event",
    "FilePart",
    "GenerateRequest",
    "GenerateResponse",
    "HistoryError",
    "HookEvent",
    "ImageAsset",
    "ImagePart",
    "LimitError",
    "Limits",
    "LowConfidenceError",
    "Media",
    "MediaError",
    "MediaLimitError",
    "MediaRejectedError",
    "Message",
    "MissingExtraError",
    "ModalityRouter",
    "ModelAdapter",
    "ModelSettings",
    "MultimodalKitError",
    "OutputError",
    "Point",
    "ProviderConnectionError",
    "ProviderError",
    "ProviderOverflowError",
    "ProviderTimeoutError",
    "RateLimitError",
    "ReasoningDelta",
    "ReasoningPart",
    "RefusedError",
    "Reply",
    "ResponseEnd",
    "RunContext",
    "Session",
    "SessionBusyError",
    "StorageError",
    "Store",
    "StreamEvent",
    "TextDelta",
    "TextPart",
    "Tool",
    "ToolCallPart",
    "ToolError",
    "ToolFinished",
    "ToolResultPart",
    "ToolSpec",
    "ToolStarted",
    "TurnEnd",
    "TurnError",
    "TurnStart",
    "TurnStream",
    "UnsupportedMediaError",
    "Usage",
    "VideoAsset",
    "VideoPart",
    "adapters",
    "event_schema",
    "find_references",
    "image_tools",
    "parse_event",
    "replace_references",
    "tool",
]


def __dir__() -> list[str]:
    return __all__


if "IPython" in sys.modules:
    from multimodal_kit.web import notebook as _notebook

    _notebook.register()
