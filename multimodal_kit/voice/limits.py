"""The bounds of a spoken conversation."""

MAX_UTTERANCE = 120.0  # seconds; longer speech is recognised in parts, and stays one turn
MAX_AUDIO_AHEAD = 10.0  # seconds of unplayed speech at which synthesis waits for the player
MAX_UNREAD_EVENTS = 10_000
